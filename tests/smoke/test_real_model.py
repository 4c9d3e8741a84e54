"""SmolLM2-135M-Instruct and distilgpt2, from the hub."""

import json

import huggingface_hub
import pytest

import rollwright
from rollwright.cli import main

pytestmark = pytest.mark.smoke
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_gsm8k_as_published_trains_from_three_flags(gsm8k_folder, tmp_path):
    flags = ["--model", require(SMOL), "--data", str(gsm8k_folder / "train.jsonl"), "--reward", "gsm8k"]
    small = ["--steps", "1", "--rollout.prompts-per-step", "2", "--rollout.max-new-tokens", "48"]
    exact = ["--model.dtype", "float32", "--algorithm.kl-coef", "0.01"]  # with a KL, every token is compared
    assert main(["train", *flags, *small, *exact, "--out", str(tmp_path)]) == 0
    (row,) = rows_of(tmp_path / "metrics.jsonl")
    assert row["mismatch/tokens"] == row["tokens/generated"] > 500
    assert row["mismatch/max_abs"] < 5e-4


def test_the_demo_begins_to_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--model", require(SMOL), "--model.dtype", "float32", "--steps", "8"]) == 0
    before, after = rows_of(tmp_path / "rollwright-demo/run/eval.jsonl")
    assert after["accuracy"] > before["accuracy"] + 0.15
    assert max(row["mismatch/max_abs"] for row in rows_of(tmp_path / "rollwright-demo/run/metrics.jsonl")) < 5e-4


def test_a_base_model_without_a_chat_template_trains_on_plain_text(tmp_path, caplog):
    model = {"name": require("distilbert/distilgpt2"), "dtype": "float32"}
    rollout = {"prompts_per_step": 2, "max_new_tokens": 16}
    data, reward = ["The film was", "Today I"], lambda response: len(response) / 100
    result = rollwright.train(model=model, data=data, reward=reward, rollout=rollout, steps=2, out=tmp_path)
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 5e-4
    assert "slow path" not in caplog.text


def test_a_name_that_the_hub_does_not_know_gets_one_message(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1+1?", "label": 2}')
    flags = ["--data", str(tmp_path / "rows.jsonl"), "--reward", "math", "--out", str(tmp_path / "run")]
    assert main(["train", "--model", require(SMOL) + "-mistyped", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Check model.name" in line
    assert not (tmp_path / "run").exists()
