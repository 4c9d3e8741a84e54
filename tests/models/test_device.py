import threading

import pytest

from rollwright import InputError, RunError
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device


async def test_a_pass_that_hangs_ends_at_its_deadline():
    device, release = Device(ModelConfig(name="tiny", device="cpu"), timeout=0.05), threading.Event()
    with pytest.raises(RunError, match=r"engine\.timeout"):
        await device.run(release.wait)
    device.close()
    release.set()


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="cuda:99"):
        Device(ModelConfig(name="tiny", device="cuda:99"))
