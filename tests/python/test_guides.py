"""The programs of the tutorial and the guides, on tiny models."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import diffusers
import peft
import pytest
import tokenizers
import torch
import transformers
import yaml
from PIL import Image
from trl import DPOTrainer, GRPOTrainer, SFTConfig, SFTTrainer  # noqa: F401  (or each forked rank would import them)

import shardline
import shardline.transformers
from support import BUILD, ON_GPU, ROOT, free_port, on_ranks, run

EXAMPLES = ROOT / "examples"
CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def example(name, *arguments, ranks=2):
    """What rank 0 prints. Forked ranks run the program, which spares each the seconds of its imports."""

    @on_ranks(ranks)
    def main():
        sys.argv = [name, *map(str, arguments)]
        datasets.config.HF_DATASETS_CACHE = Path("cache").absolute()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        Path(f"output-{os.environ['RANK']}").write_text(output.getvalue())

    main()
    return Path("output-0").read_text()


def code_in(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(heading)[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]


def byte_tokenizer():
    words = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", chat_template=CHAT, model_max_length=256
    )


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trl_on_cards(monkeypatch):
    """Stand-in cards lack two of the functions that TRL's loss calls on a GPU."""
    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
        monkeypatch.setattr("trl.kernels.chunked_logprob._MM_OUT_DTYPE", False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, bos_token_id=None, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def assert_is_trained(folder, base):
    tuned, start = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (folder, base))
    moved = (tuned.lm_head.weight - start.lm_head.weight.to(tuned.dtype)).abs().max()
    assert 0 < moved < 0.01 and transformers.AutoTokenizer.from_pretrained(folder).chat_template == CHAT


@pytest.mark.cards
def test_the_tutorial_follows_plain_pytorch_profiles_resumes_and_exports(base):
    flags = [ROOT / "LICENSE", "--model", base, "--tokens=16"]
    plain = losses(example("tutorial/before.py", *flags, "--steps=4", ranks=1))
    first = example("tutorial/train.py", *flags, "--steps=4", "--profile", ranks=1)
    assert len(plain) == 4 and losses(first) == pytest.approx(plain, abs=0.02)
    assert "exposed" in first and "<svg" in Path("profile.html").read_text()
    assert re.findall(r"step (\d+)", example("tutorial/train.py", *flags, "--steps=6")) == ["5", "6"]
    assert_is_trained("tuned", base)


@pytest.mark.cards
@pytest.mark.both
def test_qlora_trains_an_adapter_that_resumes_on_other_ranks_and_merges(base, trl_on_cards):
    flags = [EXAMPLES / "data/chats.jsonl", "--model", base]
    example("qlora.py", *flags, "--steps=2")
    first = peft.load_peft_weights("adapter", "cpu")
    example("qlora.py", *flags, "--steps=4", "--resume", ranks=1)
    second = peft.load_peft_weights("adapter", "cpu")
    assert len(first) == 14 and all(0 < (first[name] - second[name]).abs().max() < 1e-3 for name in first)
    on_ranks(1)(exec)(code_in("guides/qlora.md", "## Use the adapter")[0], {})
    merged, start = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in ("merged", base))
    assert not merged.model.layers[0].mlp.up_proj.weight.equal(start.model.layers[0].mlp.up_proj.weight)


@pytest.mark.cards
@pytest.mark.parametrize("block", [0, 1])
@on_ranks(2)
def test_the_qlora_guides_lines_for_an_existing_script_train_an_adapter(base, trl_on_cards, block):
    code = code_in("guides/qlora.md", "## Change a script that you have")[block]
    datasets.config.HF_DATASETS_CACHE = Path("cache").absolute()
    names = {
        "name": str(base),
        "config": SFTConfig("adapter", max_steps=2, bf16=ON_GPU, use_cpu=not ON_GPU, save_strategy="no"),
        "data": datasets.load_dataset("json", data_files=str(EXAMPLES / "data/chats.jsonl"), split="train"),
    }
    torch.compiler.set_stance("force_eager")  # or bitsandbytes would compile its kernels
    exec(code, names)
    (trainer := names["trainer"]).train()
    assert bool(trainer.engine.quantized) == (block == 0)
    assert all(each.any() for name, each in trainer.model.named_parameters() if "lora_B" in name)


@pytest.mark.cards
def test_one_card_trains_every_weight_with_its_state_on_the_host(base):
    output = example("one_card.py", ROOT / "LICENSE", "--model", base, "--tokens=16", "--steps=3", ranks=1)
    assert len(losses(output)) == 3 and ("host=0" not in output) == ON_GPU
    assert_is_trained("tuned", base)


@pytest.mark.parametrize("program", [["dpo.py", EXAMPLES / "data/preferences.jsonl"], ["grpo.py"]])
@pytest.mark.cards
def test_dpo_and_grpo_train(base, trl_on_cards, program):
    example(*program, "--model", base, "--steps=2", "--output=tuned")
    assert_is_trained("tuned", base)


@pytest.mark.cards
def test_diffusion_trains_the_unet_alone():
    torch.manual_seed(0)
    small = {"norm_num_groups": 4, "block_out_channels": (8,), "layers_per_block": 1}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(64, cross_attention_dim=8, attention_head_dim=2, **small, **blocks)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(vocab_size=257, max_position_embeddings=256, **sizes)
    parts = diffusers.AutoencoderKL(**small), transformers.CLIPTextModel(config), byte_tokenizer(), unet
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    start = diffusers.StableDiffusionPipeline(*parts, scheduler, None, None, requires_safety_checker=False)
    start.save_pretrained("base")
    Image.new("RGB", (20, 12), "red").save("red.png")
    Path("red.txt").write_text("a red square")

    assert len(losses(example("diffusion.py", ".", "--model=base", "--size=8", "--steps=3"))) == 3
    tuned = diffusers.StableDiffusionPipeline.from_pretrained("tuned")
    assert tuned.vae.encoder.conv_in.weight.equal(start.vae.encoder.conv_in.weight)
    moved = [
        (a - b.bfloat16()).abs().max()
        for a, b in zip(tuned.unet.parameters(), unet.parameters(), strict=True)
    ]
    assert 0 < max(moved) < 0.01


@on_ranks(1)
def test_the_guides_plan_of_any_model_fits():
    exec(code_in("guides/fit.md", "## Plan any other model")[0], names := {})
    assert names["plan"].fits and "Will it fit? yes" in str(names["plan"])


def test_the_ported_loop_learns_saves_and_exports():
    found = losses(example("ported.py"))
    assert found[-1] < found[0] / 10
    assert "is whole" in run(BUILD / "bin/shardline", "verify", "ported/checkpoint").stdout
    assert Path("ported/model.safetensors").is_file()


def final_output(output):
    return float(re.search(r"stopped at step 20 with output (\S+)", output)[1])


@pytest.fixture
def unbroken():
    return pytest.approx(
        final_output(example("resume.py", "--steps=20", "--checkpoint=whole", ranks=1)), abs=2e-3
    )


def test_a_run_that_resumes_on_other_ranks_ends_where_an_unbroken_one_does(unbroken):
    example("resume.py", "--steps=10")
    resumed = example("resume.py", "--steps=20", ranks=3)
    assert "resumed at step 10 on 3 ranks" in resumed and final_output(resumed) == unbroken


def test_the_slurm_job_runs_under_a_mock_of_srun(tmp_path, unbroken):
    (srun := tmp_path / "srun").write_text(
        "#!/bin/sh\n"
        "export SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NODELIST=127.0.0.1\n"
        'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &\n'
        'SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!\n'
    )
    srun.chmod(0o755)
    job = {"PATH": f"{tmp_path}:{BUILD / 'bin'}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
    output = run("bash", EXAMPLES / "slurm_python.sh", EXAMPLES / "resume.py", "--steps=20", env=job).stdout
    assert "SLURM: SLURM_PROCID=1" in output and final_output(output) == unbroken


def test_the_command_of_the_kubernetes_job_runs_as_two_pods_would(tmp_path, unbroken):
    _, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    settings = {each["name"]: each["value"] for each in container["env"]}
    local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SHARDLINE_HUB_PORT": free_port()}
    local |= {"RANKS_PER_POD": 1, "CHECKPOINT": tmp_path / "checkpoint", "STEPS": 20}
    assert local.keys() <= settings.keys()
    env = os.environ | settings | {name: str(value) for name, value in local.items()}
    pods = [
        subprocess.Popen(
            ["timeout", "120", *container["command"]],
            env=env | {"JOB_COMPLETION_INDEX": str(index)},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(job["spec"]["completions"])
    ]
    outputs = [pod.communicate()[0] for pod in pods]
    assert [pod.returncode for pod in pods] == [0, 0] and final_output(outputs[0]) == unbroken


@pytest.mark.cards
@pytest.mark.both
def test_the_placement_error_is_the_one_that_the_guide_explains():
    @on_ranks(1)
    def fails():
        sys.argv = ["misplaced.py"]
        with pytest.raises(shardline.PlacementError) as error:
            runpy.run_path(str(EXAMPLES / "misplaced.py"))
        guide = (ROOT / "docs/guides/placement-error.md").read_text()
        assert set(str(error.value).splitlines()) <= set(guide.splitlines())

    fails()
    assert example("misplaced.py", "--fix") == "trained\n"
