import asyncio
import threading
from unittest import mock

import pytest
import torch

from rollwright import InputError, RunError
from rollwright.core.errors import OutOfMemory
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device


async def test_a_pass_that_hangs_ends_at_its_deadline():
    device, release = Device(ModelConfig(name="tiny", device="cpu"), timeout=0.05), threading.Event()
    with pytest.raises(RunError, match=r"engine\.timeout"):
        await device.run(release.wait)
    device.close()
    release.set()


async def test_a_timeout_that_a_job_raises_is_its_own_and_leaves_the_device_usable():
    device = Device(ModelConfig(name="tiny", device="cpu"))
    with pytest.raises(TimeoutError, match="the folder"):
        await device.run(mock.Mock(side_effect=TimeoutError("the folder does not answer")))
    assert await device.run(lambda: 1) == 1
    device.close()


async def test_a_card_too_full_to_start_on_fails_the_job_and_serves_once_it_has_room(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    set_device = mock.Mock(side_effect=[RuntimeError("CUDA error: out of memory"), None])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    device = Device(ModelConfig(name="tiny", device="cuda", dtype="float32"))
    with pytest.raises(OutOfMemory, match="cuda:0 ran out of memory"):
        await asyncio.wait_for(device.prepare(lambda: 1), 30)
    assert [await device.run(lambda: 2), await device.run(lambda: 3), set_device.call_count] == [2, 3, 2]
    device.close()


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="cuda:99"):
        Device(ModelConfig(name="tiny", device="cuda:99"))
