"""The process's own memory: how much it has held, and how to keep that low."""

import ctypes
import math
import resource
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLAB_BYTES = 80 << 20
_spare_slabs: list[NDArray[np.uint8]] = []


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_free_memory() -> None:
    _spare_slabs.clear()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps freed pages in its heap, where they pile up as holes that aligned requests just fail to fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Slabs:
    """Room for tensors that outlive many temporaries and die together, such as a pass's activations.

    Among those temporaries they would fragment the heap by a gigabyte or more. A slab is used again once its last
    tensor is gone, and NumPy asks the system for huge pages, so there are few page faults too.
    """

    def __init__(self) -> None:
        self._rest: NDArray[np.float32] = np.empty(0, np.float32)

    def like(self, other: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Uninitialised and contiguous, of `other`'s type and device, and by default of its shape."""
        size = math.prod(shape := other.shape if shape is None else shape)
        if not other.is_cpu or other.dtype != torch.float32 or 4 * size > _SLAB_BYTES:
            return other.new_empty(shape)
        if size > len(self._rest):
            self._rest = _lease()
        room, self._rest = self._rest[:size], self._rest[math.ceil(size / 16) * 16 :]
        return torch.from_numpy(room.reshape(shape))


def scratch(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Room for a temporary. Only a large one is worth a slab."""
    return Slabs().like(like, shape) if 4 * math.prod(shape) > _SLAB_BYTES // 4 else like.new_empty(shape)


def _lease() -> NDArray[np.float32]:
    """Aligned to a cache line, as PyTorch's own memory is."""
    slab = _spare_slabs.pop() if _spare_slabs else np.empty(_SLAB_BYTES + 64, np.uint8)
    lease = np.frombuffer(slab.data, np.float32, _SLAB_BYTES // 4, -slab.ctypes.data % 64)
    weakref.finalize(lease, _spare_slabs.append, slab)  # every slice of the lease keeps it alive
    return lease
