"""Programs composed of options and events, run through a front door and in one process of plain PyTorch.

`programs.py` lists the options and events, `doors.py` has each framework, and `runner.py` compares.
"""

from .programs import Program, covering_pairs, drawn
from .runner import check, check_or_shrink

__all__ = ["Program", "check", "check_or_shrink", "covering_pairs", "drawn"]
