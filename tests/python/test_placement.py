"""The meta device stands for another rank's GPU."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from transformers import BatchEncoding

import shardline
from support import mlp, on_ranks, squared, train, wrap

pytestmark = pytest.mark.cards


class Holder(nn.Module):
    def __init__(self, held, use=lambda held, x: x):
        super().__init__()
        self.body, self.held, self.use = mlp(), held, use

    def forward(self, x):
        return self.body(self.use(self.held, x))


@on_ranks(1)
def test_founding_case_embeddings_in_a_plain_container_are_named_by_path():
    for held, path, fix in (
        (
            {"user": nn.Embedding(3, 16, device="meta")},
            'model.held["user"].weight is on meta',
            "nn.ModuleDict",
        ),
        (
            [1, (nn.Parameter(torch.ones(2, device="meta")),)],
            "model.held[1][0] is on meta",
            "nn.ParameterList",
        ),
        (torch.ones(2, device="meta"), "model.held is on meta", "register_buffer"),
    ):
        with pytest.raises(shardline.PlacementError) as error:
            wrap(Holder(held))
        assert path in str(error.value) and fix in str(error.value)
        train(wrap(Holder(held), ignore=["held"]), [0])
    layers = [nn.Linear(16, 16, device=shardline.init().device)]
    with pytest.raises(
        shardline.PlacementError, match=r"model\.held\[0\]\.(weight|bias) .* reaches the loss"
    ):
        train(wrap(Holder(layers, lambda held, x: held[0](x))), [0])


@on_ranks(1)
def test_founding_case_a_closure_over_another_copy_is_stopped_at_the_operator():
    original = nn.Linear(16, 16, device="meta")
    with pytest.raises(shardline.PlacementError, match="is on meta, and reached aten::linear as 'weight'"):
        train(wrap(Holder(None, lambda _, x: original(x))), [0])


@on_ranks(1)
def test_a_parameter_outside_the_model_needs_an_optimizer_or_ignore():
    gains = [nn.Parameter(torch.ones(16, device=shardline.init().device)) for _ in range(3)]
    engines = [wrap(Holder(None, lambda _, x, gain=gain: x * gain)) for gain in gains]
    with pytest.raises(shardline.PlacementError, match="belongs to no engine or optimizer"):
        train(engines[0], [0])
    optimizer = torch.optim.SGD([gains[1]], 0.1)
    engines[2].ignore(gains[2])
    for engine in engines[1:]:
        train(engine, range(3))
    optimizer.step()
    assert not gains[1].eq(1).all()


@on_ranks(1)
def test_changes_after_wrapping_are_caught_also_in_a_plain_loop():
    def replace(model):
        model[0].weight = nn.Parameter(model[0].weight.detach().clone())

    for change, phrase in (
        (replace, r"0\.weight was replaced"),
        (lambda model: model.register_buffer("table", torch.ones(1, device="meta")), "table is on meta"),
        (lambda model: model.load_state_dict(model.state_dict(), assign=True), r"0\.weight was replaced"),
    ):
        engine = wrap(mlp())
        squared(engine, 0, 0).backward()
        change(engine.module)
        with pytest.raises(shardline.PlacementError, match=phrase):
            engine.optimizer.step()


@on_ranks(1)
def test_nested_batches_are_placed_and_keep_their_types():
    Pair = collections.namedtuple("Pair", "values label")

    @dataclasses.dataclass(frozen=True)
    class Sample:
        pair: Pair
        tokens: BatchEncoding
        rest: dict

    ones, engine = torch.ones(2), wrap(mlp(), precision="bf16", ignore=["raw"])
    rest = collections.defaultdict(list, raw=ones, nested=[(ones, None)])
    placed = engine.place(
        Sample(Pair(ones, "cat"), BatchEncoding({"ids": torch.arange(2), "mask": ones}), rest)
    )
    assert [type(part) for part in (placed, placed.pair, placed.tokens, placed.rest)] == [
        Sample,
        Pair,
        BatchEncoding,
        type(rest),
    ]
    for tensor in (placed.pair.values, placed.tokens.mask, placed.rest["nested"][0][0]):
        assert (tensor.dtype, tensor.device) == (torch.bfloat16, engine.world.device)
    assert (placed.pair.label, placed.rest["nested"][0][1], placed.tokens.ids.dtype) == (
        "cat",
        None,
        torch.int64,
    )
    assert placed.rest["raw"] is ones and rest["nested"][0][0] is ones


@on_ranks(1)
def test_a_type_that_is_registered_with_pytree_is_placed():
    class Graph:
        def __init__(self, nodes, name):
            self.nodes, self.name = nodes, name

    torch.utils._pytree.register_pytree_node(
        Graph, lambda graph: ([graph.nodes], graph.name), lambda parts, name: Graph(*parts, name)
    )
    placed = wrap(mlp(), precision="bf16").place([Graph(torch.ones(2), "ring")])[0]
    assert (type(placed), placed.name, placed.nodes.dtype) == (Graph, "ring", torch.bfloat16)
