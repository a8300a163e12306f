"""When a prepared model gets its values, under each framework."""

import copy
import itertools
import warnings

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

import shardline
import test_accelerate
import test_trainer
from shardline.lightning import ShardlineStrategy
from support import ON_GPU, adamw, assert_same_weights, batch, mlp, on_ranks, squared, wrap
from test_accelerate import accelerator, fabric, own_mlp
from test_lightning import Model, data, fitted, trainer
from test_trainer import assert_same_run, llama, ours, trained

pytestmark = test_trainer.pytestmark


def stored(model, file):
    shardline.init().run_once(lambda: save_file(model.state_dict(), file))
    return file


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def share_held(engine):
    return engine.memory().parameters / sum(each.nbytes for each in engine.module.parameters())


@on_ranks(2)
def test_lightning_applies_weights_once_and_before_a_checkpoint(tmp_path):
    base, saved = stored(Model(7), tmp_path / "base.safetensors"), tmp_path / "a.ckpt"
    whole, start = fitted("ddp", Model(7)), trainer("ddp").validate(Model(7), data(), verbose=False)
    for stage, build in ((2, Model), (3, lambda: on_meta(Model))):
        fitting, model = trainer(ShardlineStrategy(stage, weights=base), 1), build()
        assert fitting.validate(model, data(), verbose=False) == start
        fitting.fit(model, data())
        fitting.save_checkpoint(saved)
        for source in ({"weights": base}, {"init": True}):
            assert_same_weights(fitted(ShardlineStrategy(stage, **source), build(), resume=saved), whole)

        trained_once = copy.deepcopy(model.body)
        model.configure_optimizers = lambda model=model: torch.optim.SGD(model.parameters(), 0)
        fitting.fit_loop.max_epochs = 2
        for again in (fitting, trainer(ShardlineStrategy(stage, weights=base), 1)):
            again.fit(model, data())
            held = again.strategy.engine.memory().parameters
            again.test(model, data(), verbose=False)
            assert again.strategy.engine.memory().parameters == held
            assert_same_weights(model.body, trained_once, 0)
        with pytest.warns(UserWarning, match="went to the first model"):
            fitting.test(second := Model(3), data(), verbose=False)
        assert_same_weights(second, Model(3), 0)

    other = stored(Model(8), tmp_path / "other.safetensors")
    trainer(ShardlineStrategy(3, weights=other)).test(model, data(), verbose=False)
    assert_same_weights(model, Model(8), 0)


@on_ranks(2)
def test_configure_model_builds_a_large_model_on_the_host():
    class Late(Model):
        def __init__(self):
            super().__init__()
            del self.body

        def configure_model(self):
            self.body = Model().body
            assert self.body[0].weight.is_cpu

    assert_same_weights(fitted(ShardlineStrategy(3), Late()), fitted("ddp"))
    for stage, device in ((2, "cuda"), (3, "cpu")):
        with ShardlineStrategy(stage, parallel_devices=[torch.device("cuda", 0)]).tensor_init_context():
            assert torch.get_default_device().type == device


@pytest.mark.cpu
def test_a_fit_in_forked_ranks_is_not_undone_by_a_later_test(tmp_path):
    def quiet():
        strategy = ShardlineStrategy(weights=tmp_path / "base.safetensors", start_method="fork")
        return trainer(strategy, 1)

    torch.set_num_threads(1)
    save_file(Model(7).state_dict(), tmp_path / "base.safetensors")
    before = quiet().validate(Model(), data(), verbose=False)[0]["loss"]
    quiet().fit(model := Model(), data())
    assert quiet().validate(model, data(), verbose=False)[0]["loss"] < before


@on_ranks(2)
def test_the_trainer_applies_weights_once_and_before_evaluation_or_a_checkpoint(tmp_path):
    shardline.init().run_once(lambda: llama(7).save_pretrained(tmp_path / "base"))
    plain = trained(Trainer, tmp_path / "ddp", llama(7))
    start = test_trainer.trainer(Trainer, tmp_path, llama(7)).evaluate()["eval_loss"]
    for stage, build in ((2, llama), (3, lambda: on_meta(llama))):
        kind = ours(stage=stage, weights=tmp_path / "base", gather_optimizer_state=True)
        made = test_trainer.trainer(kind, tmp_path / "ours", build())
        assert made.evaluate()["eval_loss"] == pytest.approx(start)
        made.train()
        assert_same_run(made, plain)
        made.optimizer, made.args.learning_rate, made.args.save_strategy = None, 0, "no"
        made.train()
        assert_same_weights(made.model, plain.model)
        for resuming, saver in ((kind, "ours"), (ours(stage=stage, init=True), "ddp")):
            resumed = trained(resuming, tmp_path / "b", build(), resume=tmp_path / saver / "checkpoint-2")
            assert_same_weights(resumed.model, plain.model)

    ids = {"input_ids": test_trainer.ROWS[:1].to(shardline.init().device)}
    called = test_trainer.trainer(kind, tmp_path, on_meta(llama)).model(**ids).logits
    torch.testing.assert_close(called, llama(7).to(called.device)(**ids).logits)

    # llama() seeds torch, which would change the order of the data.
    arguments = TrainingArguments(tmp_path / "c", data_seed=42, save_strategy="no", **test_trainer.ARGUMENTS)
    anew = kind(args=arguments, model_init=lambda: on_meta(llama), train_dataset=test_trainer.DATA)
    for _ in range(2):
        anew.train()
        assert_same_weights(anew.model, plain.model)


@pytest.mark.both
@on_ranks(2)
def test_a_lora_base_stays_partitioned_and_resumes_from_meta(tmp_path):
    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    shardline.init().run_once(lambda: llama(0, 4096).save_pretrained(tmp_path / "base"))
    whole = trained(ours(stage=3), tmp_path, adapted(llama(0, 4096)), learning_rate=0.1)
    whole.evaluate()
    kind = ours(stage=3, weights=tmp_path / "base", init=True)
    empty = on_meta(lambda: adapted(llama(0, 4096)))
    resumed = trained(kind, tmp_path / "b", empty, resume=tmp_path / "checkpoint-2", learning_rate=0.1)
    assert_same_weights(resumed.model, whole.model, 0)
    # A card's page is larger than this model.
    assert ON_GPU or max(share_held(whole.engine), share_held(resumed.engine)) < 0.6


def steps_of(framework, **options):
    """How it takes a model and an optimizer, and where its engine is."""
    if framework == "fabric":
        made = fabric(test_accelerate.ShardlineStrategy(bucket_bytes=1024, **options))
        return made.setup_module, made.setup_optimizers, made.strategy
    made = accelerator(options)
    return made.prepare, made.prepare, made


@on_ranks(2)
def test_a_model_that_is_prepared_alone_has_its_values_at_once(tmp_path):
    warnings.filterwarnings("ignore", "weights= went")
    torch.manual_seed(0)
    first, base = mlp(), mlp()
    file, world = stored(base, tmp_path / "base.safetensors"), shardline.init()
    inputs = batch(0, 0).to(world.device)
    for framework, stage in itertools.product(("accelerate", "fabric"), (2, 3)):
        take_model, take_optimizer, owner = steps_of(framework, stage=stage, weights=file)
        with pytest.raises(shardline.CheckpointError, match="none of this model's tensors"):
            take_model(torch.nn.Bilinear(1, 1, 1))
        take_model(teacher := copy.deepcopy(first).requires_grad_(False))
        model, unseen = take_model(net := on_meta(mlp)), take_model(second := own_mlp())
        for actual, expected in ((net, base), (teacher, first), (second, first)):
            assert_same_weights(actual, expected, 0)
        with torch.no_grad():
            torch.testing.assert_close(model(inputs).cpu(), base(inputs.cpu()))

        for prepared, start, take in ((model, base, take_optimizer), (unseen, first, lambda same: same)):
            optimizer, expected = take(adamw(prepared)), adamw(reference := copy.deepcopy(start))
            squared(lambda x, prepared=prepared: prepared(x.to(world.device)), world.rank, 0).backward()
            optimizer.step()
            sum(squared(reference, rank, 0) / 2 for rank in range(2)).backward()
            expected.step()
            assert_same_weights(prepared.module, reference)
        assert owner.engine._core.memory().parameters == wrap(mlp(), stage=stage).memory().parameters

        trained_once = copy.deepcopy(net)
        take_optimizer(adamw(model))
        assert_same_weights(net, trained_once, 0)

    evaluated = accelerator({"stage": 3, "weights": file}).prepare_model(own_mlp(), evaluation_mode=True)
    assert_same_weights(evaluated, base, 0)
    steps_of("accelerate", stage=3, ignore=["2"])[0](partly := own_mlp())
    assert_same_weights(partly[0], first[0], 0)
    assert_same_weights(partly[2], own_mlp()[2], 0)
