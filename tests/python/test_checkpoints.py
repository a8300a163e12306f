import copy
import math
import os
import random
from argparse import Namespace
from collections import Counter, deque
from datetime import date
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardline
from shardline._base import values
from support import ROOT, Counting, assert_same_weights, mlp, on_ranks, squared, train, wrap

pytestmark = pytest.mark.cards


@on_ranks(2)
def test_a_resume_restores_schedulers_every_generator_and_the_types_in_extra(tmp_path):
    def start(seed):
        for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
            set_seed(seed + shardline.init().rank)
        engine = wrap(nn.Sequential(mlp(), nn.Dropout(0.5)), precision="bf16")
        return engine, torch.optim.lr_scheduler.MultiStepLR(engine.optimizer, [1, 4])

    def go_on(engine, scheduler, steps):
        for step in steps:
            train(engine, [step])
            scheduler.step()
        return random.random(), numpy.random.rand()

    first, second = start(0), start(10)
    go_on(*first, range(3))
    odd = {1: (float("inf"), b"\x00", Path("a")), "__type__": {2}, "counts": Counter("aab"), "big": 10**30}
    first[0].save(
        tmp_path, {"scheduler": first[1].state_dict(), "odd": odd, "best": torch.tensor(0.5).bfloat16()}
    )
    draws = go_on(*first, range(3, 6))
    extra = second[0].load(tmp_path)
    second[1].load_state_dict(extra["scheduler"])
    assert go_on(*second, range(3, 6)) == draws
    assert_same_weights(second[0], first[0], 0)
    assert extra["odd"] == odd and extra["best"] == 0.5 and extra["best"].dtype == torch.bfloat16


@on_ranks(2)
def test_the_standard_library_opens_every_file_and_odd_extras_are_refused(tmp_path):
    model = mlp()
    model.register_buffer("flags", torch.tensor([True, False, True]))
    engine = wrap(model)
    train(engine, [0])
    engine.save(tmp_path)
    with pytest.raises(shardline.CheckpointError, match=r"extra\['callback'\] is a function"):
        engine.save(tmp_path, {"callback": lambda: None} if engine.world.rank == 1 else None)
    pieces = {
        key: piece for file in tmp_path.rglob("*.safetensors") for key, piece in load_file(file).items()
    }
    ranges = sorted(
        (int(key.split("/")[1]), key)
        for key in pieces
        if key.startswith("weight/") and key.endswith("/0.weight")
    )
    assert torch.cat([pieces[key] for _, key in ranges]).equal(model[0].weight.flatten().cpu())


@on_ranks(1)
def test_a_checkpoint_saved_from_cpp_loads():
    model = nn.Linear(7, 5, bias=False)
    model.register_buffer("counts", torch.zeros(3, dtype=torch.long))
    engine = wrap(model)
    assert engine.load(ROOT / "tests/data/version1") == {"epoch": 7}
    assert engine.optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    torch.testing.assert_close(model.weight.flatten().cpu(), torch.arange(35) / 7 - 0.0193, atol=2e-3, rtol=0)


def pinned_run():
    """tests/data/version2-python is this run after two steps on two ranks, and must load for ever."""
    model = nn.Sequential(nn.Linear(16, 3), Counting(None, 3), nn.Linear(3, 2))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter) / 4
    optimizers = [
        torch.optim.Adafactor(model[0].parameters(), 1e-2),
        torch.optim.NAdam(model[1].parameters(), 1e-2, eps=1e-2),
        OddState(model[2].parameters()),
    ]
    return model, optimizers, lambda forward, step: forward(torch.arange(16).add(step).cos()).square().sum()


@pytest.mark.both
@on_ranks(3)
def test_the_pinned_checkpoint_of_several_optimizers_still_resumes():
    model, optimizers, loss = pinned_run()
    engine = shardline.ShardedEngine(model, optimizers)
    extra = engine.load(ROOT / "tests/data/version2-python")
    assert extra.pop("average").tolist() == [0.5, 1.5] and extra.pop("order").tolist() == [2, 0, 1]
    assert extra == {"seen": {1: (math.inf, b"\xff", Path("a"))}}
    assert model[1].state == {"calls": 2}
    engine.backward(loss(engine, 2))
    engine.step()

    reference, optimizers, loss = pinned_run()
    for step in range(3):
        reference.zero_grad()
        loss(reference, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    reference[1].state = model[1].state
    assert_same_weights(model, reference)


PINNED = {"version3": None, "version4-nf4": "nf4", "version4-int8": "int8"}


def pinned_engine(quantize, scale):
    """Those in PINNED are this with a scale of 1, after one step on two ranks, and must load for ever."""
    model = nn.Sequential(nn.Linear(64, 65).requires_grad_(False), nn.Linear(65, 2), nn.Linear(2, 1))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter) * scale / 4
    return wrap(model, quantize=quantize, rank_local=["2"])


def pinned_step(engine):
    engine.backward(engine(torch.arange(64).add(engine.world.rank).cos()).square().sum())
    engine.step()


@pytest.mark.both
@pytest.mark.parametrize("name", PINNED)
@on_ranks(2)
def test_pinned_checkpoints_of_local_and_packed_weights_still_resume(name):
    resumed, unbroken = pinned_engine(PINNED[name], 3), pinned_engine(PINNED[name], 1)
    resumed.load(ROOT / "tests/data" / name)
    for engine in (unbroken, unbroken, resumed):
        pinned_step(engine)
    assert resumed.quantized == (["0.weight"] if PINNED[name] else [])
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict())


@on_ranks(2)
def test_extra_holds_tensors_and_arrays_of_any_size_and_layout(tmp_path):
    tensors = {
        "large": torch.randn(20_000_000),
        "column": torch.arange(6.0).view(3, 2)[:, 1],
        "expanded": torch.ones(1).expand(3),
        "transposed": torch.arange(6).view(3, 2).t(),
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "empty": torch.zeros(0, 3),
        "parameter": nn.Parameter(torch.ones(2)),
    }
    array = numpy.arange(4000).reshape(2, -1).T.astype(">f4")
    name = os.fsdecode(b"caf\xe9")
    odd = {name: (Path(name), b"\xff" * 5000, deque([1], 2), Namespace(dtype=torch.half), date(2020, 2, 29))}
    engine = wrap(mlp())
    engine.save(tmp_path / name, [tensors, array, odd])
    loaded = engine.load(tmp_path / name)
    torch.testing.assert_close(loaded[0], tensors, atol=0, rtol=0)
    numpy.testing.assert_array_equal(loaded[1], array, strict=True)
    assert loaded[2] == odd
    with pytest.raises(shardline.CheckpointError, match="holds no checkpoint"):
        engine.load(tmp_path / name / "absent")
    with pytest.raises(shardline.CheckpointError, match=r"extra\[0\] is an array of objects"):
        engine.save(tmp_path, [numpy.array([print])])


def test_a_tensor_in_the_extra_of_version_one_still_decodes():
    released = '{"__type__": "tensor", "value": ["bfloat16", [1], "AD8="]}'
    assert values.loads(released, {}).equal(torch.tensor([0.5]).bfloat16())


@on_ranks(2)
def test_an_adapter_is_saved_alone_and_in_the_background(tmp_path):
    def start():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(16, 20_000), nn.Linear(20_000, 16)).requires_grad_(False)
        return wrap(nn.Sequential(base, mlp()), bucket_bytes=1 << 20)

    first, second = start(), start()
    train(first, [0])
    saving = first.save(tmp_path, {"average": (average := torch.ones(3))}, frozen=False, wait=False)
    average.zero_()
    train(first, [1, 2])
    saving.wait()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 100_000
    assert second.load(tmp_path)["average"].tolist() == [1, 1, 1]
    train(second, [1, 2])
    assert_same_weights(second, first, 0)


class OddState(torch.optim.Optimizer):
    """Its state has nested containers, an infinity, and tensors of other shapes and dtypes."""

    def __init__(self, parameters, keepsake=None):
        super().__init__(parameters, {"lr": 1e-2})
        self.keepsake = keepsake

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            state = self.state[p]
            if not state:
                state.update(bound=math.inf, norms=deque(maxlen=2), keepsake=self.keepsake)
                state["a/b"] = {3: (p.new_zeros(2, 3, 1).permute(1, 2, 0), p.new_zeros(0))}
                state["visits"] = torch.zeros(1, dtype=torch.long, device=p.device)
            state["visits"] += 1
            state["norms"].append(p.grad.norm())
            state["a/b"][3][0].add_(p.grad.mean() * torch.arange(6, device=p.device).view(3, 1, 2))
            scale = state["visits"].item() + sum(state["norms"]) + state["a/b"][3][0][2, 0, 0]
            p.sub_(p.grad * scale.clamp(max=state["bound"]), alpha=self.param_groups[0]["lr"])


def test_the_state_of_any_optimizers_resumes_on_other_ranks(tmp_path):
    def optimizers(model):
        return [
            torch.optim.RMSprop(model[0].parameters(), 1e-3, momentum=0.5, centered=True),
            torch.optim.NAdam([model.gain, *model[1].parameters()], 1e-2, eps=1e-2),
            torch.optim.Adafactor(model[2].parameters(), 1e-2),
            torch.optim.Muon([model[3].weight], 1e-4),  # small, since it iterates in bf16
            torch.optim.SGD([model[3].bias], 0.1, momentum=0.9),
            OddState(model[4].parameters()),
        ]

    def states(optimizers):
        return [optimizer.state_dict()["state"] for optimizer in optimizers]

    def leg(steps, stage):
        model = nn.Sequential(*(nn.Linear(*sizes) for sizes in pairwise([16, 37, 5, 9, 7, 16])))
        model.gain = nn.Parameter(torch.tensor(2.0))
        reference = copy.deepcopy(model)
        engine = shardline.ShardedEngine(model, optimizers(model), bucket_bytes=512 * stage, stage=stage)
        if steps.start:
            engine.load(tmp_path)
            saved = torch.load(tmp_path / f"state{steps.start}.pt", weights_only=False)
            torch.testing.assert_close(states(engine.optimizers), saved, atol=0, rtol=0, check_device=False)
        for step in steps:
            engine.backward(squared(engine, 0, step) * model.gain)
            engine.step()
        engine.save(tmp_path, wait=False).wait()
        whole = states(engine.optimizers)
        engine.world.run_once(lambda: torch.save(whole, tmp_path / f"state{steps.stop}.pt"))
        plain = optimizers(reference)
        for step in range(steps.stop):
            reference.zero_grad()
            (squared(reference, 0, step) * reference.gain).backward()
            for optimizer in plain:
                optimizer.step()
        assert_same_weights(model, reference)

    on_ranks(2)(leg)(range(2), 1)
    on_ranks(3)(leg)(range(2, 4), 2)
    on_ranks(1)(leg)(range(4, 6), 1)


@on_ranks(2)
def test_state_that_cannot_leave_its_rank_is_refused_and_the_old_checkpoint_stays(tmp_path):
    model = mlp()
    optimizer = OddState(model.parameters(), keepsake=Fraction(1, 3))
    with pytest.warns(UserWarning, match="holds a Fraction"):
        engine = shardline.ShardedEngine(model, optimizer, rule="by tensor")
    engine.save(tmp_path, "untrained")
    train(engine, [0])
    with pytest.raises(shardline.CheckpointError, match="OddState holds a Fraction"):
        engine.save(tmp_path)
    assert engine.load(tmp_path) == "untrained"


@on_ranks(2)
def test_an_interrupt_inside_a_save_stays_an_interrupt(tmp_path):
    engine = wrap(mlp())
    interrupted = engine.world.rank == 1
    with (
        mock.patch("random.getstate", side_effect=KeyboardInterrupt if interrupted else random.getstate),
        pytest.raises(KeyboardInterrupt if interrupted else shardline.CheckpointError),
    ):
        engine.save(tmp_path)
    engine.save(tmp_path, "later")
    assert engine.load(tmp_path) == "later"
