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


WAITS = {
    "a read": lambda there: there.sum().item(),
    "a copy to the host": lambda there: there.cpu(),
    "a copy from the host": lambda there: there.copy_(torch.ones(3)),
    "a tensor from a list": lambda there: torch.tensor([1], device="cuda"),
    "a list of indices": lambda there: there[[0, 2]],
    "a mask": lambda there: there[there > 0],
    "a tensor as a number": lambda there: there[there.argmax()],
    "a number put by index": lambda there: there.__setitem__(there.long(), 0),
    "a size that depends on values": lambda there: there.repeat_interleave(there.long()),
}


def captured(step):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, step()
    finally:
        graph.capture_end()


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_invalidates_a_capture(wait):
    there = torch.zeros(3, device="cuda")
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: WAITS[wait](there))


@torch.library.custom_op("simulated::scale", mutates_args=())
def scale(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * scale.factor


def test_a_replay_sees_what_changed_in_place_and_nothing_of_the_hosts():
    state, number, scale.factor = torch.zeros(2, device="cuda"), torch.tensor(1.0), 10
    with torch.inference_mode():
        graph, output = captured(lambda: scale(state.add_(number)))
    assert state.tolist() == [0, 0] and output.isnan().all()
    state[1], scale.factor = 5, 0
    number.zero_()
    graph.replay()
    assert output.tolist() == [10, 60] and graph.kernels == ["add_", "mul"]


def test_a_replay_on_a_tensor_that_was_replaced_is_refused():
    layer = torch.nn.Linear(2, 2).cuda().requires_grad_(False)
    graph, _ = captured(lambda: layer(torch.ones(2, device="cuda")))
    layer.weight.data = layer.weight + 1
    with pytest.raises(AssertionError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "qwen3_moe"])
async def test_a_decode_step_reads_from_the_device_once(family):
    device = Device(ModelConfig(name="tiny", device="cuda"))
    policy, reads = wrap_model(tiny.make_model(family, spread=0.05).to("cuda", device.dtype)), []
    for length in (4, 14):
        before, requests = Simulation.reads, [tiny.request([3, 4, 5], seed, length, top_p=0.9) for seed in range(6)]
        await generate_all(tiny.make_engine(policy, device), requests)
        reads.append(Simulation.reads - before)
    device.close()
    assert reads[1] - reads[0] == 10
