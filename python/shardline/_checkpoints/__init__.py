"""Saving, loading and exporting."""

from .calls import CheckpointCalls, IncompatibleKeys, Path, PendingSave, load_weights, read_extra

__all__ = ["CheckpointCalls", "IncompatibleKeys", "Path", "PendingSave", "load_weights", "read_extra"]
