"""Compile the Triton kernels for cards that are not here, and print what each takes as a line of JSON.

It is a process of its own, since Triton either interprets or compiles from the moment that it is imported.
"""

import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollwright.models.blockwise import Scoring
from rollwright.models.kernels.triton_attention import paged_attention

CARDS = [(75, torch.float16), (80, torch.bfloat16), (89, torch.float16), (90, torch.bfloat16), (90, torch.float32)]
LAYERS = {
    "Qwen3": (16, 8, 128, 128, Scoring(0.1)),
    "wide heads, with every option": (16, 2, 512, 320, Scoring(0.1, 128, 50.0, torch.zeros(16))),
}


def compiled(capability, dtype, heads, kv_heads, key_dim, value_dim, scoring):
    """The kernels that a real call would launch, specialised for its arguments as they would be."""
    kernels, rows = [], 4
    triton.JITFunction.__getitem__ = lambda self, grid: (
        lambda *args, **kwargs: kernels.append(self.warmup(*args, grid=grid, **kwargs))
    )
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps each device's kernels apart
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    new = [(rows, heads, key_dim), (rows, kv_heads, key_dim), (rows, kv_heads, value_dim)]
    cache = [(1, kv_heads, key_dim, 32), (1, kv_heads, 32, value_dim)]
    table = torch.zeros(rows, 512, dtype=torch.int32)
    paged_attention(*(torch.zeros(shape, dtype=dtype) for shape in new + cache), table, table[:, 0], scoring)
    return kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "loads_of_16_bytes": len(re.findall(r"ld\.global\.v4\.b32|cp\.async\.cg", ptx)),
        "uses_tensor_cores": "mma." in ptx,
    }


if __name__ == "__main__":
    for capability, dtype in CARDS:
        for layer, shape in LAYERS.items():
            for kernel in compiled(capability, dtype, *shape):
                print(json.dumps({"capability": capability, "dtype": str(dtype), "layer": layer} | resources(kernel)))
