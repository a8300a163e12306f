"""Layers that are each rank's own, with any optimizer and through every framework."""

import copy

import pytest
import torch
from torch import nn

import shardline
import test_accelerate
import test_lightning
import test_trainer
from shardline.lightning import ShardlineStrategy
from support import assert_same_weights, mlp, on_ranks, squared, train, wrap

pytestmark = pytest.mark.cards


class Normalised(torch.optim.Optimizer):
    """Needs whole tensors, and keeps a number that depends on the gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[p]
            state["total"] = state.get("total", 0.0) + p.grad.norm().item()
            state["sum"] = state.get("sum", 0) + p.grad
            p.sub_(state["sum"] / state["total"], alpha=self.param_groups[0]["lr"])


def differs_between_ranks(tensor):
    world, first = shardline.init(), tensor.detach().clone()
    torch.distributed.broadcast(first, 0)
    return world.any(not torch.equal(first, tensor))


def personal(seed):
    torch.manual_seed(0)
    model = mlp()
    torch.manual_seed(seed)
    model[2].reset_parameters()
    return model


@on_ranks(2)
def test_any_optimizer_trains_them_as_beside_ddp_and_resumes(tmp_path):
    world = shardline.init()
    for stage, kind in ((2, Normalised), (3, Normalised), (3, torch.optim.Adamax)):
        model, fresh = personal(world.rank), personal(7)
        optimizer = kind((reference := copy.deepcopy(model).to(world.device)).parameters())
        engine, resumed = (
            shardline.ShardedEngine(each, kind(each.parameters()), stage, rank_local=[each[2]])
            for each in (model, fresh)
        )
        train(engine, range(2))
        engine.save(tmp_path)
        resumed.load(tmp_path)
        for each in (engine, resumed):
            train(each, range(2, 4))
        for step in range(4):
            optimizer.zero_grad()
            squared(lambda x, net=reference: net(x.to(world.device)), world.rank, step).backward()
            for shared in reference[0].parameters():
                torch.distributed.all_reduce(shared.grad.div_(world.size))
            optimizer.step()
        assert_same_weights(model, reference)
        assert_same_weights(fresh, model, 0)


@on_ranks(2)
def test_they_start_from_meta_and_may_be_clipped_written_and_added(tmp_path):
    world = shardline.init()
    wrap(source := mlp()).export(tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = mlp()
    optimizer = torch.optim.AdamW(model[0].parameters())
    engine = shardline.ShardedEngine(model, optimizer, 3, weights=tmp_path, rank_local="2")
    assert_same_weights(model, source, 0)
    for step in range(4):
        if step == 2:
            optimizer.add_param_group({"params": model[2].parameters()})
        model[2].bias.data.fill_(world.rank)
        squared(engine, world.rank, step).backward()
        assert differs_between_ranks(model[2].weight.grad.clone())
        if step > 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        model.zero_grad()
    assert differs_between_ranks(model[2].weight) and not differs_between_ranks(model[0].weight)
    with pytest.warns(match="own state for 2.weight"):
        optimizer.state_dict()
    with pytest.raises(ValueError, match="rank_local takes paths"):
        wrap(mlp(), rank_local=[model])


@on_ranks(2)
def test_each_framework_resumes_with_each_ranks_own(tmp_path):
    def accelerated(**given):
        return test_accelerate.loop(test_accelerate.accelerator({"stage": 3, "rank_local": "2"}), **given)

    accelerated(last=4, save=tmp_path / "state")
    assert_same_weights(accelerated(first=4, load=tmp_path / "state"), whole := accelerated(), 0)
    assert differs_between_ranks(whole[2].weight)

    def fitted(**given):
        return test_lightning.fitted(ShardlineStrategy(rank_local="body.2"), **given)

    fitted(epochs=1, save=tmp_path / "first.ckpt")
    assert_same_weights(fitted(resume=tmp_path / "first.ckpt"), whole := fitted(), 0)
    test_lightning.trainer(ShardlineStrategy(rank_local="body.2")).test(whole, test_lightning.data())
    assert differs_between_ranks(whole.body[2].weight)

    kind = test_trainer.ours(rank_local="model.norm")
    whole = test_trainer.trained(kind, tmp_path).model
    assert_same_weights(
        test_trainer.trained(kind, tmp_path, resume=str(tmp_path / "checkpoint-2")).model, whole, 0
    )
    assert differs_between_ranks(whole.model.norm.weight)


@on_ranks(2)
def test_a_prepared_model_without_an_optimizer_keeps_them():
    accelerator = test_accelerate.accelerator({"rank_local": "2"})
    companion = accelerator.prepare(nn.Linear(2, 2).requires_grad_(False))
    model = accelerator.prepare(net := test_accelerate.own_mlp())
    with pytest.warns(match="trains under DDP"):
        squared(lambda x: model(x.to(accelerator.device)), shardline.init().rank, 0).backward()
    assert differs_between_ranks(net[2].weight) and differs_between_ranks(net[2].weight.grad)
    assert not any(map(differs_between_ranks, (net[0].weight, net[0].weight.grad, companion.weight)))
