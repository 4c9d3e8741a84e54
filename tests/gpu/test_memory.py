"""The memory plan against a real GPU, with random weights in the shapes of real models."""

import importlib.util
import itertools

import pytest
import torch

from benchmarks import memory_plan
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from tests import tiny

pytestmark = pytest.mark.gpu
FIRST = [
    ("Qwen3-1.7B", "LoRA", 16),
    ("Llama-3.1-8B", "QLoRA", 16),
    ("Qwen3-1.7B", "all", 80),
    ("Gemma-3-4B", "LoRA", 24),
]
CASES = dict.fromkeys([*FIRST, *itertools.product(memory_plan.MODELS, memory_plan.METHODS, (16, 24, 80))])


async def test_the_learner_recovers_when_the_allocator_really_refuses(caplog):
    model = tiny.make_model("qwen3", spread=0.02, intermediate_size=8192).cuda()
    groups = [
        [tiny.Example(tiny.segment_of(model, [3, 4], tiny.random_ids(100, 8 * group + n)), n - 3.5) for n in range(8)]
        for group in range(8)
    ]
    device, batch = Device(ModelConfig(name="tiny", device="cuda", dtype="float32")), tiny.batch_of(1, groups)
    learner = tiny.make_learner(wrap_model(model), device, optim={"lr": 0}, peak_tflops=1)
    torch.cuda.reset_peak_memory_stats()
    expected = (await learner.update(batch)).metrics["optim/grad_norm"]
    torch.cuda.empty_cache()
    halfway = (torch.cuda.memory_reserved() + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.set_per_process_memory_fraction(halfway / torch.cuda.mem_get_info()[1])
    try:
        assert (await learner.update(batch)).metrics["optim/grad_norm"] == pytest.approx(expected, rel=1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        device.close()
    assert "ran out of memory" in caplog.text


@pytest.mark.parametrize(("name", "method", "gigabytes"), CASES)
def test_a_step_runs_under_its_cap_and_peaks_within_15_percent_of_the_plan(name, method, gigabytes, tmp_path, caplog):
    if method == "QLoRA" and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    total = torch.cuda.mem_get_info()[1] / 1e9
    if total < 0.95 * gigabytes:
        pytest.skip("this GPU is smaller")
    dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if dtype == "float16" and name.startswith("Gemma"):
        pytest.skip("Gemma overflows float16")
    shape = memory_plan.write_config(name, tmp_path, dtype)
    plan = memory_plan.plan_for(shape, min(gigabytes, total), memory_plan.METHODS[method])
    if not plan.fits:
        pytest.skip("the plan refuses it")
    planned, measured = memory_plan.planned(plan), memory_plan.on_cuda(plan)
    print(f"{name} {method} {gigabytes} GB: planned {planned}, measured {measured}")
    assert "ran out of memory" not in caplog.text
    assert "slow path" not in caplog.text
    assert planned.learning == pytest.approx(measured.learning, rel=0.15)
    assert planned.sampling == pytest.approx(measured.sampling, rel=0.15)
