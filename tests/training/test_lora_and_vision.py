"""Whole runs on every architecture, and which weights they change."""

import copy
import json

import pytest
import torch
import transformers

import rollwright
from rollwright.chat.loading import load_chat
from rollwright.config import read_config
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.loading import load_policy
from rollwright.models.views import as_reference
from tests import tiny
from tests.conftest import rows_of
from tests.training.test_resume import outcome

SEEING = [{"prompt": f"{index} <image>?", "images": [tiny.picture(index, 8 + 8 * index)]} for index in range(3)]
FROZEN_UNDER_LORA = ("norm", "embed", "vis", "connector", ".experts.")


@pytest.fixture
def settings_for(run_settings, folder_of):
    run_settings["rollout"] |= {"samples_per_prompt": 2, "max_new_tokens": 3}

    def settings(family):
        data = {"data": [*SEEING, {"prompt": "none"}]} if family in tiny.VISION else {}
        model = {"name": folder_of(family), "device": "cpu"}
        return run_settings | data | {"model": model, "reward": lambda rollout: rollout.segments[0].ids.sum()}

    return settings


def load(folder, family):
    auto = transformers.AutoModelForImageTextToText if family in tiny.VISION else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder)


def changed(result, family):
    before, after = (tiny.weights_of(each) for each in (tiny.make_model(family), load(result.model_path, family)))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", *tiny.EXPERTS, *tiny.VISION])
def test_lora_trains_and_its_adapter_and_its_merged_model_are_the_same_model(settings_for, folder_of, family, caplog):
    import peft

    settings = settings_for(family) | {"algorithm": {"kl_coef": 0.01}, "optim": {"lr": 0.01}}
    result = rollwright.train(settings, lora={"rank": 2})
    assert ("slow path" in caplog.text) == (family in tiny.SLOW)
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4
    assert result.metrics[0]["loss/kl"] < 1e-8 < 1e-4 < result.metrics[1]["loss/kl"]
    assert (names := changed(result, family))
    assert not [name for name in names if any(word in name for word in FROZEN_UNDER_LORA)]

    ids = tiny.random_ids(12, 0)
    merged = tiny.plain_logits(load(result.model_path, family), ids)
    adapter = result.out / "adapter"
    if family in ("llama", "qwen3_vl"):  # the same files, in place of the merged model
        adapter = rollwright.train(settings, lora={"rank": 2, "export": "adapter"}).model_path
        assert not (adapter / "model.safetensors").exists()
    adapted = peft.PeftModel.from_pretrained(load(folder_of(family), family), adapter)
    torch.testing.assert_close(tiny.plain_logits(adapted, ids), merged, atol=2e-4, rtol=0)


def test_adapted_experts_train_on_replayed_routes_and_resume(settings_for, tmp_path):
    settings = settings_for("qwen3_moe") | {"lora": {"rank": 2, "targets": ["experts"]}, "optim": {"lr": 0.01}}
    rollwright.train(settings, steps=1)
    resumed = rollwright.train(settings)
    assert changed(resumed, "qwen3_moe") == {f"model.layers.1.mlp.experts.{each}_proj" for each in ("gate_up", "down")}
    assert all(row["mismatch/max_abs"] < 5e-4 and row["routes/differed"] == 0 for row in resumed.metrics)
    assert outcome(resumed.out) == outcome(rollwright.train(settings, out=tmp_path / "again").out)


def test_under_lora_the_reference_is_the_base_model_and_holds_no_weight_of_its_own(folder_of, device):
    policy = load_policy(ModelConfig(name=folder_of("llama")), LoraConfig(rank=2), device, 0, None)
    reference, plain = as_reference(policy), tiny.make_model()
    for weight in policy.model.parameters():
        weight.data.add_(0.1 * weight.requires_grad)
    segment = tiny.segment_of(plain, [3, 4], [5, 6, 7])
    torch.testing.assert_close(reference.score([segment], 1.0).logprobs, tiny.plain_logprobs(plain, segment))
    assert set(map(id, reference.model.parameters())) < set(map(id, policy.model.parameters()))
    assert any(weight.requires_grad for weight in policy.model.parameters())


def test_the_lora_section_turns_it_on_with_its_own_default_rate():
    def read(**settings):
        config = read_config({"model": "m", "data": "d", "reward": "math"}, settings)
        assert read_config(config, {}) == config
        return config.lora.rank, config.optim.lr

    assert [read(), read(lora={}), read(lora={"rank": 4}, optim={"lr": 1e-6})] == [(None, 1e-6), (16, 1e-5), (4, 1e-6)]


def test_an_unknown_lora_target_is_refused_with_the_real_ones(run_settings):
    with pytest.raises(rollwright.InputError, match=r"'query', but the model's linear layers are down_proj, "):
        rollwright.train(run_settings, lora={"targets": ["query"]})


@pytest.mark.parametrize(
    ("tower", "projector", "lora"),
    [(False, False, None), (True, False, None), (False, True, None), (True, False, 2), (False, True, 2)],
)
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_tower_and_projector_are_each_frozen_or_trained(settings_for, family, tower, projector, lora):
    model = {"train_vision_tower": tower, "train_projector": projector}
    result = rollwright.train(settings_for(family), model=model, lora={"rank": lora})
    names = changed(result, family)
    in_projector = {name for name in names if "merger" in name or "connector" in name}
    assert (any(".vis" in name for name in names - in_projector), bool(in_projector)) == (tower, projector)
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4
    assert load_chat(ModelConfig(name=str(result.model_path))).read_sample_image().pixels is not None


@pytest.mark.parametrize("lora", [None, 2])
def test_a_synchronous_run_repeats_its_bits_on_a_rerun_and_across_a_resume(settings_for, tmp_path, lora):
    settings = settings_for("qwen3_5_moe") | {"steps": 2, "lora": {"rank": lora}, "algorithm": {"kl_coef": 0.1}}
    settings["reward"] = lambda rollout: rollout.segments[0].ids.sum() % 2
    settings["rollout"] = settings["rollout"] | {"filter": "dapo", "prompts_per_step": 2}
    rollwright.train(settings, steps=1)
    resumed = rollwright.train(settings)
    assert resumed.metrics[-1]["groups/filtered"] > resumed.metrics[0]["groups/filtered"] > 0
    assert outcome(resumed.out) == outcome(rollwright.train(settings, out=tmp_path / "again").out)


def test_bfloat16_trains_a_hybrid_with_experts_and_images(settings_for):
    result = rollwright.train(settings_for("qwen3_5_moe"), model={"dtype": "bfloat16"}, lora={"rank": 2})
    assert all(row["mismatch/k3_kl"] < 0.005 and row["optim/updates"] == 1 for row in result.metrics)


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_a_row_whose_images_pass_the_length_limit_is_left_out_whole(settings_for, family, capsys):
    rows = [SEEING[0], {"prompt": "<image>" * 5, "images": [tiny.picture(0, 32, 32)] * 5}]
    result = rollwright.train(settings_for(family), steps=1, data={"path": rows, "max_prompt_tokens": 80})
    assert "Left out 1 of 2 prompts" in capsys.readouterr().err
    assert {row["prompt_id"] for row in rows_of(result.out / "ledger.jsonl")} == {"data:1"}


def test_an_image_for_a_text_model_is_refused_with_its_row(run_settings):
    with pytest.raises(rollwright.InputError, match="data:2 has an image, but the model takes none"):
        rollwright.train(run_settings, data=[{"prompt": "a"}, SEEING[0]])


def test_an_image_that_vanishes_during_a_run_fails_its_group_with_its_row(settings_for, tmp_path):
    rows = copy.deepcopy(SEEING)
    (image := tmp_path / "gone.png").write_bytes(tiny.picture(0))
    rows[1]["images"] = [str(image)]

    def reward(response):
        image.unlink(missing_ok=True)
        return len(response)

    result = rollwright.train(settings_for("qwen3_5"), data=rows, reward=reward)
    failed = [row for row in rows_of(result.out / "ledger.jsonl") if row["fate"] == "failed"]
    assert {row["prompt_id"] for row in failed} == {"data:2"}
    assert "gone.png" in json.dumps(failed[0]["reason"])
