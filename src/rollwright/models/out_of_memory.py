"""Tell a lack of memory from other errors. It imports no torch, so that code which only reads files can ask too."""

import re


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. The CPU's, cuBLAS and the CUDA runtime raise a `RuntimeError`."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|can't allocate|ALLOC_FAILED", str(error)))
