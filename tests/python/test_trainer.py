"""Transformers' Trainer and its subclasses, each beside its own DDP."""

import contextlib
import os
import signal
import time
from unittest import mock

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from transformers import LlamaConfig, LlamaForCausalLM, Seq2SeqTrainer, Trainer, TrainerCallback
from trl import DistillationConfig, DistillationTrainer, DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import shardline
from shardline.transformers import sharded
from support import ON_GPU, ROOT, assert_same_weights, ending_in, on_ranks, run, torchrun

pytestmark = pytest.mark.cards

ROWS = torch.randint(3, 64, (48, 8), generator=torch.Generator().manual_seed(1))
DATA = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 2 + index % 6, -100)}
    for index, row in enumerate(ROWS)
]
ARGUMENTS = {
    "use_cpu": not ON_GPU,
    "bf16": False,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-2,
    "max_grad_norm": 0.5,
    "save_steps": 2,
    "logging_steps": 1,
    "disable_tqdm": True,
}


def llama(seed=0, vocabulary=64, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes, **options))


def ours(kind=Trainer, **options):
    return sharded(kind, bucket_bytes=4096, **options)


def trainer(kind, folder, model=None, callbacks=None, **options):
    arguments = transformers.Seq2SeqTrainingArguments(folder, **ARGUMENTS | options)
    return kind(model or llama(), arguments, train_dataset=DATA, eval_dataset=DATA[:8], callbacks=callbacks)


def trained(*args, resume=None, **options):
    (made := trainer(*args, **options)).train(resume_from_checkpoint=resume)
    shardline.init().barrier()
    return made


def assert_same_run(actual, expected, tolerance=1e-5):
    assert actual.engine is not None
    assert_same_weights(actual.model, expected.model, tolerance)
    for key in ("loss", "grad_norm", "eval_loss", "learning_rate"):
        logs = [
            [entry[key] for entry in each.state.log_history if key in entry] for each in (actual, expected)
        ]
        assert logs[0] == pytest.approx(logs[1], rel=10 * tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"eval_strategy": "steps", "eval_steps": 2, "activation_checkpointing": True}, 1e-5),
        ({"bf16": True, "max_grad_norm": 0, "max_steps": 2}, 2e-3),
        ({"optim": "adafactor"}, 1e-4),
        ({"optim": "rmsprop", "learning_rate": 1e-4}, 1e-4),
    ],
    ids=["recomputation", "bf16", "adafactor", "rmsprop"],
)
@on_ranks(2)
def test_weights_and_logs_match_the_trainers_ddp(tmp_path, options, tolerance):
    expected = trained(Trainer, tmp_path / "ddp", **options)
    for stage in (1, 2):
        assert_same_run(trained(ours(stage=stage), tmp_path / str(stage), **options), expected, tolerance)


@on_ranks(2)
def test_a_checkpoint_resumes_exactly_and_from_pretrained_reads_it(tmp_path):
    def model(seed=0):
        return llama(seed, attention_dropout=0.1).bfloat16()

    whole = trained(ours(), tmp_path, model())
    resumed = trained(ours(), tmp_path, model(1), resume=str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, whole.model, 0)
    whole.save_model(tmp_path / "final")
    shardline.init().barrier()
    for folder in ("final", "checkpoint-4"):
        assert_same_weights(LlamaForCausalLM.from_pretrained(tmp_path / folder), whole.model, 0)


@on_ranks(2)
def test_checkpoints_move_between_shardline_and_ddp(tmp_path):
    whole = trained(Trainer, tmp_path / "ddp")
    assert_same_run(trained(ours(), tmp_path / "a", resume=str(tmp_path / "ddp/checkpoint-2")), whole)
    gathered = trained(ours(gather_optimizer_state=True), tmp_path / "b")
    assert_same_run(gathered, trained(Trainer, tmp_path / "c", resume=str(tmp_path / "b/checkpoint-2")))
    with pytest.raises(KeyError):
        trained(Trainer, tmp_path / "d", resume=str(tmp_path / "a/checkpoint-4"))


@on_ranks(2)
def test_the_best_model_generation_and_further_training_match(tmp_path):
    def job(kind, folder):
        best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
        saving = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
        made = trained(
            kind,
            folder,
            llama(pad_token_id=0),
            predict_with_generate=True,
            generation_max_length=12,
            **best,
            **saving,
        )
        results = [os.listdir(folder), made.predict(DATA[:6]).predictions.tolist()]
        made.args.load_best_model_at_end, made.args.save_strategy = False, "no"
        made.train()
        made.optimizer = None
        made.train()
        return made, results

    actual, expected = job(ours(Seq2SeqTrainer), tmp_path / "ours"), job(Seq2SeqTrainer, tmp_path / "ddp")
    assert actual[1] == expected[1] and actual[1][0] != ["checkpoint-4"]
    assert_same_run(actual[0], expected[0])


@on_ranks(2)
def test_a_compiled_model_that_was_evaluated_first_is_sharded_too(tmp_path):
    expected = trained(Trainer, tmp_path / "ddp", max_steps=2)
    (actual := trainer(ours(), tmp_path, torch_compile_backend="eager", max_steps=2)).evaluate()
    actual.train()
    assert_same_run(actual, expected)


@on_ranks(2)
def test_lora_matches_resumes_and_saves_no_frozen_weights(tmp_path):
    def model():
        return peft.get_peft_model(llama(0, 8192), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    options = {"learning_rate": 0.1, "activation_checkpointing": True}
    whole = trained(ours(), tmp_path, model(), **options)
    assert_same_run(whole, trained(Trainer, tmp_path / "ddp", model(), **options))
    resumed = trained(ours(), tmp_path / "b", model(), resume=str(tmp_path / "checkpoint-2"), **options)
    assert_same_weights(resumed.model, whole.model, 0)
    assert sum(file.stat().st_size for file in (tmp_path / "checkpoint-4").rglob("*.safetensors")) < 100_000
    assert_same_weights(
        peft.PeftModel.from_pretrained(llama(0, 8192), tmp_path / "checkpoint-4"), whole.model, 0
    )


@on_ranks(2)
def test_evaluation_in_16_bits_casts_the_features_and_keeps_the_labels(tmp_path):
    def job(kind):
        torch.manual_seed(0)
        sizes = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 4, "encoder_ffn_dim": 8}
        config = transformers.WhisperConfig(
            **sizes, encoder_layers=1, encoder_attention_heads=2, num_labels=2
        )
        model = transformers.WhisperForAudioClassification(config)
        data = [{"input_features": torch.randn(4, 8), "labels": index % 2} for index in range(8)]
        arguments = transformers.TrainingArguments(tmp_path, **ARGUMENTS | {"save_strategy": "no"})
        (made := kind(model, arguments, train_dataset=data)).train()
        return made.predict(data)

    actual, expected = job(ours(precision="bf16")), job(Trainer)
    assert actual.predictions == pytest.approx(expected.predictions, abs=5e-3)
    assert actual.label_ids.tolist() == expected.label_ids.tolist()


@on_ranks(1)
def test_a_pushed_checkpoint_deletes_the_shards_of_the_last_one(tmp_path):
    made = trained(ours(), tmp_path, hub_strategy="checkpoint")
    made.push_in_progress = None
    with mock.patch("transformers.trainer.hf_api") as client:
        made._push_from_checkpoint(str(tmp_path / "checkpoint-4"))
    model, checkpoint = (call.kwargs for call in client().upload_folder.call_args_list)
    earlier = [
        str(file.relative_to(tmp_path / "checkpoint-2")) for file in tmp_path.glob("checkpoint-2/**/*.*")
    ]
    deleted = filter_repo_objects(earlier, allow_patterns=checkpoint["delete_patterns"])
    assert [name.rpartition("/")[2] for name in deleted] == ["rank-00000.safetensors"]
    assert "delete_patterns" not in model


@pytest.mark.parametrize(
    ("kind", "config"),
    [(SFTTrainer, SFTConfig), (DPOTrainer, DPOConfig), (DistillationTrainer, DistillationConfig)],
)
@pytest.mark.cpu  # on cards, TRL takes Triton kernels that the interpreter cannot run
@on_ranks(2)
def test_trls_trainers_match_their_ddp(tmp_path, kind, config):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    texts = [" ".join(map(str, row[: 3 + index % 5].tolist())) + " " for index, row in enumerate(ROWS)]
    columns = {"prompt": texts[:16], "chosen": texts[16:32], "rejected": texts[32:]}
    columns = {SFTTrainer: {"text": texts}, DPOTrainer: columns}.get(kind, {"prompt": texts})
    data = datasets.Dataset.from_dict(columns)
    short = {"max_completion_length": 2, "max_steps": 2} if kind is DistillationTrainer else {}

    def job(kind, folder):
        role = {DPOConfig: "ref_model", DistillationConfig: "teacher_model"}.get(config)
        reference = {role: llama(1)} if role else {}
        made = kind(
            llama(),
            args=config(folder, **ARGUMENTS | short),
            train_dataset=data,
            processing_class=tokenizer,
            **reference,
        )
        made.train()
        return made

    assert_same_run(actual := job(ours(kind), tmp_path / "ours"), job(kind, tmp_path / "ddp"))
    assert not torch.equal(actual.model.lm_head.weight, llama().lm_head.weight)


@on_ranks(2)
def test_a_signal_on_one_rank_makes_all_save_at_one_step(tmp_path):
    class Preempt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1 and args.process_index == 1:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(3.5)  # the Trainer waits three seconds before it heeds the signal

    stopped = trained(ours(), tmp_path, None, [Preempt()], enable_jit_checkpoint=True, save_strategy="no")
    assert stopped.state.global_step == 2
    resumed = trained(ours(), tmp_path / "b", resume=str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, trained(Trainer, tmp_path / "ddp").model)


@on_ranks(2)
def test_the_profiler_the_guard_and_named_faults_work_through_it(tmp_path):
    class Profiling(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.profile = stack.enter_context(profiled.engine.profile())

    with contextlib.ExitStack() as stack:
        (profiled := trainer(ours(), tmp_path, None, [profiling := Profiling()], save_strategy="no")).train()
    assert profiling.profile.summary().steps == 4

    (model := llama()).lookup = {"user": torch.nn.Embedding(2, 2, device="meta")}
    with pytest.raises(shardline.PlacementError, match=r'model\.lookup\["user"\]\.weight is on meta'):
        trained(ours(), tmp_path, model)

    class Stall(TrainerCallback):
        def on_step_end(self, args, *more, **kwargs):
            time.sleep(4 * args.process_index)

    with ending_in(shardline.RankError, "rank 1 stalled"):
        trained(ours(timeout=2), tmp_path, None, [Stall()], logging_strategy="no")


def test_mistakes_in_the_one_line_are_named():
    with (
        mock.patch("shardline.transformers.is_sagemaker_dp_enabled", return_value=True),
        pytest.raises(ValueError, match="SageMaker's smdistributed"),
    ):
        ours()(llama())
    for mistake, kind, phrase in (
        (lambda: sharded(llama()), TypeError, "takes Trainer or a subclass"),
        (lambda: sharded(Trainer, stag=2), TypeError, "stag is no option"),
        (lambda: sharded(Trainer, max_grad_norm=1), ValueError, "TrainingArguments"),
    ):
        with pytest.raises(kind, match=phrase):
            mistake()


def test_the_lora_example_trains_an_adapter_for_a_pretrained_model(tmp_path):
    example = [ROOT / "examples/lora.py", ROOT / "LICENSE", "--steps=2", "--batch=1", "--context=16"]
    run(*torchrun(2), *example, "--stage=3", "--offload=all", "--output", tmp_path)
    adapter = peft.load_peft_weights(tmp_path, "cpu")
    assert len(adapter) == 12 and all(weight.any() for weight in adapter.values())


@pytest.mark.both
@on_ranks(2)
def test_stage_3_from_the_meta_device_matches_ddp(tmp_path):
    shardline.init().run_once(lambda: llama().save_pretrained(tmp_path / "base"))
    with torch.device("meta"):
        model = llama()
    kind = ours(stage=3, weights=tmp_path / "base", cache_bytes=30_000)
    assert_same_run(trained(kind, tmp_path / "ours", model), trained(Trainer, tmp_path / "ddp"))
    resumed = trained(ours(stage=3), tmp_path / "again", resume=tmp_path / "ours/checkpoint-2")
    assert_same_weights(resumed.model, model, 0)
