"""`rollwright select`: from right rollouts to rows that `sft` teaches in the same tokens."""

import json

import pytest

import rollwright
from rollwright.commands import main
from tests import tiny
from tests.agents import rig
from tests.conftest import rows_of


def rollout(prompt, response, score, **more):
    made = {"prompt": prompt, "label": 1, "response": response, "response_ids": list(response.encode())}
    return made | {"reward": None if score is None else {"score": score}, "finish_reason": "stop"} | more


def selected(tmp_path, rows, *flags):
    (tmp_path / "saved.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status = main(["select", str(tmp_path / "saved.jsonl"), "--to", str(tmp_path / "right.jsonl"), *flags])
    return rows_of(tmp_path / "right.jsonl") if status == 0 else status


def test_only_right_whole_and_different_responses_are_kept(tmp_path, capsys):
    rows = [rollout("p", text, 1) for text in ("old", "one", "two", "two")]
    rows += [rollout("q", "no", 0), rollout("q", "failed", None), rollout("q", "cut", 1, finish_reason="length")]
    rows += [rollout("r", "hm</think>so", 1, starts_in_reasoning=True)]
    kept = [(row["prompt"], row["response"]) for row in selected(tmp_path, rows)]
    assert kept == [("p", "one"), ("p", "two"), ("r", "<think>\nhm</think>so")]
    assert "Wrote 3 rows" in (printed := capsys.readouterr().out)
    assert "for 2 of 3 prompts" in printed


def test_scores_that_are_no_verdict_need_a_threshold(tmp_path, capsys):
    rows = [rollout("p", text, score) for text, score in {"a": 0.9, "b": 0.2, "c": 0.7}.items()]
    assert selected(tmp_path, rows) == 2
    assert "saved.jsonl:1: its score of 0.9 does not tell right from wrong" in capsys.readouterr().err
    assert [row["response"] for row in selected(tmp_path, rows, "--min-score", "0.5", "--per-prompt", "1")] == ["a"]
    assert selected(tmp_path, rows, "--min-score", "0") == 2
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"), [([rollout("p", "a", 0)], "None of the 1 rollout"), ([{"prompt": "p"}], "is not a rollout")]
)
def test_a_file_with_nothing_to_take_is_refused(tmp_path, capsys, rows, message):
    assert selected(tmp_path, rows) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "right.jsonl").exists()


def contexts(segments):
    return {(tuple(each.ids[~each.mask]), each.pixels and each.pixels.digest) for each in segments}


def test_a_runs_rows_keep_their_images_and_columns_and_none_is_held_out(
    run_settings, folder_of, tmp_path, trained_segments
):
    rows = [{"ask": f"x{n}", "hint": f"h{n}", "image": tiny.picture(n)} for n in range(5)]
    data = {"path": rows[:4], "prompt_key": "ask", "template": "{{prompt}} {{hint}}", "system_prompt": "look"}
    config = run_settings | {"model": folder_of("idefics3"), "data": data, "steps": 1, "reward": lambda response: 1}
    config["rollout"] |= {"stop": list("abcdefghijklmnopqrstuvwxyz"), "max_new_tokens": 20, "samples_per_prompt": 8}
    out = rollwright.train(config, eval={"data": rows[4:]}).out
    sampled = contexts(trained_segments)
    trained_segments.clear()
    assert main(["select", str(out), "--to", str(tmp_path / "right.jsonl"), "--per-prompt", "1"]) == 0
    rollwright.sft(config, data=tmp_path / "right.jsonl", out=tmp_path / "sft")
    assert contexts(trained_segments) == sampled


async def test_an_agents_conversation_is_not_put_through_the_template_again(tmp_path):
    played = await rig.played([rig.ADD, "It is 5."], tools=[rig.add])
    conversation = {"conversations": played.episode.conversations, "replies": played.episode.replies}
    (row,) = selected(tmp_path, [rollout("p", "It is 5.", 1, **conversation)])
    assert [each["role"] for each in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert row["is_templated"] is True
