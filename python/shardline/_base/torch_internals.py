"""Every private name of torch that the package uses, and a self-test of what it assumes of them."""

import contextlib
import copy
import functools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .versions import assuming, self_test

__all__ = ["TorchDispatchMode", "pytree"]

with assuming("torch", "its private names are where they were"):
    from torch import _foreach_mul_
    from torch._C import _are_functorch_transforms_active, _disabled_torch_function_impl, _dispatch_key_parse
    from torch._dynamo import callback_handler, convert_frame
    from torch._ops import _higher_order_ops
    from torch._prims_common import is_non_overlapping_and_dense_or_false
    from torch.distributed.distributed_c10d import _get_default_store
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode

default_store = _get_default_store
is_in_transform = _are_functorch_transforms_active
is_dense = is_non_overlapping_and_dense_or_false
multiply_each_ = _foreach_mul_
log_softmax_operator = torch.ops.aten._log_softmax
no_torch_function = _disabled_torch_function_impl

# A module's own tables, in which an entry may be None. Changing a table changes the module.
TABLES = ("_modules", "_parameters", "_buffers")
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
pre_hooks_of: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_forward_pre_hooks")

#: torch.compile and checkpoint_wrapper put these into paths, but they are no part of the model.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
#: The methods with which torch's modules initialise their tensors.
INITIALIZERS = ("reset_parameters", "_reset_parameters")
#: The method of a stock optimizer that makes its state.
MAKES_STATE = "_init_group"
#: The attributes that torch sets on an optimizer as it is used.
MARKS_OF_USE = ("_opt_called", "_warned_capturable_if_run_uncaptured")
#: The methods that lead to a tensor's bytes with no operator that the engine sees, and no mutable pointer.
UNSEEN_READERS: list[tuple[type, str]] = [
    *((torch.Tensor, name) for name in ("untyped_storage", "__dlpack__", "_make_wrapper_subclass")),
    *(
        (torch._C.ScriptModule, name)
        for name in dir(torch._C.ScriptModule)
        if name.lstrip("_").startswith("save")
    ),
]

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, WRAPPERS[0], model)


def transient_buffers(module: nn.Module) -> Collection[str]:
    return getattr(module, "_non_persistent_buffers_set", ())


def ignored_by_ddp(model: nn.Module) -> Collection[str]:
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())


def hook_tables(optimizer: Optimizer) -> list[str]:
    """The attributes that hold its hooks."""
    return [name for name in vars(optimizer) if name.startswith("_optimizer_") and name.endswith("_hooks")]


def cell_beneath_hooks(step: Any) -> CellType | None:
    """Torch wraps each class's step() in a function that runs the hooks. This cell holds what that calls."""
    if getattr(step, "__code__", None) is not _HOOK_RUNNER:
        return None
    cell: CellType = step.__closure__[_HOOK_RUNNER.co_freevars.index("func")]
    return cell


def ignore_in_ddp(model: nn.Module, names: Collection[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*ignored_by_ddp(model), *names]


def pass_higher_order_operators() -> None:
    """Those such as torch.cond are dispatched in Python, and refuse the key of the engine's hook."""
    for each in _higher_order_ops.values():
        each.fallthrough(_dispatch_key_parse("DeferredInit"))


def has_compiled() -> bool:
    return convert_frame.FRAME_COUNTER > 0


@functools.cache
def before_compiling(callback: Callable[[Any], None]) -> None:
    """Calls it as each compile starts, also after torch.compiler.reset(), which clears Dynamo's callbacks."""
    clear = callback_handler.clear

    def clear_the_others() -> None:
        clear()
        callback_handler.register_start_callback(callback)

    vars(callback_handler)["clear"] = clear_the_others
    callback_handler.register_start_callback(callback)


@functools.cache
def before_reading_storages(
    callback: Callable[[torch.UntypedStorage], None], identity: Callable[[torch.UntypedStorage], int]
) -> None:
    """deepcopy() and torch.save() read a storage, which no operator and no callback on pointers shows.

    TRL takes addresses only to tell weights from activations. Ours move, so it gets `identity`, if not 0.
    """
    plain_copy, address = torch.UntypedStorage.copy_, torch.UntypedStorage.data_ptr

    @functools.wraps(plain_copy)
    def copy_(self: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, torch.UntypedStorage):
            callback(source)
        return plain_copy(self, source, *args, **kwargs)

    @functools.wraps(address)
    def data_ptr(self: Any) -> int:
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "trl.models.activation_offloading" and (number := identity(self)):
            return number
        callback(self)
        return address(self)

    torch.UntypedStorage.copy_, torch.UntypedStorage.data_ptr = copy_, data_ptr  # type: ignore[method-assign]


def around_torch_save(decorate: Callable[[Any], Any]) -> None:
    """It holds also where `save` has been imported by name."""
    torch.serialization._save = decorate(torch.serialization._save)


class _ChangedCall:
    def __init__(self, module: nn.Module, change: Callable[[Any], Any]) -> None:
        self._module: Any = weakref.ref(module)
        self._change = change

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            args, kwargs = self._change((args, kwargs))
        return self._module()._call_impl(*args, **kwargs)

    def __bool__(self) -> bool:
        """Or PEFT would take the module for a compiled one."""
        return False


def takes_a_device(operator: Any) -> bool:
    return any(each.name == "device" for each in operator._schema.arguments)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of an operator writes."""
    if not operator._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in operator._schema.arguments if each.is_write]
    return [each for each in pytree.tree_leaves(written) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def replacing_kernels(kernels: Iterable[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    """Each is an operator of ATen, a dispatch key and a function. They hold for the whole process."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
            for each in kernels:
                library.impl(each[0], each[2], each[1])  # type: ignore[no-untyped-call, unused-ignore]
        yield
    finally:
        library._destroy()  # type: ignore[no-untyped-call, unused-ignore]


def attention_by(
    kernel: str,
    *operands: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Calls CUDA's "flash" or "efficient" attention, or the unfused one."""
    if kernel == "flash":
        return torch.ops.aten._scaled_dot_product_flash_attention(*operands, dropout, causal, scale=scale)[0]
    if kernel == "efficient":
        return torch.ops.aten._scaled_dot_product_efficient_attention(
            *operands, mask, True, dropout, causal, scale=scale
        )[0]
    return torch.ops.aten._scaled_dot_product_attention_math(
        *operands, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def before_calls(module: nn.Module, change: Callable[[Any], Any]) -> None:
    """`change` gets (args, kwargs) of each eager call, unless `module.compile()` has taken the calls.

    Unlike a hook, it stays out of copies, pickles and compiled code.
    """
    if not module._compiled_call_impl:
        module._compiled_call_impl = _ChangedCall(module, change)


def inner_tensors(subclass: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def rebuild_subclass(subclass: Any) -> None:
    """In place. It then reports the device to which its inner tensors have moved."""
    names, context = subclass.__tensor_flatten__()
    for inner in inner_tensors(subclass).values():
        if hasattr(inner, "__tensor_flatten__"):
            rebuild_subclass(inner)
    parts = {name: getattr(subclass, name) for name in names}
    subclass.data = type(subclass).__tensor_unflatten__(parts, context, subclass.size(), subclass.stride())


def _modules_keep_their_tables() -> bool:
    model = nn.Sequential(layer := nn.BatchNorm1d(1, device="meta"))
    layer.register_buffer("scratch", None, persistent=False)
    hook = layer.register_forward_pre_hook(print)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    return (
        children_of(model) == {"0": layer}
        and parameters_of(layer)["weight"] is layer.weight
        and buffers_of(layer)["running_mean"] is layer.running_mean
        and pre_hooks_of(layer) == {hook.id: print}
        and [*transient_buffers(layer), *ignored_by_ddp(model)] == ["scratch", "0.bias"]
    )


def _calls_can_be_diverted() -> bool:
    before_calls(layer := nn.Identity(), lambda _: ((2,), {}))
    return [layer(1), copy.deepcopy(layer)(1)] == [2, 1]


def _wrappers_keep_their_names() -> bool:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped: Any = torch.compile(checkpoint_wrapper(layer := nn.Identity()), backend="eager")
    return wrapped.get_submodule(".".join(WRAPPERS)) is layer


def _a_step_can_be_diverted() -> bool:
    class Probe(Optimizer):
        def step(self, closure: Any = None) -> Any:
            return "own"

    probe, hooked = Probe([torch.empty(0, device="meta")], {}), []
    probe.register_step_post_hook(lambda *_: hooked.append(True))
    if (cell := cell_beneath_hooks(Probe.step)) is not None:
        cell.cell_contents = lambda _: "diverted"
    hooks = sum(len(vars(probe)[name]) for name in hook_tables(probe))
    return (probe.step(), hooked, hooks) == ("diverted", [True], 1)


self_test(
    "torch",
    {
        "a module keeps its parts in tables": _modules_keep_their_tables,
        "a module's calls can be diverted": _calls_can_be_diverted,
        "wrappers hold a module under known names": _wrappers_keep_their_names,
        "an optimizer's step can be diverted beneath its hooks": _a_step_can_be_diverted,
        f"Adam makes its state in {MAKES_STATE}": lambda: hasattr(torch.optim.Adam, MAKES_STATE),
        "the dispatch key DeferredInit exists": lambda: _dispatch_key_parse("DeferredInit") is not None,
        "higher-order operators are listed": lambda: _higher_order_ops["cond"].fallthrough,
        "Dynamo reports its compiles": lambda: (has_compiled(), callback_handler.clear),
        "pytree lists its containers": lambda: pytree.SUPPORTED_NODES[list].flatten_with_keys_fn,
    },
)
