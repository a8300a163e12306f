"""Joining the other ranks, and telling them what happens to this one."""

from .reporting import describe
from .world import World, ignore_preemption, init, joined_device

__all__ = ["World", "describe", "ignore_preemption", "init", "joined_device"]
