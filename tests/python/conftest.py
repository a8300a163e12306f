import importlib
import os
import sys
from unittest import mock

import pytest
import torch


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing bitsandbytes would start CUDA, after which no forked rank could use it."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        collected = yield
        if "peft" in sys.modules:  # or each forked rank would take seconds to import it
            importlib.import_module("peft.tuners.lora.bnb")
    return collected


@pytest.fixture(autouse=True)
def joins_no_world():
    yield
    if torch.distributed.is_initialized() or torch.cuda.is_initialized():
        pytest.exit(
            f"{os.environ['PYTEST_CURRENT_TEST']} left CUDA or a world for forked ranks to inherit.",
            1,
        )
