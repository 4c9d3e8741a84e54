"""Whole runs with over-sampling, partial rollouts and an engine that lags."""

import io
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rollwright
from rollwright import training
from rollwright.commands import main
from rollwright.core.requests import Request, Sampling
from rollwright.rewards.graders.published import geo3k
from rollwright.weight_sync.shared import CopiedWeights
from tests import tiny
from tests.conftest import rows_of


def long_tailed_model(folder):
    """Its first token is always a letter. After that it may stop at any token, with a chance that swings widely."""
    model = tiny.make_model("qwen3_5_moe", spread=0.15)
    with torch.no_grad():
        model.get_input_embeddings().weight[tiny.WORDS.index(":"), 0] = 100
        model.model.language_model.norm.weight[0] = 0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[3:29, 0] = 2.5
    return tiny.save_model(folder, model)


ON_RAY = {"learners": 2, "engines": 2, "ep": 2}
DEPLOYMENTS = {
    "embedded": {},
    "colocated": {"cluster": ON_RAY},
    "disaggregated": {"cluster": ON_RAY | {"colocate": False}},
    "real": {},
    "lmdeploy": {"cluster": {"learners": 8, "engines": 4, "ep": 8}, "engine": {"kind": "lmdeploy", "tp": 1, "ep": 2}},
}
TIERS = {"colocated": ["cluster"], "disaggregated": ["cluster", "long"], "real": ["gpu"], "lmdeploy": ["gpu"]}


@pytest.fixture(
    params=[
        pytest.param(each, marks=[getattr(pytest.mark, tier) for tier in TIERS.get(each, ())]) for each in DEPLOYMENTS
    ]
)
def geometry(request, tmp_path):
    """Settings to lay over the geo3k recipe, and the longest response."""
    where = DEPLOYMENTS[request.param]
    if "gpu" not in TIERS.get(request.param, ()):
        return where | {"model": {"name": long_tailed_model(tmp_path / "model"), "device": "cpu"}}, 64
    if not (model := os.environ.get("ROLLWRIGHT_GEO3K_MODEL")) or not (data := os.environ.get("ROLLWRIGHT_GEO3K_DATA")):
        pytest.skip("ROLLWRIGHT_GEO3K_MODEL and ROLLWRIGHT_GEO3K_DATA do not name a model and a JSON Lines file")
    if where and torch.cuda.device_count() < 8:
        pytest.skip("it takes 8 GPUs")
    if where and (python := os.environ.get("ROLLWRIGHT_TEST_LMDEPLOY")):
        where = where | {"engine": where["engine"] | {"python": python}}
    lora = {"rank": int(rank)} if (rank := os.environ.get("ROLLWRIGHT_GEO3K_LORA_RANK")) else {"rank": None}
    return where | {"model": model, "data": {"path": data, "media_root": Path(data).parent}, "lora": lora}, 2048


def test_two_steps_of_geometry_on_a_vision_mixture_of_experts(geometry, tmp_path, monkeypatch, trained_segments):
    (settings, limit), published, hand_over = geometry, [], training._resume_engine
    overlaps = settings.get("cluster", {}).get("colocate") is False
    fixed = Request("fixed", np.arange(3, 9, dtype=np.int32), Sampling(1, temperature=0), 0)

    async def spy(parts, publish):
        await hand_over(parts, publish)
        published.append((publish, (await parts.engine.generate(fixed)).logprobs))

    async def reward(answer, label, rollout):
        graded = geo3k(answer, label, rollout, strict=True)
        return graded | {"score": graded["score"] - rollout.length / 10_000}  # so that wrong answers differ too

    monkeypatch.setattr(training, "_resume_engine", spy)
    assert main(["init", "geo3k", str(tmp_path / "geo3k")]) == 0
    config = tmp_path / "geo3k/config.toml"
    more_ends = [tiny.WORDS.index(digit) for digit in "012"] if limit == 64 else []  # or most would run to the limit
    rollout = {"max_new_tokens": limit, "stop_ids": more_ends}
    result = rollwright.train(config, reward=reward, rollout=rollout, **settings)

    files = sorted((result.out / "rollouts").glob("*.jsonl"))
    assert [file.name for file in files] == ["train_rollout_1.jsonl", "train_rollout_2.jsonl"]
    first, second = map(rows_of, files)
    for rows in (first, second):
        assert list(Counter(row["group_id"] for row in rows).values()) == [2] * 32
        assert all(row["response"] and 0 < len(row["response_ids"]) <= limit for row in rows)
        assert len({len(row["response_ids"]) for row in rows}) > 5
    assert "stop" in {row["finish_reason"] for row in first} <= {"stop", "length"}
    assert overlaps or any(set(row["versions"]) == {0, 1} for row in second), "a rollout was interrupted and went on"

    ledger = rows_of(result.out / "ledger.jsonl")
    assert len({row["group_id"] for row in ledger}) == len(ledger) == 64
    for step, row in enumerate(result.metrics, 1):
        terms = {name.removeprefix("groups/"): count for name, count in row.items() if name.startswith("groups/")}
        held = terms.pop("completed"), terms.pop("aborted"), terms.pop("running")
        assert terms == {"drawn": 32 + 32 * step, "trained": 32 * step, "filtered": 0, "failed": 0, "expired": 0}
        assert sum(held) == 32
        assert held[1] > 0 or (overlaps and step == 2)  # the rest may have been finished while the learner worked
        assert abs(row["mismatch/kl"]) < 0.005
        assert row["mismatch/k3_kl"] < 0.005
        assert row["mismatch/max_abs"] < 5e-4 or limit == 2048  # a GPU computes in bfloat16
        assert row["staleness/max"] == step - 1
        assert not row["mismatch/probed"] or overlaps
        assert row["optim/updates"] == 8 or (limit == 2048 and row["optim/updates"] > 0)  # its lengths may all be equal
        assert {"routes/differed", "reward/parts/format"} < row.keys()
    assert [version for version, _ in published] == [0, 1, 2]
    assert published[0][1] != published[1][1] != published[2][1]

    for row, segment in zip(first + second, trained_segments, strict=True):
        assert segment.ids[segment.mask].tolist() == row["response_ids"]
        assert segment.logprobs[segment.mask].tolist() == row["logprobs"]
        assert len(segment.routes) == len(segment.ids) - 1
        assert row["reward"]["score"] == pytest.approx(
            0.9 * row["reward"]["accuracy"] + 0.1 * row["reward"]["format"] - len(row["response_ids"]) / 10_000
        )
        home = settings.get("data", {}).get("media_root", config.parent)
        original = (home / row["prompt"][0]["content"][0]["image_url"]["url"]).read_bytes()
        assert [(result.out / name).read_bytes() for name in row["images"]] == [original] == [*segment.pixels.files]
        assert np.ptp(segment.pixels.inputs["pixel_values"]) > 0


def test_the_recipes_diagrams_have_the_answers_of_their_labels(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda self, point, text, *_, **__: drawn.append(text))
    assert main(["init", "geo3k", str(tmp_path)]) == 0
    for row in rows_of(tmp_path / "train.jsonl"):
        image = Image.open(io.BytesIO((tmp_path / row["prompt"][0]["content"][0]["image_url"]["url"]).read_bytes()))
        angles = [drawn.pop(0) for _ in range((image.width - 160) // 24)]
        assert sum(int(row["label"] if angle == "x" else angle) for angle in angles) == 180 * (len(angles) - 2)


def test_reward_rises_on_stale_partial_rollouts_at_the_default_correction(run_settings):
    rollout = {"oversample": 1.0, "partial": True, "synchronous_steps": 0}
    rows = rollwright.train(run_settings, steps=16, rollout=rollout, optim={"lr": 5e-3}).metrics
    assert sum(row["reward/mean"] for row in rows[:3]) / 3 < 0.4 < 1 < sum(row["reward/mean"] for row in rows[-3:]) / 3
    assert max(row["mismatch/max_abs"] for row in rows) < 5e-4 < 0.05 < max(row["offpolicy/max_abs"] for row in rows)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"rollout.oversample": 1.0}, id="over-sampled"),
        pytest.param({"cluster.colocate": False}, id="overlapped", marks=pytest.mark.cluster),
    ],
)
def test_the_first_third_of_a_run_is_synchronous(run_settings, settings):
    rows = rollwright.train(run_settings, steps=6, **settings).metrics
    held_over = [row["groups/drawn"] > row["groups/trained"] for row in rows]
    # An overlapped step's ledger is drawn up before the next batch is begun.
    assert held_over[:3] == [False, False, "rollout.oversample" in settings]
    assert [row["staleness/max"] > 0 for row in rows[:4]] == [False, False, "cluster.colocate" in settings, True]


def test_synchronous_steps_are_those_of_a_synchronous_run(run_settings, tmp_path):
    asynchronous = {"oversample": 1.0, "synchronous_steps": 3}
    first, second = (
        [row["optim/grad_norm"] for row in rollwright.train(run_settings, steps=5, out=out, rollout=rollout).metrics]
        for out, rollout in [(tmp_path / "a", {}), (tmp_path / "b", asynchronous)]
    )
    assert first[:3] == second[:3] and first[4] != second[4]


def test_with_a_sync_interval_the_engine_keeps_its_weights_in_between(run_settings, monkeypatch):
    published, publish = [], CopiedWeights.publish
    monkeypatch.setattr(CopiedWeights, "publish", lambda self, v: published.append(v) or publish(self, v))
    result = rollwright.train(run_settings, steps=7, rollout={"sync_interval": 3}, eval={"holdout": 0.2})
    assert published == [0, 3, 6, 7], "and once more for the last evaluation"
    assert [row["staleness/max"] for row in result.metrics] == [0, 1, 2, 0, 1, 2, 0]
    assert [row["offpolicy/max_abs"] > 1e-3 for row in result.metrics] == [0, 1, 1, 0, 1, 1, 0]
    assert all(row["mismatch/max_abs"] < 5e-4 and row["optim/updates"] == 1 for row in result.metrics)
    with pytest.raises(rollwright.InputError, match="even new tokens can be 2 versions old"):
        rollwright.train(run_settings, rollout={"sync_interval": 3, "max_staleness": 1})


def test_a_resume_goes_on_with_the_buffers_images_and_routes(run_settings, tmp_path):
    async def reward(rollout):
        return rollout.length

    data = [{"prompt": str(index), "image": tiny.picture(index)} for index in range(5)]
    rollout = {"oversample": 1.0, "partial": True, "max_new_tokens": 40, "samples_per_prompt": 2, "stop": [*"aeiou"]}
    settings = {"model": long_tailed_model(tmp_path / "model"), "data": data, "reward": reward, "rollout": rollout}
    rollwright.train(run_settings, steps=1, **settings)
    row = rollwright.train(run_settings, steps=2, **settings).metrics[-1]
    assert (row["staleness/mixed"] > 0, row["mismatch/probed"], row["groups/drawn"]) == (True, 0, 12)
    assert row["mismatch/max_abs"] < 5e-4 < row["routes/differed"]

    settings["rollout"]["temperature"] = 0.5
    row = rollwright.train(run_settings, steps=3, accept_changes=True, **settings).metrics[-1]
    assert (row["groups/expired"], row["staleness/max"]) == (4, 0), "what other settings sampled is drawn again"


def test_a_filter_may_come_from_a_file_and_a_checkpoint_from_the_clock(run_settings, tmp_path):
    (tmp_path / "keep.py").write_text("def even(group):\n    return group.prompt.label % 2 == 0")
    checkpoint = {"every": 0, "every_minutes": 1e-9, "keep": 5}
    result = rollwright.train(run_settings, rollout={"filter": f"{tmp_path}/keep.py:even"}, checkpoint=checkpoint)
    assert {row["label"] % 2 for row in rows_of(result.out / "rollouts/train_rollout_1.jsonl")} == {0}
    assert {row["label"] % 2 for row in rows_of(result.out / "rollouts/dropped_rollout_1.jsonl")} == {1}
    assert sorted(path.name for path in (result.out / "checkpoints").iterdir()) == ["step-1", "step-2"]


@pytest.mark.parametrize("oversample", [0, 1])
def test_when_the_judge_goes_down_the_steps_so_far_are_saved(run_settings, tmp_path, oversample):
    (down := tmp_path / "down").touch()

    async def judge(rollout):
        if down.exists() and int(rollout.id.partition(".")[0]) >= 12:
            raise ConnectionError("down")
        return int(rollout.id[-1])

    settings = run_settings | {"steps": 5, "reward": judge, "checkpoint": {"every": 0}}
    with pytest.raises(rollwright.RunError, match="ConnectionError: down"):
        rollwright.train(settings, rollout={"oversample": oversample, "max_staleness": 9})
    down.unlink()
    done = len(rows_of(settings["out"] / "metrics.jsonl"))
    assert (settings["out"] / f"checkpoints/step-{done}").exists()
    assert len(rollwright.train(settings, rollout={"oversample": oversample, "max_staleness": 9}).metrics) == 5 > done
