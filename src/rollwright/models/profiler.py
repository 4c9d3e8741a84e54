"""Profile the work on a device with PyTorch's profiler."""

import functools
from pathlib import Path

import torch

from rollwright.models.device import Device


class Profiler:
    """PyTorch's profiler. It sees only the thread that it is started on, so it runs on the device's."""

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
            profile = torch.profiler.profile()
            profile.start()
            self._running = profile, path
