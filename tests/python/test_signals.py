"""Signals at random moments, and forks."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
from unittest import mock

import pytest
import torch

import shardline
from support import adamw, assert_same_weights, mlp, on_ranks, squared, train, wrap


def optimizers_of(model, several):
    """The second optimizer runs as Python code, which a signal can cut short after the first has stepped."""
    if not several:
        return [adamw(model)]
    return [adamw(model[0]), torch.optim.RMSprop(model[2].parameters(), 1e-3, eps=1e-2)]


def engine_of(several, **options):
    return shardline.ShardedEngine(
        model := mlp(), optimizers_of(model, several), bucket_bytes=1024, **options
    )


def after_steps(count, several):
    """What one process has after as many steps on the batches of two ranks."""
    torch.manual_seed(0)
    optimizers = optimizers_of(model := mlp(), several)
    for step in range(count):
        sum(squared(model, rank, step) / 2 for rank in range(2)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def signal_after(seconds, number):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDLINE_TEST_CASES", "12"))))
def test_a_signal_at_any_moment_leaves_a_checkpoint_of_one_whole_step(seed, tmp_path):
    """A third each of Ctrl-C, a handler that saves, and preemption."""
    choices = random.Random(seed)
    number = [signal.SIGINT, signal.SIGUSR2, signal.SIGTERM][seed % 3]
    delays = choices.choice([{0}, {1}, {0, 1}])
    delays = {rank: choices.uniform(0, 0.15) for rank in delays}
    saved, several = tmp_path / "saved", seed % 4 >= 2

    def loop():
        engine = engine_of(several, stage=1 + seed % 2, timeout=30)

        def save_and_stop(*_):
            engine.save(saved)
            raise shardline.Error("saved in the signal handler")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR2, save_and_stop)
        engine.save(saved)
        assert not engine.save_if_preempted(saved)
        try:
            if engine.world.rank in delays:
                signal_after(delays[engine.world.rank], number)
            for step in range(10_000):
                train(engine, [step])
                if engine.save_if_preempted(saved, "preempted"):
                    return
                engine.save(saved)
            raise AssertionError("the signal was lost")
        except (KeyboardInterrupt, shardline.Error) as error:
            for each in (signal.SIGINT, signal.SIGUSR2):
                signal.signal(each, signal.SIG_IGN)
            assert number != signal.SIGTERM
            if set(delays) == {engine.world.rank} and number == signal.SIGINT:
                assert isinstance(error, KeyboardInterrupt)
            elif set(delays) == {engine.world.rank}:
                assert "signal handler" in str(error)
            with contextlib.suppress(shardline.RankError, shardline.CheckpointError):
                engine.save(saved)  # as programs do on their way out

    @on_ranks(2)
    def interrupted():
        loop()
        os._exit(0)  # the job may have failed, so there is no closing barrier

    @on_ranks(1)
    def check():
        engine = engine_of(several)
        assert (engine.load(saved) == "preempted") == (number == signal.SIGTERM)
        states = [state for each in engine.optimizers for state in each.state_dict()["state"].values()]
        steps = {int(state["step"]) for state in states} or {0}
        assert len(steps) == 1
        assert_same_weights(engine.module, after_steps(steps.pop(), several))

    interrupted()
    check()


@on_ranks(2)
def test_a_step_that_was_cut_short_between_two_optimizers_is_not_saved(tmp_path):
    engine = engine_of(several=True)
    train(engine, [0])
    engine.save(tmp_path)
    interrupted = engine.world.rank == 1
    rmsprop = sys.modules["torch.optim.rmsprop"]
    with (
        mock.patch.object(rmsprop, "rmsprop", side_effect=KeyboardInterrupt if interrupted else None),
        pytest.raises(KeyboardInterrupt if interrupted else shardline.RankError),
    ):
        train(engine, [1])
    with pytest.raises(shardline.CheckpointError, match="in the middle of its update"):
        engine.save(tmp_path)
    engine.load(tmp_path)
    train(engine, [1])
    engine.save(tmp_path)
    assert_same_weights(engine.module, after_steps(2, several=True))


@on_ranks(2)
def test_preemption_keeps_the_programs_handler_and_lets_a_worker_be_ended(tmp_path):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    engine = wrap(mlp())
    assert not engine.save_if_preempted(tmp_path)
    if not (worker := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
    if engine.world.rank == 1:
        signal.raise_signal(signal.SIGUSR1)
    assert not engine.save_if_preempted(tmp_path)  # the ranks agree only in a step
    train(engine, [0])
    assert engine.save_if_preempted(tmp_path, 1) and engine.load(tmp_path) == 1
    assert heard == [True] * engine.world.rank


@on_ranks(2)
def test_preemption_of_the_whole_process_group_spares_the_loaders_workers(tmp_path):
    os.setpgid(0, 0)
    engine = wrap(mlp())
    loader = torch.utils.data.DataLoader(range(50), num_workers=1, worker_init_fn=shardline.ignore_preemption)
    for step, _ in enumerate(batches := iter(loader)):
        train(engine, [step])
        if engine.save_if_preempted(tmp_path, step):
            break
        if step == 2:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                os.waitpid(os.fork() or _signal_group(number), 0)
    assert engine.load(tmp_path) == 3 and len(list(batches)) == 46


def _signal_group(number):
    signal.signal(number, signal.SIG_IGN)
    os.killpg(0, number)
    os._exit(0)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
@on_ranks(2)
def test_a_forked_worker_drops_an_engine_and_is_refused_collectives(transport):
    os.environ["SHARDLINE_TRANSPORT"] = transport
    engines = [wrap(mlp())]
    train(engines[0], [0])
    if not (worker := os.fork()):
        signal.alarm(30)
        try:
            engines[0].world.barrier()
        except shardline.Error as error:
            engines.clear()
            gc.collect()
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(worker, 0)[1] == 0
    train(engines[0], [1])
