"""What users of other frameworks bring, and several sources at once, in whole runs."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollwright
from rollwright.inputs import reading as inputs
from tests import tiny
from tests.conftest import letters, rows_of

CHAT = [{"role": "user", "content": "1+1=?"}]
VERL = {
    "data_source": "org/sums",
    "prompt": CHAT,
    "reward_model": {"style": "rule", "ground_truth": "e"},
    "extra_info": {"index": 0},
}
PEERS = {
    "slime": (
        {"input": "1+1=?", "label": "e", "metadata": {"rm_type": "math"}},
        "from slime.utils.types import Sample\n"
        "async def f(args, sample: Sample, **kwargs): return sample.response.count(sample.label)",
    ),
    "xtuner": (VERL, "def f(response, label, extra_info): return {'score': response.count(label)}"),
    "verl": (
        VERL
        | {"prompt": [{"role": "user", "content": "<image>a"}], "images": [{"bytes": tiny.picture(0), "path": None}]},
        "def f(data_source, solution_str, ground_truth, extra_info=None): return solution_str.count(ground_truth)",
    ),
    "trl": (
        {"prompt": CHAT, "solution": "e"},
        "def f(completions, solution, **kwargs):\n"
        "    return [c[0]['content'].count(s) for c, s in zip(completions, solution)]",
    ),
}


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_data_and_reward_train_with_no_edits(peer, run_settings, tmp_path, folder_of):
    row, source = PEERS[peer]
    (tmp_path / "theirs.py").write_text(source)
    if peer == "verl":
        pq.write_table(pa.Table.from_pylist([row] * 4), data := tmp_path / "theirs.parquet")
        run_settings["model"]["name"] = folder_of("idefics3")
    else:
        (data := tmp_path / "theirs.jsonl").write_text((json.dumps(row) + "\n") * 4)
    rollout = {"max_new_tokens": 10, "samples_per_prompt": 8}
    reward = {"name": f"{tmp_path}/theirs.py:f", "workers": 1}
    result = rollwright.train(run_settings, steps=1, data=data, reward=reward, rollout=rollout)
    rollouts = rows_of(result.out / "rollouts/train_rollout_1.jsonl")
    assert [each["reward"]["score"] for each in rollouts] == [each["response"].count("e") for each in rollouts]
    assert result.metrics[0]["optim/grad_norm"] > 0


def test_trls_own_rewards_train_as_a_list(run_settings):
    from trl.rewards import get_repetition_penalty_reward, think_format_reward

    repetition = get_repetition_penalty_reward(ngram_size=1)
    result = rollwright.train(run_settings, steps=1, reward=[think_format_reward, repetition])
    rollouts = rows_of(result.out / "rollouts/train_rollout_1.jsonl")
    expected = repetition(completion_ids=[each["response_ids"] for each in rollouts])
    assert [each["reward"]["score"] for each in rollouts] == expected
    assert result.metrics[0]["reward/parts/think_format_reward"] == 0
    assert result.metrics[0]["optim/grad_norm"] > 0


def test_weighted_sources_have_their_own_rewards_and_metrics_and_the_project_can_be_moved(model_folder, tmp_path):
    (home := tmp_path / "project").mkdir()
    (home / "a.csv").write_text("ask;answer\n" + "".join(f"{n}+1=?;{n + 1}\n" for n in range(9)))
    (home / "b.json").write_text(json.dumps([{"prompt": f"{n}=?"} for n in range(3)]))
    (home / "r.py").write_text("def f(response, label): return 10 + len(set(response))\ndef g(): return -1")
    (home / "run.toml").write_text(f"""
        steps = 2
        model = "{model_folder}"
        out = "run"
        rollout = {{ prompts_per_step = 4, samples_per_prompt = 2, max_new_tokens = 4 }}
        data.sources = [
            {{ path = "a.csv", name = "sums", prompt_key = "ask", weight = 1 }},
            {{ path = "b.json", weight = 3 }},
        ]
        reward.by_source = {{ sums = "r.py:f", "b.json" = {{ parts = ["r.py:g"] }} }}
        reward.workers = 1
        eval.holdout = 0.3
    """)
    rollwright.train(home / "run.toml", steps=1)
    result = rollwright.train(home.rename(tmp_path / "moved") / "run.toml")
    assert Counter(row["prompt_id"].split(":")[0] for row in rows_of(result.out / "ledger.jsonl")) == {
        "sums": 2,
        "b.json": 6,
    }
    assert all(row["source/sums/reward/mean"] > 10 and row["source/b.json/reward/mean"] == -1 for row in result.metrics)
    assert [(row["dataset"], row["prompts"]) for row in result.evaluations[-2:]] == [
        ("sums holdout", 3),
        ("b.json holdout", 1),
    ]


def test_long_prompts_that_are_found_only_when_drawn_are_counted_across_a_resume(run_settings, monkeypatch):
    monkeypatch.setattr(inputs, "MEASURED_AT_START", 1)
    data = {"path": ["a" * 50, "a" * 40, "b", "c", "d", "a" * 40, "e"] * 2, "max_prompt_tokens": 20, "shuffle": False}
    rollwright.train(run_settings, data=data, steps=1)
    result = rollwright.train(run_settings, data=data)
    assert [row["data/skipped"] for row in result.metrics] == [2, 5]
    assert [row["prompt"] for row in rows_of(result.out / "rollouts/train_rollout_2.jsonl")[::4]] == list("bcde")


def test_evaluate_scores_each_row_of_each_set_once_with_its_own_sampling(run_settings, tmp_path):
    def reward(rollout, response):  # half a point is a bonus, and no right answer
        return {"score": 0.5 + 0.5 * rollout.id.endswith(".0"), "accuracy": rollout.id.endswith(".0")}

    sets = [
        {"path": [str(n) for n in range(600)], "name": "many", "max_new_tokens": 1},
        {"path": run_settings["data"], "samples": 4, "temperature": 2.0},
    ]
    many, few = rollwright.evaluate(run_settings, reward=reward, eval={"sets": sets}, save=tmp_path / "all.jsonl")
    rollouts = rows_of(tmp_path / "all.jsonl")
    assert [row["prompt"] for row in rollouts if row["dataset"] == "many"] == sets[0]["path"]
    assert Counter(Counter(row["prompt_id"] for row in rollouts[600:]).values()) == {4: 10}
    assert len({row["response"] for row in rollouts[600:604]}) > 1
    assert (many["response/max_length"], few["response/max_length"]) == (1, 6)
    assert [few[name] for name in ("accuracy", "pass@1", "pass@2", "pass@4")] == [0.25, 0.25, 0.5, 1]
    assert not run_settings["out"].exists()


def test_evaluate_gives_what_training_records_for_the_same_weights(run_settings):
    run_settings |= {"eval": {"holdout": 0.3, "samples": 2}, "reward": letters}
    result = rollwright.train(run_settings)
    for model, recorded in zip((run_settings["model"], result.model_path), result.evaluations, strict=True):
        of_one_model = {name: value for name, value in recorded.items() if "change" not in name}
        assert {"step": recorded["step"], **rollwright.evaluate(run_settings, model=model)[0]} == of_one_model
    assert rollwright.evaluate(run_settings, data=["only this"])[0]["prompts"] == 1
