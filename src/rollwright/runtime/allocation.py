"""Settings that spare a process which computes on the CPU most of its page faults."""

import ctypes
import os

_MALLOC_OPTIONS = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}
"""glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. Otherwise it unmaps a layer's temporaries, and the next
layer faults them in again."""
_VARIABLES = {"THP_MEM_ALLOC_ENABLE": "1", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
"""Huge pages for large tensors, and compiled products for 64 shapes and not for 1,024, which take 0.4 GB."""
_added: set[str] = set()


def tune_allocation() -> None:
    """PyTorch reads each variable once, so they have no effect in a process that has made a tensor already."""
    _added.update(missing := _VARIABLES.keys() - os.environ.keys())
    os.environ.update({name: _VARIABLES[name] for name in missing})
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, size in _MALLOC_OPTIONS.items():
            set_option(option, size)


def untuned_environment() -> dict[str, str]:
    """Return the variables for another program, such as a server, which has its own needs."""
    return {name: value for name, value in os.environ.items() if name not in _added}
