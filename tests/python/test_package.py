"""The package across versions: its own, torch's and the frameworks'."""

import importlib
import pickle
import runpy
from unittest import mock

import pytest
import torch

import shardline
from shardline._base import versions
from support import ROOT

MODULES = ["_base.torch_internals", "accelerate", "fabric", "lightning", "pytorch_lightning", "transformers"]


def test_what_version_0_1_pickled_still_loads():
    saved = torch.load(ROOT / "tests/data/prepared-0.1.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
    assert isinstance(saved["model"].module[0], shardline.Linear)
    assert not saved["model"].module._forward_pre_hooks
    public = ("estimate", "ignore_preemption", "init", "load_weights", "switch_linear")
    assert saved["functions"] == [getattr(shardline, name) for name in public]
    assert pickle.loads(pickle.dumps(saved["functions"])) == saved["functions"]


def import_as_untested(module):
    name = importlib.import_module(f"shardline.{module}").__name__
    with (
        mock.patch.object(versions.metadata, "version", return_value="99.0"),
        mock.patch.dict("sys.modules"),
    ):
        del importlib.sys.modules[name]
        runpy.run_module(name)


@pytest.mark.parametrize("module", MODULES)
def test_the_self_test_passes_where_the_suite_does(module):
    with mock.patch.object(versions, "assuming", wraps=versions.assuming) as assuming:
        import_as_untested(module)
    assert assuming.call_count >= 3


def test_a_failed_self_test_names_the_assumption_and_the_versions():
    with (
        mock.patch("torch.utils._pytree.SUPPORTED_NODES", {}),
        pytest.raises(ImportError, match=r"shardline assumes .* pip install torch==2\.16\.0"),
    ):
        import_as_untested("_base.torch_internals")
    source = versions.inspect.getsource

    def renamed(module):
        return source(module).replace("_load_from_checkpoint", "_resume")

    with (
        mock.patch.object(versions.inspect, "getsource", renamed),
        pytest.raises(ImportError, match=r"uses _load_from_checkpoint.* pip install transformers==5\.27\.1"),
    ):
        import_as_untested("transformers")


def test_the_tested_versions_are_those_that_the_suite_installs():
    pins = (ROOT / "pyproject.toml").read_text() + (ROOT / "cmake/environment.sh").read_text()
    for package, tested in versions.TESTED.items():
        assert f"{package}={tested[-1]}" in pins.replace("==", "=")
    assert f'version = "{shardline.__version__}"' in pins
