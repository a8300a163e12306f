"""A linear layer whose weight gradient is written straight into the engine's bucket."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from .. import _core
from .._base.torch_internals import is_in_transform

Model = TypeVar("Model", bound=nn.Module)


class Linear(nn.Linear):
    """`nn.Linear`, less a temporary the size of the weight and a pass over it in backward."""

    def forward(self, input: Tensor) -> Tensor:
        # A compiler, a transform or a tensor subclass has to see the stock operator.
        if (
            torch.compiler.is_compiling()
            or torch.overrides.has_torch_function((input, self.weight))
            or is_in_transform()
            or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        ):
            return super().forward(input)
        return _core.linear(input, self.weight, self.bias)


def switch_linear(model: Model) -> Model:
    """Makes every plain `nn.Linear` in `model` a `shardline.Linear`, in place.

    Parameters, names and hooks stay as they are, so it works before or after wrapping.
    """
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return model
