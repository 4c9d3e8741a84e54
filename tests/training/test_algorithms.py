"""Each algorithm, in a whole run of a tiny model."""

import pytest
import torch
from safetensors.torch import load_file

import rollwright
from rollwright.algorithms.config import PRESETS
from rollwright.config import read_config
from tests import tiny
from tests.conftest import rows_of


def vowels(response):
    count = sum(letter in "aeiou" for letter in response)
    return {"score": count / 4, "accuracy": count >= 2}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It says vowels, whatever it reads."""
    model = tiny.make_model(spread=0.01, tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[[tiny.WORDS.index(letter) for letter in "aeiou"], 0] = 1
        model.model.norm.weight.fill_(1)
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), model)


@pytest.mark.parametrize("preset", [each for each in PRESETS if each != "sft"])
def test_the_reward_rises(run_settings, preset, teacher):
    algorithm = {"preset": preset, "pass_k": 2} | ({"teacher": teacher} if preset == "distill" else {})
    rollout = {"samples_per_prompt": 8, "max_new_tokens": 4, "max_filtered": 1000}
    optim = {"lr": 4e-3, "updates_per_step": 2}
    result = rollwright.train(run_settings, steps=7, reward=vowels, algorithm=algorithm, rollout=rollout, optim=optim)
    rewards = [row["reward/mean"] for row in result.metrics]
    assert sum(rewards[-2:]) / 2 > sum(rewards[:2]) / 2 + 0.2, rewards
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4


def test_ppo_needs_one_sample_and_its_value_head_survives_a_resume(run_settings, tmp_path):
    settings = {"algorithm": {"preset": "ppo"}, "rollout": {"samples_per_prompt": 1}, "optim": {"value_lr": 1e-3}}
    whole = rollwright.train(run_settings, steps=4, out=tmp_path / "whole", **settings)
    rollwright.train(run_settings, steps=2, **settings)
    resumed = rollwright.train(run_settings, steps=4, **settings)
    assert whole.metrics[0]["policy/value"] == 0 != whole.metrics[3]["policy/value"]
    assert tiny.same_weights(*(load_file(each.model_path / "model.safetensors") for each in (whole, resumed)))


def test_distillation_needs_no_reward_and_refuses_another_vocabulary(run_settings, teacher, tmp_path):
    del run_settings["reward"]
    result = rollwright.train(run_settings, steps=6, algorithm={"preset": "distill", "teacher": teacher})
    assert result.metrics[-1]["loss/teacher_kl"] < result.metrics[0]["loss/teacher_kl"]
    (tokenizer := tiny.make_tokenizer()).add_tokens(["new"])
    other = tiny.save_model(tmp_path / "other", tokenizer=tokenizer)
    with pytest.raises(rollwright.InputError, match=r"another vocabulary.*'new'"):
        rollwright.train(run_settings, model=other, algorithm={"teacher": teacher})


def test_a_users_advantage_and_loss_come_from_a_file_and_an_edit_makes_another_run(run_settings, tmp_path):
    source = "def first(scores): return [1] + [0] * (len(scores) - 1)\ndef loss(logprobs, advantages): return "
    (tmp_path / "mine.py").write_text(source + "-advantages * logprobs")
    algorithm = {"advantage": f"{tmp_path}/mine.py:first", "loss": f"{tmp_path}/mine.py:loss"}
    assert rollwright.train(run_settings, algorithm=algorithm).metrics[0]["loss/policy"] > 0.3
    (tmp_path / "mine.py").write_text(source + "-2 * advantages * logprobs")
    with pytest.raises(rollwright.InputError, match="the loss's code"):
        rollwright.train(run_settings, algorithm=algorithm)


def test_a_preset_sets_defaults_which_any_key_overrides(run_settings):
    config = read_config(run_settings, {"algorithm": {"preset": "dapo", "dual_clip": 4}})
    assert (config.algorithm.clip_high, config.algorithm.dual_clip, config.rollout.filter) == (0.28, 4, "dapo")


def test_responses_that_were_cut_off_can_be_left_out_of_the_loss(run_settings):
    run_settings["rollout"] |= {"stop": ["a", "b", "c", "d"]}
    result = rollwright.train(**run_settings | {"steps": 1}, algorithm={"mask_truncated": True})
    rows = rows_of(result.out / "rollouts/train_rollout_1.jsonl")
    whole = [row for row in rows if row["finish_reason"] == "stop"]
    assert 0 < len(whole) < len(rows) == result.metrics[0]["response/count"]
    assert result.metrics[0]["tokens/trained"] == sum(len(row["response_ids"]) for row in whole)
