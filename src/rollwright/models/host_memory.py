"""The process's own memory: how much it has held, and how to keep that low with few page faults."""

import ctypes
import math
import resource
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

SLAB_BYTES = 66 << 20
_SLACK_BYTES = 160 << 20
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "file_mapped")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_mapped_file")),
}
"""By controller, which has no name in version 2: the file of the limit, and the counts of memory that is in use."""
_libc = ctypes.CDLL(None)
_spare_slabs: list[NDArray[np.uint8]] = []


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def available_bytes() -> int:
    """Return what this process can still take: of the machine's memory, and within a container's or a job's limit."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    for line in _OWN_CGROUPS.read_text(encoding="utf-8").splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller in _CGROUP_FILES:
            limit, used = _CGROUP_FILES[controller]
            for group in (Path(own), *Path(own).parents):
                folder = _CGROUP_ROOT / controller / group.relative_to("/")
                with suppress(OSError, ValueError):  # a container sees only some groups, and a limit may be "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text(encoding="utf-8").splitlines()))
                    yield int((folder / limit).read_bytes()) - sum(int(counts.get(name, 0)) for name in used)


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
