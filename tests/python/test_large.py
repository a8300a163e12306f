"""Stage 3 with real models, and starting on the meta device. With cache_bytes, CPU ranks read as GPUs do."""

import copy
import functools
import io
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import shardline
from support import (
    adamw,
    assert_matches_one_process,
    assert_same_weights,
    batch,
    ending_in,
    mlp,
    on_ranks,
    plain_step,
    seeded,
    train,
    wrap,
)

pytestmark = pytest.mark.cards

Llama = transformers.LlamaForCausalLM
in_place_and_cached = pytest.mark.parametrize(
    "cache_bytes", [pytest.param(None, marks=pytest.mark.cpu), 12_000]
)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    return Llama(Llama.config_class(vocab_size=50, tie_word_embeddings=True, **sizes))


def language_loss(forward, rank, step):
    ids = torch.randint(50, (1, 5), generator=seeded(rank, step))
    return forward(input_ids=ids, labels=ids, use_cache=False).loss


@in_place_and_cached
@on_ranks(2)
def test_a_llama_trains_generates_unequal_lengths_and_is_saved_by_one_rank(cache_bytes, tmp_path):
    def checkpointed(engine):
        engine.module.gradient_checkpointing_enable({"use_reentrant": True})
        return engine

    world, model = shardline.init(), llama()
    assert_matches_one_process(model, language_loss, prepare=checkpointed, stage=3, cache_bytes=cache_bytes)
    engine = wrap(model.eval(), stage=3, cache_bytes=cache_bytes)
    plain = copy.deepcopy(model)
    prompt, length = engine.place(torch.tensor([[3, 4]])), 2 + 5 * world.rank
    assert torch.equal(
        *(each.generate(prompt, max_new_tokens=length, do_sample=False) for each in (model, plain))
    )
    if world.rank == 0:
        model.save_pretrained(tmp_path)
        torch.save(model.state_dict(), file := io.BytesIO())
        assert_same_weights(Llama.from_pretrained(tmp_path), plain, 0)
        torch.testing.assert_close(
            torch.load(io.BytesIO(file.getvalue())), plain.state_dict(), atol=0, rtol=0
        )


@on_ranks(2)
def test_selective_checkpointing_does_not_see_the_fetches():
    def selective(engine):
        saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        engine.module.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": saved})
        return engine

    assert_matches_one_process(llama(), language_loss, prepare=selective, stage=3, cache_bytes=12_000)


@pytest.mark.cpu
@in_place_and_cached
@on_ranks(2)
def test_compiled_code_and_higher_order_operators_read_the_weights(cache_bytes):
    class Branching(nn.Linear):
        def forward(self, x):
            return (
                torch.cond(x.sum() > 0, lambda w: x @ w, lambda w: x @ w.T.tanh(), (self.weight,)) + self.bias
            )

    torch._inductor.config.compile_threads = 1
    assert_matches_one_process(mlp(), prepare=torch.compile, stage=3, cache_bytes=cache_bytes)
    assert_matches_one_process(Branching(16, 16), stage=3, cache_bytes=cache_bytes)


@pytest.mark.both
@in_place_and_cached
@on_ranks(2)
def test_writes_that_pass_no_operator_or_come_from_a_collective_count_once(cache_bytes):
    model = mlp()
    reference = copy.deepcopy(model)
    optimizer, engine = adamw(reference), wrap(model, stage=3, cache_bytes=cache_bytes)
    arrays = [net[0].bias.detach().numpy() for net in (model, reference) if engine.world.device.type == "cpu"]
    for step in range(3):
        for array in arrays:
            array += 0.25
        torch.distributed.all_reduce(model[2].bias.data)
        reference[2].bias.data *= 2
        train(engine, [step])
        plain_step(reference, optimizer, step)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_late_write_through_an_array_on_one_rank_is_named():
    for stage in (2, 3) if shardline.init().device.type == "cpu" else ():  # NumPy has only host memory
        engine = wrap(model := mlp(), stage=stage)
        array = model[0].bias.detach().numpy()
        train(engine, range(20))
        array += engine.world.rank
        with pytest.raises(shardline.RankError, match=r"0\.bias was written"):
            train(engine, [20])


@on_ranks(2)
def test_a_meta_model_is_filled_from_a_folder_with_ties_buffers_and_new_adapters(tmp_path):
    warnings.simplefilter("error", UserWarning)
    world, source = shardline.init(), llama()
    world.run_once(lambda: source.save_pretrained(tmp_path, max_shard_size="8kB"))
    for stage in (2, 3):
        with torch.device("meta"):
            model = llama()
        engine = wrap(model, stage=stage, weights=tmp_path)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(language_loss(engine, 0, 0).cpu(), language_loss(source, 0, 0))

    with torch.device("meta"):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm", "down_proj"])
        model = peft.get_peft_model(llama(), config)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    with pytest.raises(shardline.PlacementError, match=r"lora_A.* on meta, and not in .*\nIf it has been"):
        shardline.ShardedEngine(model, optimizer, 3, weights=tmp_path)
    warnings.filterwarnings("ignore", r"init gives new values to .*q_proj\.lora_A.*q_proj\.lora_B")
    engine = shardline.ShardedEngine(model, optimizer, 3, weights=tmp_path, init=True)
    engine.backward(loss := language_loss(engine, 0, 0))
    torch.testing.assert_close(loss.cpu(), language_loss(source, 0, 0))
    assert engine.step().grad_norm > 0

    with pytest.raises(shardline.CheckpointError, match="none of this model's tensors"):
        wrap(mlp(), weights=tmp_path)


@on_ranks(1)
def test_a_module_to_save_that_has_values_keeps_them_beside_the_base_models_files(tmp_path):
    llama().save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(llama(), config)
    trained = nn.init.constant_(model.get_base_model().model.norm.modules_to_save["default"].weight, 7)
    with pytest.warns(UserWarning, match="keeps its own"):
        wrap(model, weights=tmp_path)
    assert trained.eq(7).all()


@on_ranks(1)
def test_an_adapter_that_cannot_start_from_meta_is_named():
    with torch.device("meta"):
        model = peft.get_peft_model(llama(), peft.LoHaConfig(r=2, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match=r"hada_w1_a.* only plain LoRA"):
        wrap(model, stage=3, init=True)


def from_scratch(folder):
    def scale_heads(module):
        if isinstance(module, Llama):
            module.model.layers[1].mlp.up_proj.weight.mul_(10)

    with torch.device("meta"):
        models = [llama(), llama(), mlp()]
    wrap(models[0], stage=3, init=True)
    torch.manual_seed(0)
    wrap(models[1], stage=3, init=scale_heads)
    with pytest.warns(UserWarning, match="each module's own initialiser"):
        engine = wrap(models[2], stage=3)
    assert engine(batch(0, 0)).isfinite().all()
    spreads = [
        [layer.mlp.up_proj.weight.std().item() for layer in model.model.layers] for model in models[:2]
    ]
    assert spreads == [pytest.approx(each, rel=0.15) for each in ([0.02] * 3, [0.02, 0.2, 0.02])]
    assert models[0].model.norm.weight.eq(1).all()
    if engine.world.rank == 0:
        torch.save([model.state_dict() for model in models], folder / str(engine.world.size))


def test_training_from_scratch_starts_alike_on_any_number_of_ranks(tmp_path):
    for size in (1, 3):
        on_ranks(size)(from_scratch)(tmp_path)
    torch.testing.assert_close(*(torch.load(tmp_path / size, "cpu") for size in "13"), atol=0, rtol=0)


@on_ranks(1)
def test_what_no_initialiser_fills_is_named():
    with torch.device("meta"):
        model = mlp()
        model.gain = nn.Parameter(torch.ones(3))
    with ending_in(shardline.PlacementError, r"model\.gain is on meta, and its initialiser left it"):
        wrap(model, init=True)
