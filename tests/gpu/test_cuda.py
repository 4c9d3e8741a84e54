"""The CPU tests' comparisons again, on CUDA. The fast tier runs them on a simulated device."""

import contextlib
import copy

import pytest
import torch
from torch.nn.attention import varlen

import rollwright
from rollwright.models.attention import SpanAttention, VarlenAttention
from rollwright.models.config import ModelConfig
from rollwright.models.device import Device
from rollwright.models.fast_path import wrap_model
from rollwright.models.language_model import PackedModel
from rollwright.models.views import for_learning
from tests import tiny
from tests.engines.test_builtin import generate_all, mixed_requests
from tests.gpu.simulated import simulated_cuda
from tests.models.test_language_model import check_against_plain
from tests.training.test_lora_and_vision import SEEING, load


@pytest.fixture(autouse=True, params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    with simulated_cuda() if request.param == "simulated" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION)
def test_float32_logprobs_and_gradients_equal_the_plain_forwards(family):
    model = tiny.make_model(family).cuda()
    policy = for_learning(wrap_model(copy.deepcopy(model)), recompute=True)
    assert isinstance(policy, PackedModel)
    check_against_plain(policy, model)


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION)
async def test_the_engine_agrees_with_the_plain_forward(family):
    model, requests = tiny.make_model(family).cuda(), mixed_requests()
    device = Device(ModelConfig(name="tiny", device="cuda", dtype="float32"))
    generations = await generate_all(tiny.make_engine(wrap_model(model), device, max_running=5), requests)
    device.close()
    assert max(tiny.gap(model, *each) for each in zip(requests, generations, strict=True)) < 5e-4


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


def test_a_run_in_the_default_type_learns_across_a_resume(run_settings):
    run_settings["model"]["device"] = "cuda"
    rollwright.train(run_settings, steps=6, optim={"lr": 5e-3})
    rows = rollwright.train(run_settings, steps=12, optim={"lr": 5e-3}).metrics
    assert rows[-1]["reward/mean"] > rows[0]["reward/mean"] + 0.5
    assert max(row["mismatch/k3_kl"] for row in rows) < 0.005


@pytest.fixture
def on_cuda(run_settings, tmp_path):
    """Settings for a family in the default type. Its weights are narrow, as bfloat16 would scramble the usual ones."""
    run_settings["rollout"] |= {"samples_per_prompt": 2, "max_new_tokens": 4}

    def settings(family):
        model = {"name": tiny.save_model(tmp_path / family, tiny.make_model(family, spread=0.05)), "device": "cuda"}
        data = {"data": [*SEEING, {"prompt": "none"}]} if family in tiny.VISION else {}
        return run_settings | data | {"model": model, "reward": lambda rollout: rollout.segments[0].ids.sum() % 7}

    return settings


async def three_turns(prompt, policy):
    messages = list(prompt.messages)
    for _ in range(3):
        reply = await policy.chat(messages, max_tokens=3)
        messages += [reply.message, {"role": "user", "content": "a"}]


PARTIAL = {"oversample": 1.0, "partial": True, "top_p": 0.9, "temperature": 0.8}
FEATURES = {
    "experts, images and LoRA": (
        "qwen3_5_moe",
        {"lora": {"rank": 2}, "algorithm": {"kl_coef": 0.1}, "rollout": PARTIAL},
    ),
    "images and recomputation": ("qwen3_vl", {"learner": {"recompute": True, "micro_batch_tokens": 64}}),
    "a value head": ("qwen2", {"algorithm": {"preset": "ppo", "kl_coef": 0.1}, "optim": {"updates_per_step": 2}}),
    "a sequence's loss": (
        "gpt2",
        {"algorithm": {"preset": "gspo"}, "rollout": {"sync_interval": 2, "max_staleness": 1}},
    ),
    "an agent": ("qwen3_5", {"agent": three_turns, "rollout": {"max_new_tokens": 12}, "data": ["a", "b"] * 2}),
    "the slow path": ("lfm2", {"rollout": {"prompts_per_step": 1}}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_run_trains_resumes_and_exports(feature, on_cuda, caplog):
    family, settings = FEATURES[feature]
    rollwright.train(run := on_cuda(family), **settings, steps=1)
    result = rollwright.train(run, **settings, steps=2)
    assert all(row["mismatch/k3_kl"] < 0.005 and row["optim/grad_norm"] > 0 for row in result.metrics)
    assert ("slow path" in caplog.text, "FlashAttention" in caplog.text) == (family in tiny.SLOW, False)
    assert load(result.model_path, family).dtype == (torch.float32 if "lora" in settings else torch.bfloat16)
