"""What `pip install .` settles before it compiles."""

import os
import sys
import venv

import pytest
import scikit_build_core

from support import ROOT, run

ASK = """
import pip_backend
pip_backend._build.build_wheel = lambda folder, settings, metadata: settings
print(pip_backend.build_wheel("."), pip_backend.get_requires_for_build_wheel())
"""


@pytest.mark.parametrize("has_torch", [True, False])
def test_the_backend_finds_the_torch_that_pip_hides(tmp_path, has_torch):
    venv.create(tmp_path / "user", symlinks=True)
    torch = next((tmp_path / "user").glob("lib/*/site-packages")) / "torch"
    if has_torch:
        torch.mkdir()
        (torch / "__init__.py").touch()
    # As pip isolates a build: the tools are on PYTHONPATH, and sitecustomize drops the user's packages.
    (tools := tmp_path / "tools").mkdir()
    for package in (scikit_build_core, __import__("packaging"), __import__("pathspec")):
        (tools / package.__name__).symlink_to(package.__path__[0])
    (tools / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(torch.parent)!r})")
    isolated = {"PYTHONPATH": f"{tools}:{ROOT / 'cmake'}", "PYTHONDONTWRITEBYTECODE": "1"}
    answer = run(tmp_path / "user/bin/python", "-c", ASK, env=isolated, cwd=ROOT).stdout
    assert (f"SHARDLINE_TORCH_DIR': '{torch}'" in answer, "torch>=" in answer) == (has_torch, not has_torch)


@pytest.mark.parametrize(
    ("gpus", "choice", "refused"),
    [("GPU 0: H100", "AUTO", True), ("GPU 0: H100", "OFF", False), ("", "AUTO", False)],
)
def test_a_gpu_without_a_fitting_nvcc_stops_the_installation(tmp_path, gpus, choice, refused):
    for name, output in (("nvidia-smi", gpus), ("nvcc", "release 11.8")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libc10_cuda.so").write_text("libcudart.so.13\n")
    defined = {
        "SKBUILD": 2,
        "SHARDLINE_CUDA": choice,
        "SHARDLINE_TORCH_DIR": tmp_path,
        "CMAKE_CUDA_COMPILER": tmp_path / "nvcc",
    }
    result = run(
        "cmake",
        *(f"-D{name}={value}" for name, value in defined.items()),
        "-P",
        ROOT / "cmake/cuda.cmake",
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        check=False,
    )
    assert bool(result.returncode) == refused
    assert ("torch is built for CUDA 13 but nvcc is CUDA 11" in " ".join(result.stderr.split())) == refused


@pytest.mark.parametrize(
    ("cards", "built"),
    [
        ("8.9\n8.6\n8.9", "86-real;89-real;89-virtual."),
        ("", "80-real;90-real;90-virtual."),
        ("12.0", "80-real;90-real;90-virtual."),
    ],
)
def test_a_build_is_for_the_cards_that_are_there(tmp_path, cards, built):
    for name, output in (("nvidia-smi", cards), ("nvcc", "sm_80\nsm_86\nsm_89\nsm_90")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    script = ["-P", ROOT / "cmake/architectures.cmake"]
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert f"architectures {built}" in run("cmake", "-DCMAKE_CUDA_COMPILER=nvcc", *script, env=path).stdout


def test_a_missing_framework_is_named_with_the_command_that_installs_it():
    program = """
import sys, shardline
sys.modules.update(dict.fromkeys(["accelerate", "lightning", "pytorch_lightning", "transformers"]))
for name in ("accelerate", "fabric", "lightning", "pytorch_lightning", "transformers"):
    try:
        getattr(shardline, name)
    except ImportError as error:
        print(str(error).split("--upgrade ")[1])
"""
    assert run(sys.executable, "-c", program).stdout.splitlines() == [
        "accelerate",
        "lightning",
        "lightning",
        "pytorch-lightning",
        "transformers accelerate",
    ]
