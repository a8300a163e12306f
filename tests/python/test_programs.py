"""The example, the command and the installed library, as a user runs them."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import shardline
from support import BUILD, ROOT, free_port, on_ranks, run, torchrun

GPT = [BUILD / "examples/train_gpt", "--layers=1", "--width=32", "--context=16", "--steps=40"]
SHARDLINE = BUILD / "bin/shardline"
VERSION1 = ROOT / "tests/data/version1"


def final_loss(output):
    return float(re.search(r"loss \S+ -> (\S+)", output)[1])


@pytest.fixture(scope="module")
def two_rank_loss():
    return final_loss(run(*GPT, "--ranks=2").stdout)


def test_gpt_on_two_ranks_ends_where_one_does_on_the_joined_batch(two_rank_loss):
    assert two_rank_loss == pytest.approx(final_loss(run(*GPT, "--batch=16").stdout), abs=2e-3)
    assert two_rank_loss < 4


def test_gpt_trains_under_torchrun(two_rank_loss):
    assert final_loss(run(*torchrun(2), "--no-python", *GPT).stdout) == two_rank_loss


@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs Open MPI or MPICH")
def test_gpt_trains_under_mpiexec(two_rank_loss):
    allowed = dict.fromkeys(
        ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"], "1"
    )
    local = {"OMPI_MCA_oob_tcp_if_include": "lo"}
    assert final_loss(run("mpiexec", "-n", 2, *GPT, env=allowed | local).stdout) == two_rank_loss


@contextlib.contextmanager
def started(commands):
    processes = [
        subprocess.Popen(list(map(str, c)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for c in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.fixture
def two_hosts():
    """The start of a command for each of two network namespaces, joined by one link."""
    names = [f"shardline-{os.getpid()}-{rank}" for rank in (0, 1)]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0], check=False).returncode:
        pytest.skip("needs root and iproute2")
    try:
        run("ip", "netns", "add", names[1])
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for rank, name in enumerate(names):
            run("ip", "-n", name, "address", "add", f"10.77.0.{rank + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", link, "up")
        job = ["env", "-u", "GLOO_SOCKET_IFNAME", "WORLD_SIZE=2", "MASTER_ADDR=10.77.0.1"]
        yield [["ip", "netns", "exec", name, *job, f"RANK={rank}"] for rank, name in enumerate(names)]
    finally:
        for name in names:
            run("ip", "netns", "delete", name, check=False)


def test_gpt_trains_across_two_hosts(two_hosts, two_rank_loss):
    with started([*host, *GPT] for host in two_hosts) as ranks:
        assert final_loss(ranks[0].communicate(timeout=120)[0]) == two_rank_loss
        assert ranks[1].wait(60) == 0


def test_stage_3_trains_on_two_hosts_of_two_ranks(two_hosts, two_rank_loss):
    job = [
        [
            *two_hosts[rank // 2],
            "WORLD_SIZE=4",
            f"RANK={rank}",
            f"LOCAL_RANK={rank % 2}",
            *GPT,
            "--stage=3",
            "--batch=4",
        ]
        for rank in range(4)
    ]
    with started(job) as ranks:
        assert final_loss(ranks[0].communicate(timeout=120)[0]) == pytest.approx(two_rank_loss, abs=2e-3)
        assert [rank.wait(60) for rank in ranks] == [0] * 4


def test_a_host_that_loses_its_network_is_named(two_hosts):
    with started([*host, "SHARDLINE_NETWORK_TIMEOUT=4", *GPT, "--steps=4000"] for host in two_hosts) as ranks:
        next(line for line in ranks[0].stdout if line.startswith("step"))
        run(*two_hosts[1], "ip", "link", "set", "wire", "down")
        for rank, process in enumerate(ranks):
            assert f"RankError on rank {rank}: rank {1 - rank} died" in process.communicate(timeout=60)[0]


def test_gpt_saves_on_sigterm_and_resumes_to_the_same_loss(tmp_path):
    command = [*GPT, "--ranks=2", "--steps=300"]
    with started([[*command, "--checkpoint", tmp_path]]) as (first,):
        next(line for line in first.stdout if line.startswith("step"))
        first.send_signal(signal.SIGTERM)
        assert "stopped and saved" in first.communicate(timeout=120)[0] and first.returncode == 0
    resumed = run(*command, "--checkpoint", tmp_path).stdout
    assert "resumed at step" in resumed and final_loss(resumed) == final_loss(run(*command).stdout)


def test_gpt_in_sixteen_bits_stays_within_two_percent_of_fp32():
    fp32, bf16, fp16 = (
        final_loss(run(*GPT, "--ranks=2", "--steps=400", "--precision", p).stdout)
        for p in ("fp32", "bf16", "fp16")
    )
    assert [bf16, fp16] == pytest.approx([fp32, fp32], rel=0.02)


def test_gpt_writes_all_three_reports(tmp_path):
    run(*GPT, "--ranks=2", "--profile", tmp_path)
    assert (
        "overlap" in (tmp_path / "summary.txt").read_text()
        and "<svg" in (tmp_path / "profile.html").read_text()
    )
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--data=missing", "does not exist"),
        ("--data=empty", "is empty"),
        ("--data=short", "too short"),
        ("--stage=4", "from 1 to 3"),
        ("--precision=fp8", "bf16"),
        ("--colour", "no option"),
        ("--heads=5", "multiple"),
    ],
)
def test_gpt_refuses_bad_input_in_one_line(tmp_path, option, phrase):
    (tmp_path / "empty").mkdir()
    (tmp_path / "short").write_text("too little")
    result = run(*GPT, "--ranks=2", option, check=False, cwd=tmp_path)
    assert result.returncode == 2 and phrase in result.stderr and result.stderr.count("\n") == 1


def test_doctor_shows_slurms_ranks_and_checks_each_collective():
    job = [
        "env",
        "SLURM_STEP_ID=0",
        "SLURM_NTASKS=2",
        "SLURM_STEP_NODELIST=127.0.0.[1-2]",
        f"MASTER_PORT={free_port()}",
    ]
    with started(
        [*job, f"SLURM_PROCID={r}", f"SLURM_LOCALID={r}", SHARDLINE, "doctor", "--size=1MB"] for r in (0, 1)
    ) as ranks:
        output = ranks[0].communicate(timeout=120)[0]
    assert "SLURM: SLURM_PROCID=1" in output and output.count("correct") == 3
    assert "stage 3: the 2 ranks of each host read each other's memory" in output


def test_plan_gives_the_papers_figures_and_the_largest_model():
    output = run(SHARDLINE, "plan", "--params", "7,500,000,000", "--ranks", 64, "--memory", "80GB").stdout
    assert re.search(r"bf16 +unsharded .* 120\.0 GB", output) and re.search(
        r"bf16 +stage 2 .* 16\.6 GB", output
    )
    assert re.search(r"bf16 +stage 2 +35\.\d+B", output) and "Activations are not counted" in output


@on_ranks(1)
def test_inspect_verify_export_and_plan_need_no_model(tmp_path):
    assert "2 ranks on cpu, stage 2, bf16" in run(SHARDLINE, "inspect", VERSION1).stdout
    assert "is whole" in run(SHARDLINE, "verify", VERSION1).stdout
    run(SHARDLINE, "export", VERSION1, tmp_path / "model.safetensors")
    assert load_file(tmp_path / "model.safetensors")["counts"].tolist() == [1, 2, 3]
    assert run(SHARDLINE, "plan", "--params", tmp_path / "model.safetensors").stdout.startswith(
        "35 parameters"
    )
    damaged = next(shutil.copytree(VERSION1, tmp_path / "copy").rglob("rank-00001.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xaa")
    result = run(SHARDLINE, "verify", tmp_path / "copy", check=False)
    assert result.returncode == 1 and "rank-00001.safetensors is damaged" in result.stderr


def test_the_guides_program_and_the_gpt_build_against_an_installed_shardline(tmp_path, two_rank_loss):
    guide = (ROOT / "docs/guides/cpp.md").read_text()
    (tmp_path / "train.cpp").write_text(re.search(r"```cpp\n(.*?)```", guide, re.DOTALL)[1])
    project = re.search(r"```cmake\n(.*?)```", guide, re.DOTALL)[1]
    shutil.copytree(ROOT / "examples/gpt", tmp_path / "gpt")
    # One project, so that the two compile at once. The GPT comes first, and finds shardline itself.
    (tmp_path / "CMakeLists.txt").write_text(
        project.replace("find_package", "add_subdirectory(gpt)\nfind_package")
    )
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", tmp_path / "build", "--parallel", 2)
    copied = run(tmp_path / "build/gpt/train_gpt", *GPT[1:], "--ranks=2")
    assert final_loss(copied.stdout) == pytest.approx(two_rank_loss, abs=2e-3)
    losses = [float(word) for word in re.findall(r"loss (\S+)", run(tmp_path / "build/train").stdout)]
    assert losses[-1] < losses[0] / 2
    assert "shardline 0." in run(tmp_path / "prefix/bin/shardline", "--version").stdout


def test_the_muon_example_learns():
    output = run(*torchrun(2), ROOT / "examples/muon.py", "--steps=100").stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert "['by tensor', 'fused']" in output and losses[-1] < losses[0] / 10


@on_ranks(2)
def test_the_port_in_the_manual_follows_ddp_and_each_resumes_from_the_other(tmp_path):
    ours = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/from-ddp.md").read_text(), re.DOTALL)[-1]
    ours = re.sub(r"dist\.(init|destroy)_process_group.*", "", ours)  # these ranks have a group
    ddp = re.sub(r"shardline\.ShardedEngine.*# was ", "", ours)
    figures = []
    for index, scripts in enumerate([(ddp, ddp, ddp), (ours, ddp, ours)]):
        (tmp_path / str(index)).mkdir(exist_ok=True)
        os.chdir(tmp_path / str(index))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for script in scripts:
                exec(script, {})
                shardline.init().barrier()
        figures.append([float(number) for number in re.findall(r"[\d.]+", output.getvalue())])
    assert len(figures[0]) == (18 if shardline.init().rank == 0 else 0) and ddp != ours
    assert figures[1] == pytest.approx(figures[0], abs=2e-5)


def test_the_gpu_race_runs_tiny_on_the_cpu():
    tiny = ["--layers=1", "--width=32", "--vocabulary=64", "--context=8", "--steps=1", "--most-layers=2"]
    engines = ["shardline-3-offload", "ddp", "fsdp2-3-offload"]
    command = [
        sys.executable,
        ROOT / "bench/llama.py",
        *tiny,
        "--peak-tflops=0.001",
        "--largest",
        "shardline-3",
    ]
    output = run(*command, "--engines", *engines, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    for name in engines:
        assert re.search(rf"^{name} +[1-9]\d* +[\d.]+% +[\d.]+ GB +-?[\d.]+ ms$", output, re.MULTILINE)
    assert "largest model, shardline-3: 0.000 B or more" in output
