"""Makes an optimizer's step(), state_dict() and load_state_dict() the engine's."""

import functools
import warnings
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._base.torch_internals import multiply_each_, pytree
from .adapter import OptimizerAdapter
from .detour import TAKEOVER, divert

# In the state dict of a run with packed weights. Torch ignores it.
_QUANTIZE = "shardline_quantize"


class Engine(Protocol):
    """What an optimizer needs of its ShardedEngine."""

    _core: _core.Engine
    _optimizer_adapters: list[OptimizerAdapter]

    def _take_step(
        self, index: int, arguments: tuple[tuple[Any, ...], dict[str, Any]], unscaled: bool
    ) -> None: ...


class Takeover:
    """Holds the engine weakly, so that dropping the engine frees it."""

    def __init__(self, optimizer: Optimizer, engine: Engine, index: int, quantize: str) -> None:
        if earlier := vars(optimizer).get(TAKEOVER):
            for handle in earlier._handles:
                handle.remove()
        divert(optimizer)
        setattr(optimizer, TAKEOVER, self)
        self._engine = weakref.ref(engine)
        self._index = index
        self._quantize = quantize
        self._held_back: list[tuple[Tensor, Any, Any]] = []
        self._handles = (
            optimizer.register_state_dict_post_hook(self._gather_state, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._hold_back_state),
            optimizer.register_load_state_dict_post_hook(self._put_back_state, prepend=True),
        )

    def _live_engine(self) -> Engine:
        if (engine := self._engine()) is None:
            raise _core.Error(
                "This optimizer's ShardedEngine was dropped, and its state is partitioned. "
                "Keep a reference to the engine, or wrap the model again with this optimizer."
            )
        return engine

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine = self._live_engine()
        if args and (args[0] is None or callable(args[0])):
            closure, args = args[0], (None, *args[1:])
        else:
            closure = kwargs.pop("closure", None)
        adapter = engine._optimizer_adapters[self._index]
        if closure is not None:
            adapter.allow_closure()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        adapter.before_step()
        engine._take_step(self._index, (args, kwargs), _unscale(optimizer))
        return loss

    def _gather_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        engine = self._live_engine()
        rows = engine._core.whole_state(self._index)
        adapter = engine._optimizer_adapters[self._index]
        whole = {row[0]: adapter.entry_of(row) for row in rows}
        for key, parameter in _packed_parameters(optimizer, state_dict):
            # The rest of the entry is the user's own.
            if entry := {**optimizer.state.get(parameter, {}), **whole.get(parameter, {})}:
                state_dict["state"][key] = entry
            else:
                state_dict["state"].pop(key, None)
        if self._quantize != "none":
            state_dict[_QUANTIZE] = self._quantize

    def _hold_back_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Torch would round the state to a 16-bit parameter's dtype, and move all of it to the device."""
        if (saved := state_dict.get(_QUANTIZE, "none")) != self._quantize and state_dict["state"]:
            warnings.warn(
                f"This optimizer state was saved with quantize={saved}, and this run has {self._quantize}. "
                "So its frozen weights may not be those that were trained on. Pass the same quantize.",
                stacklevel=3,
            )
        self._held_back = []
        state = dict(state_dict["state"])
        for key, parameter in _packed_parameters(optimizer, state_dict):
            if key not in state or (parameter.element_size() >= 4 and parameter.is_cpu):
                continue
            self._held_back += [
                (parameter, name, value) for name, value in state[key].items() if name != "step"
            ]
            # The class may look for its keys as it loads.
            state[key] = pytree.tree_map_only(Tensor, functools.partial(_emptied, parameter), state[key])
        return {**state_dict, "state": state}

    def _put_back_state(self, optimizer: Optimizer) -> None:
        for parameter, name, value in self._held_back:
            if isinstance(value, Tensor) and value.dim() == 0:
                value = value.to(parameter.device)
            if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value)):
                optimizer.state[parameter][name] = value
        self._held_back = []


def _emptied(parameter: Tensor, value: Tensor) -> Tensor:
    """In the parameter's dtype, or torch would warn of a cast that does not happen."""
    return torch.empty(0, dtype=parameter.dtype) if value.dim() else value


def _packed_parameters(optimizer: Optimizer, state_dict: dict[str, Any]) -> list[tuple[int, Tensor]]:
    """Each parameter with its number in the state dict. Torch itself refuses groups that do not fit."""
    return [
        pair
        for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
        for pair in zip(saved["params"], group["params"], strict=False)
    ]


def _unscale(optimizer: Optimizer) -> bool:
    """GradScaler leaves the unscaling to a fused optimizer, by two attributes. Returns whether it did."""
    found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if not isinstance(found_inf, Tensor):
        return False
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if gradients:
        # A factor of NaN makes the engine skip the step, with no wait on the host.
        factor = torch.where(
            found_inf.reshape(()) != 0,
            torch.nan,
            1.0 if scale is None else scale.reshape(()).double().reciprocal(),
        )
        multiply_each_(gradients, factor.to(gradients[0].device))
    return True
