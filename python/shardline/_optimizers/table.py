"""The optimizer classes that the engine knows. Any other runs by tensor."""

import inspect
from typing import Any, NamedTuple

from torch import optim
from torch.optim import Optimizer

from .._base.torch_internals import MAKES_STATE
from .detour import can_take_over, own_step

FUSED, BY_SLICE, BY_TENSOR = "fused", "by slice", "by tensor"


class Known(NamedTuple):
    rules: tuple[str, ...]  #: That give one process's result, the cheapest first.
    slots: tuple[str, ...] = ()  #: The keys of its state that hold tensors to partition.
    numbers: tuple[str, ...] = ("step",)  #: Its other keys.
    needs: str = ""  #: Why it has no rule.


_ELEMENTWISE = (BY_SLICE, BY_TENSOR)
_TABLE: dict[type, Known] = {
    optim.Adam: Known((FUSED, *_ELEMENTWISE), ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")),
    optim.SGD: Known((FUSED, *_ELEMENTWISE), ("momentum_buffer",), ()),
    optim.Adadelta: Known(_ELEMENTWISE, ("square_avg", "acc_delta")),
    optim.Adagrad: Known(_ELEMENTWISE, ("sum",)),
    optim.Adamax: Known(_ELEMENTWISE, ("exp_avg", "exp_inf")),
    optim.ASGD: Known(_ELEMENTWISE, ("ax",), ("step", "eta", "mu")),
    optim.NAdam: Known(_ELEMENTWISE, ("exp_avg", "exp_avg_sq"), ("step", "mu_product")),
    optim.RAdam: Known(_ELEMENTWISE, ("exp_avg", "exp_avg_sq")),
    optim.RMSprop: Known(_ELEMENTWISE, ("square_avg", "momentum_buffer", "grad_avg")),
    optim.Rprop: Known(_ELEMENTWISE, ("prev", "step_size")),
    optim.Adafactor: Known((BY_TENSOR,), ("row_var", "col_var", "variance")),
    optim.Muon: Known((BY_TENSOR,), ("momentum_buffer",), ()),
    optim.LBFGS: Known((), needs="a closure, and all tensors at once"),
    optim.SparseAdam: Known((), needs="sparse gradients, and partitioned ones are dense"),
}


def _is_users(function: object) -> bool:
    """functools.wraps copies a function's name and module, but not its globals."""
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.", "shardline."))


def look_up(optimizer: Optimizer) -> Known | None:
    """A subclass is known if it keeps the stock step, as one that only sets options does."""
    stock = next((kind for kind in type(optimizer).__mro__ if kind in _TABLE), None)
    if stock is None or not can_take_over(optimizer):
        return None
    for method, ours in (
        ("step", own_step(optimizer)),
        (MAKES_STATE, getattr(optimizer, MAKES_STATE, None)),
    ):
        theirs = getattr(stock, method, None)
        function: Any = getattr(ours, "__func__", ours)
        if theirs and inspect.unwrap(function, stop=_is_users) is not inspect.unwrap(theirs):
            return None
    known = _TABLE[stock]
    amsgrad = FUSED in known.rules and any(group.get("amsgrad") for group in optimizer.param_groups)
    return known._replace(rules=_ELEMENTWISE) if amsgrad else known
