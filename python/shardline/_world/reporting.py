"""Tells the other ranks what only Python knows: the exception that ends this one, and where it is stuck."""

import functools
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

import torch

from .. import _core


def install(core: _core.World) -> None:
    sys.excepthook = functools.partial(_report_exception, core, os.getpid(), sys.excepthook)
    if core.size > 1:
        watched = (core, threading.get_ident())
        threading.Thread(target=_report_location, args=watched, name="shardline", daemon=True).start()


def printable(text: str) -> str:
    """A file name that is not UTF-8 leaves surrogates, which C++ would refuse."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """The exception as a traceback's last lines show it. One for lack of GPU memory gains our advice."""
    if isinstance(error, torch.OutOfMemoryError) and "shardline holds" not in str(error):
        error.args = ("\n  ".join([str(error), *_core.memory_advice()]),)
    return printable("".join(traceback.format_exception_only(error)).strip())


def _report_exception(
    core: _core.World,
    pid: int,
    previous: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    # At a prompt, or in a forked worker, an exception does not end the rank.
    ends_rank = pid == os.getpid() and not hasattr(sys, "ps1")
    if ends_rank:
        core.fail(describe(error))
    previous(kind, error, trace)
    if ends_rank and isinstance(error, Exception) and not isinstance(error, _core.Error):
        # An error of torch.distributed is often the effect of another rank's fault, and names no rank.
        try:
            core.poll()
        except _core.RankError as verdict:
            if not str(verdict).endswith(describe(error)):
                print(verdict, file=sys.stderr)


def _report_location(core: _core.World, thread: int) -> None:
    while not core.failed:
        time.sleep(0.25)
        if core.overdue and (location := _locate(sys._current_frames().get(thread))):
            core.note_location(printable(location))


def _locate(innermost: FrameType | None) -> str:
    """The program's own line, and the library function that it is in."""
    if innermost is None:
        return ""
    function = f"{innermost.f_globals.get('__name__')}.{innermost.f_code.co_name}"
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for frame, line in traceback.walk_stack(innermost):
        if not frame.f_code.co_filename.startswith(libraries):
            return f"{frame.f_code.co_filename}:{line}" + ("" if frame is innermost else f", in {function}")
    return function
