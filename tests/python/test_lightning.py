import contextlib
import os
import shutil
import signal
import sys
import textwrap
from unittest import mock

import lightning
import omegaconf
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import grad_norm
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import shardline
import shardline.pytorch_lightning
from shardline.lightning import ShardlineStrategy
from support import (
    ACCELERATOR,
    BUILD,
    ROOT,
    adamw,
    assert_same_weights,
    batch,
    ending_in,
    free_port,
    mlp,
    on_ranks,
    run,
)

pytestmark = pytest.mark.cards


class Model(lightning.LightningModule):
    def __init__(self, seed=0, target=0.5):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.body = mlp()

    def training_step(self, inputs):
        return (self.body(inputs).float() - self.hparams.target).square().mean()

    def validation_step(self, inputs):
        self.log("loss", self.training_step(inputs), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = adamw(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def data():
    return DataLoader(batch(0, 0, (40, 16)), batch_size=4)


def trainer(strategy, epochs=2, callbacks=(), namespace=lightning, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return namespace.Trainer(
        strategy=strategy,
        accelerator=ACCELERATOR,
        devices=2,
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        **quiet,
        **{"accumulate_grad_batches": 2, "gradient_clip_val": 0.05} | options,
    )


def fitted(strategy, model=None, epochs=2, callbacks=(), resume=None, save=None, **options):
    fitting = trainer(strategy, epochs, callbacks, **options)
    fitting.fit(model := model or Model(), data(), ckpt_path=resume, weights_only=False)
    if save:
        fitting.save_checkpoint(save)
    return model


def assert_matches_ddp(job, tolerance=2e-5):
    assert_same_weights(job("shardline"), job("ddp_find_unused_parameters_true"), tolerance)


@pytest.mark.both
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_fit_validate_and_test_match_lightnings_ddp(stage):
    models, trainers = (
        [Model(), Model()],
        [trainer(ShardlineStrategy(stage, bucket_bytes=1024)), trainer("ddp")],
    )
    losses = []
    for model, each in zip(models, trainers, strict=True):
        each.fit(model, data(), data())
        losses.append(
            [check(model, data(), verbose=False)[0]["loss"] for check in (each.validate, each.test)]
        )
    assert_same_weights(*models)
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@on_ranks(2)
def test_model_checkpoint_and_ckpt_path_resume_exactly_in_bf16(tmp_path):
    def fit(model, epochs, folder, **options):
        callback = ModelCheckpoint(tmp_path / folder, monitor="loss", save_last=True)
        fitting = trainer(ShardlineStrategy(), epochs, [callback], precision="bf16-true")
        fitting.fit(model, data(), data(), **options)
        return callback

    whole, resumed = Model(), Model(seed=1)
    best = fit(whole, 3, "whole")
    fit(resumed, 3, "parts", ckpt_path=fit(Model(), 1, "parts").last_model_path)
    assert whole.body[0].weight.dtype == torch.bfloat16
    assert_same_weights(resumed, whole, 0)
    kept = [os.path.basename(best.best_model_path), "last.ckpt"]
    assert sorted(os.listdir(tmp_path / "whole")) == [name + end for name in kept for end in ("", ".shards")]
    tested = trainer(ShardlineStrategy()).test(
        Model(seed=2), data(), ckpt_path=best.best_model_path, verbose=False
    )
    assert tested[0]["loss"] == pytest.approx(best.best_model_score.item(), rel=0.02)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "16-true"])
@on_ranks(2)
def test_each_precision_has_lightnings_meaning(precision):
    def job(strategy):
        options = {"precision": precision}
        if precision == "16-mixed":  # without a GPU, Lightning would take bf16
            scaler = torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-10)
            options = {"plugins": [MixedPrecision(precision, "cpu", scaler)]}
        elif precision == "16-true":  # its first steps are not skipped, since the loss is small
            options = {} if "ddp" in strategy else options
        seen = []
        watcher = LambdaCallback(
            on_train_batch_start=lambda trainer, model, inputs, _: seen.append(inputs.dtype)
        )
        model = fitted(strategy, callbacks=[watcher], **options)
        narrow = options.get("precision") == "16-true"
        assert {*seen, model.body[0].weight.dtype} == {torch.float16 if narrow else torch.float32}
        return model.float()

    assert_matches_ddp(job, 1e-3)


@on_ranks(2)
def test_clipping_by_value_and_the_gradient_norm_match_in_both_namespaces():
    class Older(pytorch_lightning.LightningModule):
        training_step, configure_optimizers = Model.training_step, Model.configure_optimizers

        def __init__(self, target=0.5):
            super().__init__()
            self.save_hyperparameters()
            self.body = Model().body

    def job(strategy, kind, namespace):
        model = kind()
        model.register_buffer("norms", torch.zeros(()))
        model.on_before_optimizer_step = lambda _: model.norms.add_(
            grad_norm(model, 2)["grad_2.0_norm_total"]
        )
        clipping = {"gradient_clip_val": 1e-2, "gradient_clip_algorithm": "value"}
        return fitted(strategy, model, namespace=namespace, **clipping)

    assert_matches_ddp(lambda strategy: job(strategy, Model, lightning))
    assert_matches_ddp(lambda strategy: job(strategy, Older, pytorch_lightning))


@on_ranks(2)
def test_two_optimizers_take_turns_and_resume(tmp_path):
    class Adversaries(Model):
        automatic_optimization = False

        def training_step(self, inputs):
            for optimizer, sign in zip(self.optimizers(), (1, -0.5), strict=True):
                with optimizer.toggle_model():
                    self.manual_backward(sign * super().training_step(inputs))
                    self.clip_gradients(optimizer, 0.05, "norm")
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return adamw(self.body[0]), torch.optim.RMSprop(self.body[2].parameters(), 1e-3, eps=1e-2)

    def job(strategy):
        by_hand = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
        fitted(strategy, Adversaries(), 1, save=tmp_path / strategy, **by_hand)
        return fitted(strategy, Adversaries(1), resume=tmp_path / strategy, **by_hand)

    assert_matches_ddp(job)


@on_ranks(2)
def test_a_backbone_thaws_and_resumes(tmp_path):
    class Headed(Model):
        backbone = property(lambda self: self.body[0])

        def configure_optimizers(self):
            return adamw(self.body[2])

    def job(strategy, **options):
        fitted(strategy, Headed(), 2, [BackboneFinetuning(1)], save=tmp_path / strategy, **options)
        return fitted(strategy, Headed(1), 3, [BackboneFinetuning(1)], resume=tmp_path / strategy, **options)

    # DDP never averages the gradients of what was frozen at the start, so it is right only on equal data.
    assert_matches_ddp(lambda strategy: job(strategy, use_distributed_sampler=False))
    copies = (model := job("shardline")).all_gather(model.backbone.weight)
    assert copies[0].equal(copies[1]) and not copies[0].cpu().equal(Headed().backbone.weight)


@on_ranks(2)
def test_every_reader_gets_the_averaged_weights_and_a_resumed_fit_the_trained_ones(tmp_path):
    def job(strategy):
        def averaging():
            return WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))

        fitted(strategy, None, 1, [averaging(), saver := ModelCheckpoint(tmp_path / strategy)])
        loaded = Model.load_from_checkpoint(saver.best_model_path)
        if strategy == "shardline":
            shardline.load_weights(read := Model(1), saver.best_model_path)
            assert_same_weights(read, loaded, 0)
        return torch.nn.ModuleList(
            [loaded, fitted(strategy, Model(1), 2, [averaging()], saver.best_model_path)]
        )

    assert_matches_ddp(job)


@on_ranks(2)
def test_what_hooks_put_in_a_checkpoint_and_change_in_it_counts(tmp_path):
    class Hooked(Model):
        def __init__(self, config):
            lightning.LightningModule.__init__(self)
            self.save_hyperparameters(config)
            self.body = Model(config.seed).body

        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = range(3)
            del checkpoint["state_dict"]["body.2.bias"]

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["own"] == range(3) and checkpoint["hyper_parameters"].seed == 0
            checkpoint["state_dict"]["body.0.bias"].zero_()
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.05

    def job(strategy):
        first, second = (Hooked(omegaconf.OmegaConf.create({"seed": n, "target": 0.5})) for n in (0, 1))
        fitted(strategy, first, 1, save=tmp_path / strategy)
        second.strict_loading = False
        return fitted(strategy, second, resume=tmp_path / strategy)

    assert_matches_ddp(job)


@on_ranks(2)
def test_checkpoints_move_between_shardline_and_ddp(tmp_path):
    whole = fitted("ddp")
    for saver, options, path, loader in (
        ("ddp", {}, tmp_path / "ddp.ckpt", "shardline"),
        (ShardlineStrategy(gather_optimizer_state=True), {}, tmp_path / "gathered.ckpt", "ddp"),
        ("shardline", {"plugins": [writer := AsyncCheckpointIO()]}, tmp_path / "plugin.ckpt", "ddp"),
    ):
        fitted(saver, None, 1, save=path, **options)
        writer.teardown()
        shardline.init().barrier()
        assert_same_weights(fitted(loader, Model(1), resume=path), whole)
    assert not list(tmp_path.glob("*.shards"))
    fitted("shardline", None, 1, save=tmp_path / "sharded.ckpt")
    with pytest.raises(KeyError, match="optimizer state"):
        fitted("ddp", resume=tmp_path / "sharded.ckpt")

    os.chdir(tmp_path)
    fitted("shardline", None, 1, save="memory://bucket/a.ckpt")
    assert not os.path.exists("memory:")
    if shardline.init().rank == 0:
        stored = ShardlineStrategy().load_checkpoint("memory://bucket/a.ckpt")["optimizer_states"][0]["state"]
        torch.testing.assert_close(stored, torch.load("ddp.ckpt")["optimizer_states"][0]["state"])


@on_ranks(2)
def test_a_folder_of_the_first_release_resumes_and_is_replaced(tmp_path):
    path, world = tmp_path / "last.ckpt", shardline.init()
    world.run_once(lambda: shutil.copytree(ROOT / "tests/data/version1.ckpt", path))
    assert_same_weights(resumed := fitted("shardline", Model(1), resume=path, save=path), fitted("ddp"))
    assert_same_weights(Model.load_from_checkpoint(path), resumed, 0)


@on_ranks(2)
def test_load_weights_and_the_command_take_a_ckpts_path(tmp_path):
    saver = ModelCheckpoint(tmp_path, save_last="link")
    model = fitted("shardline", callbacks=[saver])
    model.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    if shardline.init().rank == 1:
        return
    for path in (saver.best_model_path, saver.last_model_path, tmp_path / "weights.ckpt"):
        shardline.load_weights(read := Model(1), path)
        assert_same_weights(read, model, 0)
    command = BUILD / "bin/shardline"
    assert "is whole" in run(command, "verify", saver.last_model_path).stdout
    assert "exp_avg" in run(command, "inspect", saver.best_model_path).stdout
    run(command, "export", saver.best_model_path, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), dict(model.state_dict()), check_device=False
    )
    # The folder beside it now belongs to another file, so it is not read.
    torch.save({"state_dict": Model(2).state_dict()}, saver.best_model_path)
    shardline.load_weights(read, saver.best_model_path)
    assert_same_weights(read, Model(2), 0)


@on_ranks(2)
def test_a_file_resumes_only_with_the_state_of_its_own_save(tmp_path):
    path, world, whole = tmp_path / "a.ckpt", shardline.init(), fitted("ddp", epochs=3)
    fitted("shardline", None, 1, save=path)
    world.run_once(lambda: shutil.copy(path, tmp_path / "copy.ckpt"))
    with pytest.raises(shardline.CheckpointError, match=r"copy\.ckpt\.shards is missing"):
        fitted("shardline", resume=tmp_path / "copy.ckpt")
    # As if the job were killed once the state had been replaced, but not yet the file.
    later = fitted("shardline", None, 2)
    with mock.patch("shardline._integrations.lightning.files._commit"):
        later.trainer.save_checkpoint(path)
    assert torch.load(path)["epoch"] == 1
    assert_same_weights(fitted("shardline", Model(1), 3, resume=path), whole)


def be_in_slurm(tasks):
    rank = str(shardline.init().rank % tasks)
    slurm = {"NTASKS": str(tasks), "PROCID": rank, "LOCALID": rank, "NODEID": "0", "JOB_ID": "7"}
    os.environ.update({f"SLURM_{name}": value for name, value in slurm.items()})
    os.environ["SLURM_NTASKS_PER_NODE"] = "2"
    return {"plugins": [SLURMEnvironment()]}


def signal_on_rank_1(number):
    def send(trainer, model, *args):
        if trainer.fit_loop.total_batch_idx == 2 and trainer.global_rank == 1:
            signal.raise_signal(number)

    return LambdaCallback(on_before_backward=send)


@on_ranks(2)
def test_slurms_signal_saves_after_the_next_step_and_requeues(tmp_path):
    options = be_in_slurm(2) | {"default_root_dir": tmp_path}
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as call:
        fitted("shardline", None, 1, [signal_on_rank_1(signal.SIGUSR1)], **options)
    assert call.call_args_list == [mock.call(["scontrol", "requeue", "7"])] * (1 - shardline.init().rank)
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 2
    requeued = fitted("shardline", Model(1), 1, max_steps=2, **options)
    assert_same_weights(requeued, fitted("ddp", max_steps=2))

    # Folders whose files are gone, as after a save that was cut short, or `rm *.ckpt`.
    shardline.init().run_once((tmp_path / "hpc_ckpt_2.ckpt.shards").mkdir)
    assert_same_weights(fitted("shardline", Model(1), 1, max_steps=2, **options), requeued, 0)
    shardline.init().run_once((tmp_path / "hpc_ckpt_1.ckpt").unlink)
    assert_same_weights(fitted("shardline", Model(1), 1, **options), fitted("ddp", Model(1), 1))


@on_ranks(2)
def test_sigterm_on_one_rank_stops_all_after_one_batch(tmp_path):
    saver = ModelCheckpoint(tmp_path, save_on_exception=True)
    with pytest.raises(SystemExit):
        fitted("shardline", None, 1, [signal_on_rank_1(signal.SIGTERM), saver])
    assert torch.load(next(tmp_path.glob("*.ckpt")))["global_step"] == 2


@on_ranks(2)
def test_one_slurm_task_for_two_devices_is_refused():
    with pytest.raises(ValueError, match="among 2 ranks, but SLURMEnvironment has 1"):
        fitted("shardline", **be_in_slurm(1))


@on_ranks(2)
def test_the_profiler_the_guard_and_named_faults_work_through_it(tmp_path):
    with contextlib.ExitStack() as stack:
        profiles = []
        start = LambdaCallback(
            on_fit_start=lambda trainer, _: profiles.append(
                stack.enter_context(trainer.strategy.engine.profile())
            )
        )
        fitted("shardline", None, 1, [start])
    assert profiles[0].summary().steps == 3

    stray, model = torch.nn.Linear(16, 16, device="meta"), Model()
    model.body.register_forward_pre_hook(lambda _, inputs: stray(*inputs))
    with pytest.raises(shardline.PlacementError, match="is on meta, and reached aten::linear"):
        fitted("shardline", model)

    uneven = DataLoader(batch(0, 0, (16 - 8 * shardline.init().rank, 16)), batch_size=4)
    with ending_in(shardline.RankError, "(?s)rank 1.*loaders of different lengths"):
        trainer("shardline", 2, [ModelCheckpoint(tmp_path)], use_distributed_sampler=False).fit(
            Model(), uneven
        )


@pytest.mark.cpu
def test_founding_case_prepare_data_runs_once_and_setup_knows_its_rank(tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(
        textwrap.dedent("""
        import lightning, shardline, torch
        from shardline.lightning import ShardlineStrategy

        class Model(lightning.LightningModule):
            def prepare_data(self):
                print("prepare_data", shardline.init().rank, file=open("log", "a"))
            def setup(self, stage):
                world = shardline.init()
                print("setup", world.rank, world.size, world.device, file=open("log", "a"))
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, inputs):
                return self.layer(inputs).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(strategy=ShardlineStrategy(), accelerator="cpu", devices=2, max_steps=2)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
        """)
    )
    run(sys.executable, script, cwd=tmp_path, env={"MASTER_PORT": str(free_port())})
    assert sorted((tmp_path / "log").read_text().splitlines()) == [
        "prepare_data 0",
        "setup 0 2 cpu",
        "setup 1 2 cpu",
    ]
