"""The CPU tests' comparisons again, on CUDA."""

import copy

import pytest
import torch

import rollwright
from rollwright.models.attention import VarlenAttention
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import choose_policy
from rollwright.models.policy import PackedPolicy
from rollwright.models.views import for_learning
from tests import tiny
from tests.engines.test_builtin import generate_all, mixed_requests
from tests.models.test_policy import check_against_plain

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION)
def test_float32_logprobs_and_gradients_equal_the_plain_forwards(family):
    model = tiny.make_model(family).cuda()
    policy = for_learning(choose_policy(copy.deepcopy(model)), recompute=True)
    assert isinstance(policy, PackedPolicy)
    check_against_plain(policy, model)


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION)
async def test_the_engine_agrees_with_the_plain_forward(family):
    model, requests = tiny.make_model(family).cuda(), mixed_requests()
    device = Device(ModelConfig(name="tiny", device="cuda", dtype="float32"))
    generations = await generate_all(tiny.make_engine(choose_policy(model), device, max_running=5), requests)
    device.close()
    assert max(tiny.gap(model, *each) for each in zip(requests, generations, strict=True)) < 5e-4


@pytest.mark.parametrize("family", tiny.FAST)
def test_bfloat16_takes_flash_attention(family):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    assert choose_policy(tiny.make_model(family).to("cuda", torch.bfloat16)).kernel is VarlenAttention


def test_a_run_in_the_default_type_learns_across_a_resume(run_settings):
    run_settings["model"]["device"] = "cuda"
    rollwright.train(run_settings, steps=10, optim={"lr": 5e-3})
    rows = rollwright.train(run_settings, steps=20, optim={"lr": 5e-3}).metrics
    assert rows[-1]["reward/mean"] > rows[0]["reward/mean"] + 0.5
    assert max(row["mismatch/k3_kl"] for row in rows) < 0.005
