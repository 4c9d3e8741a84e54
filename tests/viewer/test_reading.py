"""What the viewer makes of a run folder, whole or not."""

import json
import tracemalloc

import pytest
from tokenizers import Tokenizer, decoders, models

from rollwright.runs.jsonl import read_rows
from rollwright.runs.logs import Logs
from rollwright.runs.tracefile import TraceWriter
from rollwright.runtime.trace import Span
from rollwright.viewer import curves
from rollwright.viewer.run import Run, open_runs
from rollwright.viewer.tokens import token_texts
from tests import tiny
from tests.agents.rig import byte_tokenizer
from tests.runs.test_collapse import CONFIG as COLLAPSE_CONFIG
from tests.viewer.rig import add_step, append, begin, rollout, supervised, viewing, written


def test_a_half_written_line_waits_until_it_is_whole(tmp_path):
    run = written(tmp_path / "run", 2)
    line = json.dumps({"step": 3, "reward/mean": 0.75}) + "\n"
    for name in ("metrics.jsonl", "eval.jsonl", "ledger.jsonl", "rollouts/train_rollout_2.jsonl", "trace.json"):
        with (run / name).open("a") as file:
            file.write(line[:-4])
    with viewing(run) as viewer:
        assert (viewer.ask("runs")[0]["step"], viewer.ask("curves")["held_out"]) == (2, {})
        assert len(viewer.ask("groups", kind="train", step=2)) == len(viewer.ask("fates", step=2)[0]["groups"]) == 2
        assert viewer.ask("timeline", step=2)["phases"] == []
        with (run / "metrics.jsonl").open("a") as file:
            file.write(line[-4:])
        assert viewer.ask("curves")["train"]["series"]["reward/mean"] == [0.1, 0.2, 0.75]


@pytest.mark.parametrize("last", [3, 9])
def test_steps_that_a_resume_rolled_back_are_forgotten_even_if_the_log_has_grown_again(tmp_path, last):
    with viewing(run := written(tmp_path / "run", 5)) as viewer:
        stamp = viewer.ask("runs")[0]["stamp"]
        Logs(run).roll_back(2)
        for step in range(3, last + 1):
            add_step(run, step, {"reward/mean": -1})
        assert viewer.ask("curves")["train"]["series"]["reward/mean"] == [0.1, 0.2, *[-1] * (last - 2)]
        assert viewer.ask("steps")["train"] == list(range(1, last + 1))
        assert viewer.ask("runs")[0]["stamp"] != stamp


def test_nulls_damaged_lines_and_late_metrics_leave_gaps(tmp_path):
    append((run := begin(tmp_path / "run")) / "metrics.jsonl", {"step": 1, "a": 1}, [], {"step": 2, "a": None})
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff{\n\n{"step": 3, "a": NaN, "b": 2, "c": "text"}\n')
    assert curves.read_curves(Run(run, ""))["train"]["series"] == {"a": [1, None, None], "b": [None, None, 2]}


def test_a_run_that_is_still_loading_its_model_opens_empty(tmp_path):
    (tmp_path / ".holder").write_text("host 0")
    with viewing(tmp_path) as viewer:
        (status,) = viewer.ask("runs")
        assert (status["step"], status["training"], status["warnings"]) == (0, True, [])
        assert viewer.ask("curves")["train"]["steps"] == viewer.ask("reasons") == viewer.ask("steps")["train"] == []
        assert viewer.ask("groups", kind="train", step=1) == viewer.ask("follow", prompt="data:1")["visits"] == []


def test_long_curves_keep_their_means_and_their_spikes_in_memory_that_does_not_grow(tmp_path):
    def read(steps):
        rows = ({"step": step, "mean": step, "mismatch/max_abs": int(step == 7)} for step in range(1, steps + 1))
        append((folder := begin(tmp_path / str(steps))) / "metrics.jsonl", *rows)
        tracemalloc.start()
        try:
            return curves.read_curves(Run(folder, ""))["train"], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, short), (table, long) = read(2 * curves.POINTS), read(15 * curves.POINTS + 1)
    assert long < 1.2 * short
    assert (table["width"], table["steps"][:2], table["steps"][-1]) == (16, [16, 32], 15 * curves.POINTS + 1)
    assert table["series"]["mean"][:2] == [8.5, 24.5]
    assert table["series"]["mismatch/max_abs"][:2] == [1, 0]


def test_seeking_finds_the_first_row_of_any_step(tmp_path):
    rows = [{"step": step, "pad": "x" * (37 * at % 50)} for at, step in enumerate([1, 1, 2, 4, 4, 4, 5, 9, 9])]
    append(path := tmp_path / "log.jsonl", *rows)
    for step in range(11):
        assert list(read_rows(path, from_step=step)) == [row for row in rows if row["step"] >= step]


def test_warnings_come_from_the_latest_steps(tmp_path):
    with viewing(run := begin(tmp_path / "run")) as viewer:
        for step in range(1, 11):
            add_step(run, step, {"response/truncated": float(step <= 5)})
            if step == 5:
                assert "rollout.max_new_tokens" in viewer.ask("runs")[0]["warnings"][0]["text"]
        assert viewer.ask("runs")[0]["warnings"] == []


def test_a_collapse_is_shown_until_a_resume_changes_the_settings(tmp_path):
    with viewing(run := begin(tmp_path / "run", **COLLAPSE_CONFIG)) as viewer:
        for step in range(1, 16):
            if step == 11:
                assert viewer.ask("runs")[0]["warnings"] == []
            add_step(run, step, {"reward/mean": 0.7 if step <= 10 else 0.1, "reward/std": 0.4})
        (warning,) = viewer.ask("runs")[0]["warnings"]
        assert "collapsed: the mean reward fell from 0.7 around step 3 to 0.1" in warning["text"]
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | {"last_change": 10}))
        assert viewer.ask("runs")[0]["warnings"] == []


def test_search_looks_at_the_text_of_every_turn_and_tokens_come_only_when_asked_for(tmp_path):
    turns = [[{"role": "tool", "content": 'Größe "3"\n'}]]
    rows = rollout(1, 0), rollout(1, 1, conversations=turns), rollout(11, 0, reward=None, logprobs=[None, -1.0])
    append((run := begin(tmp_path / "run")) / "rollouts/train_rollout_1.jsonl", *rows)
    with viewing(run) as viewer:
        groups = viewer.ask("groups", kind="train", step=1, search='größe "3"')
        assert [[each["found"] for each in group["rollouts"]] for group in groups] == [[False, True], [False]]
        assert [row.keys() & {"logprobs", "pieces"} for row in viewer.ask("group", kind="train", step=1, key=1)] == [
            set()
        ] * 2
        (row,) = viewer.ask("group", kind="train", step=1, key=11, tokens=1)
        assert (row["pieces"], row["logprobs"], row["has_tokenizer"]) == (["⟨3⟩", "⟨4⟩"], [None, -1], False)
        tiny.make_tokenizer().backend_tokenizer.save(str(run / "tokenizer.json"))
        assert viewer.ask("group", kind="train", step=1, key=11, tokens=1)[0]["pieces"] == ["a", "b"]


def test_a_demonstration_has_no_tokens_to_shade_and_a_failure_is_no_demonstration(tmp_path):
    run = supervised(tmp_path / "run", 1)
    append(run / "rollouts/train_rollout_1.jsonl", rollout(9, 0, reward=None, error="it failed"))
    with viewing(run) as viewer:
        assert viewer.ask("runs")[0]["mode"] == "supervised"
        assert [group["is_demonstration"] for group in viewer.ask("groups", kind="train", step=1)] == [
            True,
            True,
            False,
        ]
        (row,) = viewer.ask("group", kind="train", step=1, key=3, tokens=1)
    assert (row["is_demonstration"], row["length"], "pieces" in row) == (True, 2, False)


def test_a_prompt_is_followed_through_a_bounded_number_of_steps_and_in_its_own_held_out_set(tmp_path):
    run = written(tmp_path / "run", 40)
    for step in (0, 40):
        rows = (rollout(0, 0, dataset=name, response=f"{name} {step}") for name in ("one", "two"))
        append(run / f"rollouts/eval_rollout_{step}.jsonl", *rows)
    with viewing(run) as viewer:
        followed = viewer.ask("follow", prompt="data:1")
        steps = [visit["step"] for visit in followed["visits"]]
        assert (steps[0], steps[-1], len(steps), followed["steps_left_out"]) == (1, 40, 24, 16)
        assert [visit["key"] for visit in followed["visits"]] == [str(2 * step + 1) for step in steps]
        visits = viewer.ask("follow", prompt="data:0", dataset="two")["visits"]
        assert [visit["median"]["response"] for visit in visits] == ["two 0", "two 40"]


def test_a_filters_many_reasons_do_not_crowd_out_a_failure(tmp_path):
    rows = [{"step": 1, "group_id": each, "fate": "filtered", "reason": f"scores {each}"} for each in range(100)]
    rows.append({"step": 3, "group_id": 100, "fate": "failed", "reason": "Traceback\n  a frame\nKeyError: 1\n"})
    append((run := begin(tmp_path / "run")) / "ledger.jsonl", *rows)
    with viewing(run) as viewer:
        reasons = viewer.ask("reasons")
        assert (len(reasons), sum(each["groups"] for each in reasons)) == (14, 101)
        assert {"fate": "failed", "reason": "KeyError: 1", "groups": 1} in reasons
        assert viewer.ask("place", group=100, step=2) == {"kind": "dropped", "step": 3}


def test_the_timeline_has_a_row_for_each_rollout_and_counts_from_the_start_of_the_step(tmp_path):
    spans = [("decode", 101, 102, "rollout 10.0"), ("paused", 98, 101, "rollout 9.1"), ("rollout", 100, 103, "loop")]
    spans += [("optimizer", 103, 104, "learner"), ("decode", 104, 105, "evaluation 0.0")]
    TraceWriter(run := begin(tmp_path / "run")).write(2, [Span(*each, "driver", {}) for each in spans])
    with viewing(run) as viewer:
        timeline = viewer.ask("timeline", step=2)
    assert [row["track"] for row in timeline["phases"]] == ["loop", "learner"]
    assert [(row["track"], *row["spans"][0][1:3]) for row in timeline["rollouts"]] == [
        ("rollout 9.1", -2, 1),
        ("rollout 10.0", 1, 2),
        ("evaluation 0.0", 4, 5),
    ]


def test_a_character_that_spans_tokens_stays_whole_and_an_unknown_id_is_shown():
    tokenizer = byte_tokenizer("").backend_tokenizer
    ids = tokenizer.encode("ab é猫<|im_end|>").ids
    assert list(token_texts(tokenizer, ids)) == ["ab", " ", "", "é", "", "", "猫", "<|im_end|>"]
    assert list(token_texts(tokenizer, [ids[2], 9999, ids[0], ids[4]])) == ["\ufffd", "⟨9999⟩", "ab", "\ufffd"]


def test_a_word_keeps_the_space_that_its_decoder_drops_at_the_start_of_a_text():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    tokenizer.decoder = decoders.Metaspace()
    assert list(token_texts(tokenizer, [0, 1, 1])) == ["one", " two", " two"]


def test_runs_are_named_by_what_tells_them_apart(tmp_path):
    first, second = begin(tmp_path / "a/run"), begin(tmp_path / "b/run")
    assert [run.name for run in open_runs([first, second, first])] == ["a/run", "b/run"]
