import sys
import textwrap

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from shardline.lightning import ShardlineStrategy
from support import ON_GPU, adamw, assert_same_weights, batch, free_port, mlp, on_ranks, run

pytestmark = pytest.mark.skipif(ON_GPU, reason="Lightning wants a GPU for each rank")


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


def trainer(strategy, epochs=2, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.05,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet,
        **options,
    )


@pytest.mark.parametrize("stage", [1, 2])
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
        fitting = trainer(ShardlineStrategy(), epochs, [callback], precision="bf16-mixed")
        fitting.fit(model, data(), data(), **options)
        return callback

    whole, resumed = Model(), Model(seed=1)
    best = fit(whole, 3, "whole")
    fit(resumed, 3, "parts", ckpt_path=fit(Model(), 1, "parts").last_model_path)
    assert whole.body[0].weight.dtype == torch.bfloat16
    assert_same_weights(resumed, whole, 0)
    assert len(list((tmp_path / "whole").iterdir())) == 2
    tested = trainer(ShardlineStrategy()).test(
        Model(seed=2), data(), ckpt_path=best.best_model_path, verbose=False
    )
    assert tested[0]["loss"] == pytest.approx(best.best_model_score.item(), rel=0.02)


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
