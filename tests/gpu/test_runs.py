"""Whole runs on CUDA. The fast tier runs them on a simulated device."""

import importlib.util
import re

import pytest
import torch

import rollwright
from tests import tiny
from tests.conftest import letters
from tests.training.test_lora_and_vision import SEEING, load

pytestmark = pytest.mark.usefixtures("cuda")


def test_a_run_in_the_default_type_learns_across_a_resume(run_settings):
    run_settings["model"]["device"] = "cuda"
    rollwright.train(run_settings, steps=6, optim={"lr": 5e-3})
    rows = rollwright.train(run_settings, steps=12, optim={"lr": 5e-3}).metrics
    assert rows[-1]["reward/mean"] > rows[0]["reward/mean"] + 0.5
    assert max(row["mismatch/k3_kl"] for row in rows) < 0.005


def test_a_card_without_bfloat16_learns_in_float16_within_a_cap(run_settings, monkeypatch, capsys, caplog):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    allowed = []

    def reward(response):
        allowed.append(torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1])
        return letters(response)

    rows = rollwright.train(run_settings, model={"device": "cuda", "memory_gb": 4}, reward=reward).metrics
    assert 3e9 < max(allowed) < 4e9
    assert all(row["mismatch/k3_kl"] < 0.005 and row["optim/updates"] == 1 for row in rows)
    assert re.search(r"on cuda:0 in float16\nmemory .* of 4\.0 GB", capsys.readouterr().out)
    assert "slow path" not in caplog.text
    assert torch.cuda.get_per_process_memory_fraction() == 1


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


PARTIAL = {"oversample": 1.0, "synchronous_steps": 0, "partial": True, "top_p": 0.9, "temperature": 0.8}
FEATURES = {
    "experts, images and LoRA": (
        "qwen3_5_moe",
        {"lora": {"rank": 2}, "algorithm": {"kl_coef": 0.1}, "rollout": PARTIAL},
    ),
    "QLoRA": ("qwen3", {"model.quantize": "nf4", "lora": {"rank": 2}}),
    "adapted experts": ("qwen3_moe", {"lora": {"rank": 4, "targets": ["all-linear", "experts"]}}),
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
def test_a_run_trains_resumes_and_exports(feature, cuda, on_cuda, caplog):
    family, settings = FEATURES[feature]
    if "model.quantize" in settings and not (cuda == "real" and importlib.util.find_spec("bitsandbytes")):
        pytest.skip("it needs bitsandbytes, whose operators the simulation cannot see")
    rollwright.train(run := on_cuda(family), **settings, steps=1)
    result = rollwright.train(run, **settings, steps=2)
    assert all(row["mismatch/k3_kl"] < 0.005 and row["optim/grad_norm"] > 0 for row in result.metrics)
    assert ("slow path" in caplog.text, "FlashAttention" in caplog.text) == (family in tiny.SLOW, False)
    assert load(result.model_path, family).dtype == (torch.float32 if "lora" in settings else torch.bfloat16)
