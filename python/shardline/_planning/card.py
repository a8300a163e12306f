"""Makes CPU tensors take the ways through torch that a card's would, where those keep other tensors."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.torch_internals import attention_by, replacing_kernels
from .fake import FakeRun

aten = torch.ops.aten

# Autocast runs these in fp32 on CUDA, and not on the CPU.
_WIDE_UNDER_AUTOCAST = (
    *(
        getattr(aten, name).default
        for name in ("exp", "log", "rsqrt", "softplus", "layer_norm", "group_norm", "rms_norm")
    ),
    *(
        aten.softmax.int,
        aten.log_softmax.int,
        aten.pow.Tensor_Scalar,
        aten.sum.dim_IntList,
        aten.cumsum.default,
    ),
    *(aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default),
)
_WIDEST_FLASH_HEAD = 256
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.15"  # of heads that share their keys


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Torch's rules for an Ampere card or a later one."""
    cuda = torch.backends.cuda
    is_usual = query.dim() == key.dim() == 4 and len(query) == len(key) and query.dtype != torch.float64
    is_usual = is_usual and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    flash = is_usual and cuda.flash_sdp_enabled() and attn_mask is None and query.element_size() == 2
    flash = (
        flash
        and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and (not is_causal or query.shape[2] == key.shape[2])
    )
    efficient = (
        is_usual
        and cuda.mem_efficient_sdp_enabled()
        and (_EFFICIENT_TAKES_GROUPS or query.shape[1] == key.shape[1])
    )
    efficient = efficient and all(each.shape[-1] * each.element_size() % 16 == 0 for each in (query, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    if efficient and attn_mask is not None:
        if attn_mask.stride(-1) != 1 or any(stride % 8 for stride in attn_mask.stride()[:-1]):
            attn_mask = torch.nn.functional.pad(attn_mask, (0, 8 - key.shape[2] % 8))[..., : key.shape[2]]
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    return attention_by(
        "flash" if flash else "efficient" if efficient else "math",
        query,
        key,
        value,
        mask=attn_mask,
        dropout=dropout_p,
        causal=is_causal,
        **options,
    )


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """A card keeps a mask of bytes, and the CPU one of floats."""
    result: Tensor = (
        aten.native_dropout(input, p, train)[0]
        if train and 0 < p < 1
        else aten.dropout.default.decompose(input, p, train)
    )
    return result


def _widened(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(
            *(
                each.float()
                if isinstance(each, Tensor) and each.is_floating_point() and each.element_size() == 2
                else each
                for each in args
            ),
            **kwargs,
        )


def _outside_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


def _on_cpu(value: object) -> object:
    is_card = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"
    return "cpu" if is_card else value


class _WithoutCuda(TorchFunctionMode):
    """These calls start CUDA, or read a tensor's memory, before any operator is dispatched."""

    def __init__(self, run: FakeRun) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._run.require_values(args[0], f"{func.__name__}()")
        if func is Tensor.to:
            args = ["cpu" if type(each) is int and at == 1 else _on_cpu(each) for at, each in enumerate(args)]
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def as_on_a_card(run: FakeRun) -> Iterator[None]:
    """Other threads compute as before."""
    thread, start_autocast = threading.get_ident(), torch.autocast.__init__

    def either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    def autocast(
        self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        start_autocast(self, device_type, dtype, *args, **kwargs)

    composites: dict[Any, Callable[..., Tensor]] = {
        aten.scaled_dot_product_attention.default: _attention,
        aten.dropout.default: _dropout,
    }
    kernels = [(op, "AutogradCPU", either(ours, op.decompose)) for op, ours in composites.items()]
    kernels += [
        (op, "AutocastCPU", either(functools.partial(_widened, op), functools.partial(_outside_autocast, op)))
        for op in _WIDE_UNDER_AUTOCAST
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing_kernels(kernels))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", either(autocast, start_autocast)))
        stack.enter_context(
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
        )  # its recurrent layers hide what they keep
        stack.enter_context(
            mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
        )  # it reads values
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_WithoutCuda(run))
        yield
