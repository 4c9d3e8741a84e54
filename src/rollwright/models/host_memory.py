"""The process's own memory: how much it has held, and how the C allocator treats it."""

import resource
import sys


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
