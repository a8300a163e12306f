"""The SIMULATED link of slow_link.cpp, for CPU ranks."""

import ctypes
import os


def simulate_link(seconds_per_byte: float = 0, copy_seconds_per_byte: float = 0) -> None:
    """For the engines that are made from now on. Zeros restore the real link."""
    library = ctypes.CDLL(f"{os.environ['SHARDLINE_BUILD']}/bench/libshardline_slow_link.so")
    library.simulate_link(ctypes.c_double(seconds_per_byte), ctypes.c_double(copy_seconds_per_byte))
