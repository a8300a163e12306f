import random
from collections import Counter
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardline
from support import ROOT, assert_same_weights, mlp, on_ranks, train, wrap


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
