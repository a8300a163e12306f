"""Moves what Lightning does in signal handlers to the gap between two steps."""

import contextlib
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..._world import init
from ..frameworks import meeting_at

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class DeferredSignals:
    """Lightning's handlers save and broadcast wherever each rank is, which may be halfway through a step.

    These only note the signal. Before each batch the ranks ask each other, in place of Lightning's own
    broadcast there, and then act together. A rank whose loader has ended early is named by the same exchange.
    """

    def __init__(self, trainer: "Trainer", timeout: float) -> None:
        self._trainer = trainer
        self._timeout = timeout
        self._connector = trainer._signal_connector
        self._loop = trainer.fit_loop.epoch_loop
        self._requeue = self._connector._slurm_sigusr_handler_fn
        self._advance = self._loop.advance
        self._requeue_signal = 0
        self._terminated = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        replaced = [
            (self._connector, "_slurm_sigusr_handler_fn", self._note_requeue),
            (self._connector, "_sigterm_notifier_fn", self._note_sigterm),
            (self._loop, "_broadcast_sigterm_tensor", lambda: None),
            (self._loop, "advance", self._advance_together),
        ]
        for owner, name, method in replaced:
            setattr(owner, name, method)
        try:
            yield
        finally:
            for owner, name, _ in replaced:
                delattr(owner, name)

    def _note_requeue(self, number: int, frame: object) -> None:
        self._requeue_signal = number

    def _note_sigterm(self, number: int, frame: object) -> None:
        self._terminated = True

    def _any(self, flag: object) -> bool:
        with meeting_at("the start of a training batch"):
            return init()._core.any(bool(flag), self._timeout)

    def _advance_together(self, *args: Any, **kwargs: Any) -> None:
        # A checkpoint holds no gradients, so a requeue waits for the end of an accumulation.
        has_stepped = self._loop.batch_progress.current.completed % self._trainer.accumulate_grad_batches == 0
        if self._any(self._terminated or (self._requeue_signal and has_stepped)):
            if self._any(self._requeue_signal):
                number, self._requeue_signal = self._requeue_signal, 0
                self._requeue(number or signal.SIGUSR1, None)  # type: ignore[arg-type]
            if self._any(self._terminated):
                self._connector.received_sigterm = True  # Lightning stops after this batch
        self._advance(*args, **kwargs)
