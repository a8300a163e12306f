"""with-cards itself, and what users with cards meet in Python."""

import copy
import io
import re
import sys
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline
from support import BUILD, ON_GPU, assert_matches_one_process, mlp, on_ranks, run, torchrun, wrap

WITH_CARDS = BUILD / "with-cards"
GPT = [BUILD / "examples/train_gpt", "--ranks=2", "--layers=1", "--width=32", "--context=16", "--steps=40"]
pytestmark = [pytest.mark.cards, pytest.mark.skipif(not ON_GPU, reason="needs cards")]


def test_with_cards_passes_on_the_status_and_refuses_bad_flags_in_one_line():
    assert run(WITH_CARDS, "--memory=1 GiB", "sh", "-c", "exit 7", check=False).returncode == 7
    for flags, phrase in (
        (["--memory", "lots", "true"], "--memory"),
        (["--cards=0", "true"], "1 to 16"),
        ([], "missing"),
    ):
        result = run(WITH_CARDS, *flags, check=False)
        assert result.returncode == 2 and phrase in result.stderr and result.stderr.count("\n") == 1


def test_the_gpt_ends_at_one_loss_wherever_its_weights_are():
    def trained(flags, *options):
        result = run(WITH_CARDS, "--report", *flags, *GPT, "--stage=3", *options)
        return re.search(r"loss \S+ -> (\S+)", result.stdout)[1], result.stderr

    loss, report = trained([])
    assert float(loss) < 4 and re.search(r"card 0 +[\d.]+ MB +- +[\d.]+ MB", report)
    assert trained([], "--offload=all")[0] == loss
    unlinked, report = trained(["--no-peer-access"])
    assert unlinked == loss and re.search(r"card 0 +[\d.]+ MB +- +0 B", report)
    assert report.count("in pinned host memory") == 1


@pytest.mark.parametrize("devices", [[1, 0], [0, 2, 3]])
def test_founding_case_reversed_and_sparse_device_lists(devices):
    @on_ranks(len(devices), devices=devices)
    def on_the_listed_cards():
        world = shardline.init()
        assert world.device == dist.group.WORLD.bound_device_id == torch.device("cuda", devices[world.rank])
        dist.all_reduce(ones := torch.ones(1, device="cuda"))
        assert ones.item() == world.size
        for options in ({"stage": 2}, {"stage": 3, "offload": "all"}):
            assert_matches_one_process(mlp(), **options)
        assert [card for card in range(4) if torch._C._cuda_hasPrimaryContext(card)] == [world.device.index]

        model = mlp()
        model.table = {"user": torch.nn.Embedding(3, 16, device=f"cuda:{devices[world.rank - 1]}")}
        with pytest.raises(shardline.PlacementError, match=r'table\["user"\].weight is on cuda:'):
            assert_matches_one_process(model)

    on_the_listed_cards()


def test_out_of_memory_in_a_plain_loop_tells_both_ranks_the_way_out(tmp_path):
    program = """
        import torch
        import torch.distributed as dist

        dist.init_process_group("nccl")
        import shardline

        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
        engine = shardline.ShardedEngine(model, torch.optim.AdamW(model.parameters()), bucket_bytes="1MiB")
        model(torch.ones(1 + 20_000 * engine.world.rank, 512, device="cuda")).sum().backward()
        engine.step()
        """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(program))
    result = run(WITH_CARDS, "--memory=128MB", *torchrun(2), "--monitor-interval=3", script, check=False)
    for start in ("rank1]: torch.OutOfMemoryError", "RankError on rank 0: rank 1"):
        message = result.stderr[result.stderr.index(start) :][:2500]
        assert re.search(r"(?s)shardline holds .* on cuda:1.*To need less, try .*offload=", message)
    assert "Import shardline first" in result.stderr


def test_torchs_own_group_fails_with_the_advice_on_hidden_gpus():
    core = mock.Mock(
        advice="Ask for --gpus-per-node.", device=torch.device("cpu"), interface="", store=dist.HashStore()
    )
    core.blame.side_effect = shardline.RankError
    refused = mock.patch.object(
        dist, "init_process_group", side_effect=RuntimeError("invalid device ordinal")
    )
    with refused, pytest.raises(shardline.RankError):
        sys.modules["shardline._world.torch_group"].start(core)
    assert core.blame.call_args[0][0].endswith("invalid device ordinal\nAsk for --gpus-per-node.")


@on_ranks(2)
def test_the_model_itself_takes_a_batch_from_the_host_and_its_copies_are_plain():
    engine, inputs = wrap(model := mlp(), stage=3), torch.ones(2, 16)
    expected = engine(inputs)
    for each in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert each(inputs.to(engine.world.device)).equal(expected)
    assert model(inputs).equal(expected)
    torch.save(model, stream := io.BytesIO())
    assert b"shardline" not in stream.getvalue()
    for each in (copy.deepcopy(model).cpu(), model.cpu()):
        torch.testing.assert_close(each(inputs), expected.cpu())


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_recomputation_shares_the_fetch_of_backward(reentrant):
    layers = nn.ModuleList(nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))) for _ in range(6))
    engine = wrap(layers, stage=3, bucket_bytes=64 * 65 * 4)

    def step():
        x = torch.ones(1, 64, device=engine.world.device, requires_grad=True)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        engine.backward(x.sum())
        engine.step()

    step(), step()
    with engine.profile() as profile:
        step(), step()
    assert 1.5 < profile.summary().uploaded_bytes / sum(each.nbytes for each in layers.parameters()) <= 2
