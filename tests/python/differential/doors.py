"""The ways into the engine, and plain PyTorch. Each takes the same steps on the same data."""

import json
import logging

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import shardline
import shardline.accelerate
import shardline.fabric
import shardline.lightning
from shardline.transformers import sharded
from support import ACCELERATOR, ON_GPU

from .models import ROWS, rows

#: The step whose data is held out.
HELD_OUT = 1000


class Door:
    """`make_optimizer()` gives a new optimizer. `options` are the engine's."""

    engine = None

    def __init__(self, program, model, make_optimizer, options, folder, gathers):
        self.program, self.model, self.make_optimizer = program, model, make_optimizer
        self.options, self.folder, self.gathers = options, folder, gathers
        self.step = self.micro = 0
        self.rank, self.size = shardline.init().rank, shardline.init().size
        self.open()

    def batch(self, device="cpu"):
        self.micro += 1
        inputs = rows(self.step, self.micro % self.program.accumulate, self.rank, self.size)
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def fit(self, count, after_step):
        for _ in range(count):
            self.take_step()
            after_step()

    @torch.no_grad()
    def evaluate(self):
        inputs = {name: each.to(shardline.init().device) for name, each in rows(HELD_OUT, 0).items()}
        return self.forward(**inputs).loss.item()

    def again(self, new_optimizer):
        if new_optimizer:
            self.optimizer = self.make_optimizer()

    def bf16_option(self):
        return {"precision": "bf16"} if self.program.precision == "bf16" else {}

    def lightning_options(self):
        precision = {"fp32": "32-true", "bf16": "bf16-true", "autocast": "bf16-mixed"}[self.program.precision]
        logging.disable(logging.INFO)
        return {"accelerator": ACCELERATOR, "devices": self.size, "precision": precision}


class OneProcess(Door):
    """The reference: on the CPU, with no engine. In bf16 its parameters are the master weights."""

    def open(self):
        self.forward, self.optimizer = self.model, self.make_optimizer()

    def loss(self, inputs):
        dtype = torch.bfloat16 if self.program.precision == "bf16" else torch.float32
        weights = {name: each.to(dtype) for name, each in self.model.named_parameters()}
        with torch.autocast("cpu", torch.bfloat16, self.program.precision == "autocast"):
            return torch.func.functional_call(self.model, weights, kwargs=inputs).loss

    def take_step(self):
        for _ in range(self.program.accumulate):
            (self.loss(self.batch()) / self.program.accumulate).backward()
        if self.program.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.program.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self):
        return self.loss(rows(HELD_OUT, 0)).item()

    def save(self, path, how):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], path)

    def resume(self, path, how):
        weights, state = torch.load(path, "cpu")
        self.model.load_state_dict(weights)
        if how != "export":
            self.optimizer.load_state_dict(state)


class Plain(Door):
    def open(self):
        self.optimizer = self.make_optimizer()
        self.wrap(self.options)

    def wrap(self, options):
        self.engine = self.forward = shardline.ShardedEngine(
            self.model, self.optimizer, max_grad_norm=self.program.clip, **options | self.bf16_option()
        )

    def take_step(self):
        batches = [self.batch() for _ in range(self.program.accumulate)]
        if self.program.uneven and self.rank == self.step % self.size:  # it takes its rows one by one
            batches = [
                {name: tensor[row, None] for name, tensor in batch.items()}
                for batch in batches
                for row in range(ROWS // self.size)
            ]
        for batch in batches:
            with torch.autocast(ACCELERATOR, torch.bfloat16, self.program.precision == "autocast"):
                loss = self.engine(**batch).loss
            self.engine.backward(loss / len(batches), last=batch is batches[-1])
        self.engine.step()

    def again(self, new_optimizer):
        super().again(new_optimizer)
        self.wrap(self.options | {"weights": None, "init": None})

    def save(self, path, how):
        if how == "save gathered":
            state = [self.engine.master_weights(), self.optimizer.state_dict()]
            self.engine.world.run_once(lambda: torch.save(state, path))
        else:
            self.pending = self.engine.save(path, frozen=how == "save", wait=how == "save")

    def close(self):
        if getattr(self, "pending", None):
            self.pending.wait()

    def resume(self, path, how):
        OneProcess.resume(self, path, how) if how == "save gathered" else self.engine.load(path)


class Accelerate(Door):
    def open(self):
        self.accelerator = shardline.accelerate.Accelerator(
            cpu=not ON_GPU,
            mixed_precision="bf16" if self.program.precision == "autocast" else "no",
            gradient_accumulation_steps=self.program.accumulate,
            gather_optimizer_state=self.gathers,
            **self.options | self.bf16_option(),
        )
        self.forward, self.optimizer = self.accelerator.prepare(self.model, self.make_optimizer())

    @property
    def engine(self):
        return self.accelerator.engine

    def take_step(self):
        for _ in range(self.program.accumulate):
            with self.accelerator.accumulate(self.forward):
                self.accelerator.backward(self.forward(**self.batch(self.accelerator.device)).loss)
                if self.accelerator.sync_gradients and self.program.clip:
                    self.accelerator.clip_grad_norm_(self.forward.parameters(), self.program.clip)
                self.optimizer.step()
                self.optimizer.zero_grad()

    def again(self, new_optimizer):
        optimizer = self.make_optimizer() if new_optimizer else self.optimizer.optimizer
        self.accelerator.free_memory()
        model = self.accelerator.unwrap_model(self.forward)
        vars(model).pop("_is_accelerate_prepared", None)
        self.forward, self.optimizer = self.accelerator.prepare(model, optimizer)

    def save(self, path, how):
        self.accelerator.save_state(path, safe_serialization=not self.program.tied)

    def resume(self, path, how):
        self.accelerator.load_state(path)


class Fabric(Door):
    def open(self):
        self.fabric = lightning.Fabric(
            strategy=shardline.fabric.ShardlineStrategy(**self.options), **self.lightning_options()
        )
        self.fabric.launch()
        self.forward = self.fabric.setup_module(self.model)
        self.again(True)

    @property
    def engine(self):
        return self.fabric.strategy.engine

    def take_step(self):
        for left in reversed(range(self.program.accumulate)):
            with self.fabric.no_backward_sync(self.forward, enabled=left > 0):
                self.fabric.backward(self.forward(**self.batch()).loss / self.program.accumulate)
        if self.program.clip:
            self.fabric.clip_gradients(self.forward, self.optimizer, max_norm=self.program.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def again(self, new_optimizer):
        if new_optimizer:
            self.optimizer = self.fabric.setup_optimizers(self.make_optimizer())

    def save(self, path, how):
        self.fabric.save(path, {"model": self.forward, "optimizer": self.optimizer})

    def resume(self, path, how):
        self.fabric.load(path, {"model": self.forward, "optimizer": self.optimizer})


class _Constant(torch.optim.lr_scheduler.LRScheduler):
    """Unlike the stock ones, it lets a group join."""

    def get_lr(self):
        return [group["lr"] for group in self.optimizer.param_groups]


class Trainer(Door):
    def open(self):
        door = self

        class Own(transformers.Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                if "labels" in inputs:
                    return super().compute_loss(model, inputs, *args, **kwargs)
                return model(**door.batch(self.args.device)).loss

        class AfterStep(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                door.after_step()

            def on_save(self, args, state, *more, **kwargs):
                place = {
                    "folder": f"{args.output_dir}/checkpoint-{state.global_step}",
                    "step": state.global_step,
                }
                shardline.init().run_once(lambda: door.saving.write_text(json.dumps(place)))

        arguments = transformers.TrainingArguments(
            self.folder,
            use_cpu=not ON_GPU,
            bf16=self.program.precision == "autocast",
            gradient_accumulation_steps=self.program.accumulate,
            max_grad_norm=self.program.clip or 0,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=ROWS // self.size,
            label_names=["labels"],
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            ignore_data_skip=True,
        )
        self.trainer = sharded(Own, self.gathers, **self.options | self.bf16_option())(
            self.model,
            arguments,
            train_dataset=[{"input_ids": [0]}] * 120,
            eval_dataset=[{"input_ids": row, "labels": row} for row in rows(HELD_OUT, 0)["labels"]],
            callbacks=[AfterStep()],
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.resumed = {"folder": None, "step": 0}
        self.again(True)

    @property
    def engine(self):
        return self.trainer.engine

    def fit(self, count, after_step):
        self.after_step, self.trainer.args.max_steps = after_step, self.resumed["step"] + count
        self.trainer.train(self.resumed["folder"])
        self.resumed = {"folder": None, "step": 0}

    def evaluate(self):
        loss = self.trainer.evaluate()["eval_loss"]
        self.model.train()
        return loss

    def again(self, new_optimizer):
        if new_optimizer:
            self.optimizer = self.trainer.optimizer = self.make_optimizer()
            self.trainer.lr_scheduler = _Constant(self.optimizer)

    def save(self, path, how):
        self.saving, self.trainer.control.should_save = path, True

    def resume(self, path, how):
        self.resumed = json.loads(path.read_text())


class _Task(lightning.LightningModule):
    """An epoch is one step."""

    def __init__(self, door):
        super().__init__()
        self.inner, self.door = door.model, door

    def training_step(self, _):
        return self.inner(**self.door.batch(self.device)).loss

    def validation_step(self, _):
        self.log("loss", Door.evaluate(self.door), batch_size=1)

    def on_train_epoch_end(self):
        self.door.after_step()

    def configure_optimizers(self):
        return self.door.optimizer


class Lightning(Door):
    def open(self):
        self.task, self.forward, self.optimizer = _Task(self), self.model, self.make_optimizer()
        self.trainer = lightning.Trainer(
            strategy=shardline.lightning.ShardlineStrategy(
                gather_optimizer_state=self.gathers, **self.options
            ),
            accumulate_grad_batches=self.program.accumulate,
            gradient_clip_val=self.program.clip,
            use_distributed_sampler=False,
            limit_val_batches=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **self.lightning_options(),
        )
        self.resumed, self.epochs = None, 0

    @property
    def engine(self):
        return self.trainer.strategy.engine

    def fit(self, count, after_step):
        self.after_step, self.epochs = after_step, self.epochs + count
        self.trainer.fit_loop.max_epochs = self.epochs
        self.trainer.fit(self.task, DataLoader(range(self.program.accumulate)), ckpt_path=self.resumed)
        self.resumed = None

    def evaluate(self):
        if self.trainer.training:
            return super().evaluate()
        return self.trainer.validate(self.task, DataLoader([0]), verbose=False)[0]["loss"]

    def save(self, path, how):
        self.trainer.save_checkpoint(path)

    def resume(self, path, how):
        self.resumed, self.epochs = path, torch.load(path, "cpu")["epoch"] + 1


DOORS = {
    "plain": Plain,
    "accelerate": Accelerate,
    "fabric": Fabric,
    "trainer": Trainer,
    "lightning": Lightning,
}
