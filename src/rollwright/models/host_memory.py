"""The process's own memory: how much it has held, and how to keep that low with few page faults."""

import ctypes
import math
import resource
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

SLAB_BYTES = 66 << 20
_SLACK_BYTES = 160 << 20
_libc = ctypes.CDLL(None)
_spare_slabs: list[NDArray[np.uint8]] = []


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_free_memory() -> None:
    _spare_slabs.clear()
    _trim_heap()


class Ceiling:
    """Holds the resident size near the most that has really been needed.

    glibc's heap fills with holes that aligned requests just fail to fit. Trimming gives their pages back, but also
    those that the next micro-batch would use, so it is done only at the ceiling.
    """

    def __init__(self) -> None:
        self._process, self._needed = psutil.Process(), 0

    def hold(self) -> None:
        if self._process.memory_info().rss > self._needed + _SLACK_BYTES:
            _trim_heap()
            self._needed = max(self._needed, self._process.memory_info().rss)


def scratch(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return an uninitialised tensor of `like`'s type and device. One too large for the heap gets a reused slab."""
    size = math.prod(shape)
    if not (like.is_cpu and like.dtype == torch.float32 and SLAB_BYTES // 3 < 4 * size <= SLAB_BYTES):
        return like.new_empty(shape)
    slab = _spare_slabs.pop() if _spare_slabs else np.empty(SLAB_BYTES + 64, np.uint8)
    lease = np.frombuffer(slab.data, np.float32, size, -slab.ctypes.data % 64)  # aligned to a cache line
    weakref.finalize(lease, _spare_slabs.append, slab)
    return torch.from_numpy(lease).view(*shape)


def _trim_heap() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
