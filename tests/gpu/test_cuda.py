"""The CPU tests' comparisons again, on CUDA. The fast tier runs them on a simulated device."""

import copy

import pytest
import torch
from torch.nn.attention import varlen

from rollwright.models.attention import SpanAttention, VarlenAttention
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.language_model import PackedModel
from rollwright.models.views import for_learning
from tests import tiny
from tests.engines.test_builtin import generate_all, mixed_requests
from tests.models.test_language_model import check_against_plain

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("family", tiny.FAST + tiny.VARIANTS + tiny.EXPERTS + tiny.VISION)
def test_float32_logprobs_and_gradients_equal_the_plain_forwards(family):
    model = tiny.make_model(family).cuda()
    policy = for_learning(wrap_model(copy.deepcopy(model)), recompute=True)
    assert isinstance(policy, PackedModel)
    check_against_plain(policy, model)


@pytest.mark.parametrize("family", tiny.FAST + tiny.VARIANTS + tiny.EXPERTS + tiny.VISION)
async def test_the_engine_agrees_with_the_plain_forward(family, caplog):
    model, requests = tiny.make_model(family).cuda(), mixed_requests()
    device = Device(ModelConfig(name="tiny", device="cuda", dtype="float32"))
    generations = await generate_all(tiny.make_engine(wrap_model(model), device, max_running=5), requests)
    device.close()
    assert max(tiny.gap(model, *each) for each in zip(requests, generations, strict=True)) < 5e-4
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("family", tiny.FAST)
def test_bfloat16_takes_flash_attention(family):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    assert wrap_model(tiny.make_model(family).to("cuda", torch.bfloat16)).kernel is VarlenAttention


def test_a_release_whose_flash_attention_takes_no_grouped_heads_is_served(monkeypatch):
    def older(query, key, value, *bounds, scale, window_size, kernel=varlen.varlen_attn):
        return kernel(query, key, value, *bounds, scale=scale, window_size=window_size)

    monkeypatch.setattr(varlen, "varlen_attn", older)
    assert wrap_model(tiny.make_model().to("cuda", torch.bfloat16)).kernel is VarlenAttention


def test_heads_that_flash_attention_cannot_take_go_span_by_span(caplog):
    model = tiny.make_model("deepseek_v3", spread=0.05).to("cuda", torch.bfloat16)
    assert wrap_model(model).kernel is SpanAttention
    assert "span by span" in caplog.text
