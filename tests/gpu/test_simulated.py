"""The simulation refuses what CUDA would, and tells how often the host waits for the device."""

import numpy as np
import pytest
import torch

from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from tests import tiny
from tests.engines.test_builtin import generate_all
from tests.gpu.simulated import Simulation, simulated_cuda

FAULTS = {
    "a sum": lambda there, here: there[1:] * 2 + here[1:],
    "a list of operands": lambda there, here: torch.cat([there, here]),
    "an index on the device": lambda there, here: here[there.long()],
    "index_select": lambda there, here: there.index_select(0, here.long()),
    "values put by index": lambda there, here: there.__setitem__(here.long(), here),
    "a number that is written": lambda there, here: here.sum().add_(there.sum()),
    "a layer": lambda there, here: torch.nn.Linear(3, 3).cuda()(here),
    "a gradient": lambda there, here: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + here,
    "NumPy": lambda there, here: np.asarray(there.detach().float()),
}


@pytest.fixture(autouse=True)
def cuda():
    with simulated_cuda():
        yield


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tensor_on_the_wrong_device_is_refused(fault):
    with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        FAULTS[fault](torch.zeros(3, device="cuda"), torch.zeros(3))


@pytest.mark.parametrize(("family", "each_pass"), [("llama", 2), ("qwen3_5", 2), ("qwen3_moe", 3)])
async def test_a_decoding_pass_reads_back_only_its_ids_logprobs_and_routes(family, each_pass):
    device = Device(ModelConfig(name="tiny", device="cuda"))
    policy, reads = wrap_model(tiny.make_model(family, spread=0.05).to("cuda", device.dtype)), []
    for length in (4, 14):
        before, requests = Simulation.reads, [tiny.request([3, 4, 5], seed, length, top_p=0.9) for seed in range(6)]
        await generate_all(tiny.make_engine(policy, device), requests)
        reads.append(Simulation.reads - before)
    device.close()
    assert reads[1] - reads[0] == 10 * each_pass
