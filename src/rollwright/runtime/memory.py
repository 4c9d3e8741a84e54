"""How much memory this process holds, and its GPU."""

import contextlib
import sys

import psutil


def memory_now(name: str) -> dict[str, float]:
    """As metrics, in bytes. It imports no torch, and wakes no GPU that the process has not used."""
    own = psutil.Process()
    found = {f"memory/process/{name}": float(own.memory_info().rss)}
    if children := own.children(recursive=True):
        found[f"memory/process/{name} children"] = sum(map(_resident, children))
    if (torch := sys.modules.get("torch")) is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        index = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_reserved)
        free, total = torch.cuda.mem_get_info(index)
        found[f"memory/device/{name}"] = total - free
    return found


def _resident(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0
