"""How much memory this process holds, and its GPU."""

import sys

import psutil

from rollwright.runtime.supervisor import resident_bytes


def memory_now(name: str) -> dict[str, float]:
    """Return metrics in bytes. It imports no torch, and wakes no GPU that the process has not used."""
    own = psutil.Process()
    found = {f"memory/process/{name}": float(own.memory_info().rss)}
    if children := own.children(recursive=True):
        found[f"memory/process/{name} children"] = resident_bytes(children)
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        index = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
        free, total = torch.cuda.mem_get_info(index)
        found[f"memory/device/{name}"] = total - free
    return found
