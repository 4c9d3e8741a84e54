"""Whole runs on a base model in 4 bits."""

import json

import pytest
import torch
import transformers

import rollwright
from rollwright.config import read_config
from tests import tiny
from tests.models.test_lora import load
from tests.models.test_quantization import held_in_4_bits
from tests.training.test_resume import outcome


@pytest.fixture
def settings(run_settings):
    return run_settings | {"model": run_settings["model"] | {"quantize": "nf4"}, "optim": {"lr": 0.01}}


def test_it_learns_and_both_exports_are_the_trained_policy(settings, folder_of, caplog):
    import peft

    model_folder = folder_of("qwen2")  # the output head stays frozen, and this one's can give a confident answer
    result = rollwright.train(settings, steps=16, model={"name": model_folder})
    rewards = [row["reward/mean"] for row in result.metrics]
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.5
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4

    adapter, ids = result.out / "adapter", tiny.random_ids(12, 0)
    in_4_bits = transformers.BitsAndBytesConfig(**json.loads((adapter / "quantization_config.json").read_text()))
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=in_4_bits)
    adapted = peft.PeftModel.from_pretrained(base.dequantize(), adapter)  # bitsandbytes' CPU kernel is bfloat16
    merged = transformers.AutoModelForCausalLM.from_pretrained(result.model_path)
    torch.testing.assert_close(tiny.plain_logits(adapted, ids), tiny.plain_logits(merged, ids), atol=2e-4, rtol=0)
    assert "quantization_config" not in (result.model_path / "config.json").read_text()

    assert not held_in_4_bits(load(result.model_path, quantize="nf4").model)
    assert "they would round its training away" in caplog.text


def test_it_resumes_bit_for_bit_with_a_reference_a_teacher_and_a_lagging_sampler(settings, folder_of, tmp_path):
    settings["algorithm"] = {"kl_coef": 0.1, "teacher": folder_of("llama")}
    settings["rollout"] |= {"sync_interval": 2}
    rollwright.train(settings, steps=2)
    resumed = rollwright.train(settings, steps=3)
    assert resumed.metrics[0]["loss/kl"] < 1e-8 < 1e-4 < resumed.metrics[2]["loss/kl"]
    assert outcome(resumed.out) == outcome(rollwright.train(settings, steps=3, out=tmp_path / "again").out)


def read(**settings):
    return read_config({"model": {"name": "m", "quantize": "nf4"}, "data": "d", "reward": "math"}, settings)


def test_it_turns_lora_on_with_its_defaults():
    assert (read().lora, read().optim) == (read(lora={}).lora, read(lora={}).optim)
    assert (read(lora={"rank": 4}).lora.rank, read(optim={"lr": 1e-6}).optim.lr) == (4, 1e-6)
    assert read_config(read(), {}) == read()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lora": {"rank": None}}, "needs a lora.rank"),
        ({"engine": {"kind": "vllm"}}, "needs the built-in engine"),
        ({"cluster": {"learners": 2}}, r"no \[cluster\]"),
    ],
)
def test_what_cannot_share_its_weights_is_refused(settings, reason):
    with pytest.raises(rollwright.InputError, match=reason):
        read(**settings)
