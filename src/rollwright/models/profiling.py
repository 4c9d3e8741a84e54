"""PyTorch's profiler, and a device's best rate."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch

from rollwright.models.device import Device
from rollwright.models.kernels.matmul import PackedProduct, has_onednn


class Profiler:
    """It sees only the thread that it is started on, so that must be the device's."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._running: tuple[torch.profiler.profile, Path] | None = None

    async def switch(self, path: Path | None) -> None:
        """Write what has been gathered, and begin to gather for `path`, a name without its suffix, if there is one."""
        if self._running or path:
            await self._device.run(functools.partial(self._switch, path))

    def _switch(self, path: Path | None) -> None:
        running, self._running = self._running, None
        if running is not None:
            profile, stem = running
            profile.stop()
            stem.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(f"{stem}.json.gz")
        if path is not None:
            self._running = (profile := torch.profiler.profile()), path
            profile.start()


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A second's worth, at the rate of the fastest of a few large products."""
    size = 768 if device.type == "cpu" else 8192
    line = torch.arange(size, device=device).sin().to(dtype)
    matrix, best = line.outer(line), float("inf")
    products: list[Callable[[torch.Tensor], torch.Tensor]] = [
        matrix.matmul,
        *([PackedProduct(matrix, None)] if has_onednn(device, dtype) else []),
    ]
    for product in products * 4:
        began = time.perf_counter()
        float(product(matrix)[0, 0])  # reading it waits for the device
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best
