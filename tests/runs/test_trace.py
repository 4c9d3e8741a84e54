"""Spans, from the code that makes them to trace.json and back."""

import json
from collections import defaultdict
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollwright
from rollwright.runs.tracefile import TraceWriter, read_step
from rollwright.runtime.trace import Recording, Span, recording
from tests.agents import rig


def spans_of(step):
    return [
        Span(f"{step} {at}\n", step + at / 8, step + 0.5, "rollout 0.0", "driver", {"n": at}) for at in range(step % 3)
    ]


def test_each_step_is_found_again_and_a_file_cut_anywhere_is_mended(tmp_path):
    writer, path = TraceWriter(tmp_path), tmp_path / "trace.json"
    for step in range(9):
        writer.write(step, spans_of(step))
        json.loads(path.read_text())
    assert [read_step(tmp_path, step) for step in range(10)] == list(map(spans_of, range(10)))
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b'"name":"5 0', b'"name:"5 0'))
    assert read_step(tmp_path, 5) == spans_of(5)[1:]
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        assert set(map(repr, read_step(tmp_path, 5))) <= set(map(repr, spans_of(5)))
        (writer := TraceWriter(tmp_path)).roll_back(4)
        writer.write(5, spans_of(5))
        assert max(event.get("step", 0) for event in json.loads(path.read_text())) == 5
        assert read_step(tmp_path, 5) == spans_of(5)


def test_a_resume_keeps_a_trace_that_was_begun_in_another_format(tmp_path):
    TraceWriter(tmp_path).write(1, spans_of(1))
    path = tmp_path / "trace.json"
    path.write_text(path.read_text().replace('"format_version": ', '"format_version": 10'))
    TraceWriter(tmp_path).roll_back(1)
    assert read_step(tmp_path, 1) == spans_of(1) != []


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(1, 9)), max_size=12), max_size=3))
def test_the_spans_of_a_row_nest_as_the_format_demands(tmp_path_factory, steps):
    writer = TraceWriter(folder := tmp_path_factory.mktemp("trace"))
    writer.roll_back(-1)
    for step, made in enumerate(steps):
        writer.write(step, [Span("a", start, start + size, f"rollout {who}", "p", {}) for who, start, size in made])
    rows = defaultdict(list)
    for event in json.loads((folder / "trace.json").read_text())[1:]:
        rows[event["tid"]].append((event["ts"], -event["ts"] - event["dur"], event["args"]["track"]))
    assert sum(map(len, rows.values())) == sum(map(len, steps))
    for first, second in (pair for row in rows.values() for pair in combinations(sorted(row), 2)):
        assert -first[1] <= second[0] or (first[1] <= second[1] and first[2] == second[2])


async def test_a_span_times_blocks_and_functions_and_does_nothing_outside_a_run():
    @rollwright.span("call", size=float("nan"))
    async def call():
        with rollwright.span("block", name=object):
            return 3

    assert await call() == 3
    with recording(into := Recording("p"), "row"):
        await call()
    inner, outer = into.drain()
    assert (inner.args, outer.args) == ({"name": "<class 'object'>"}, {"size": "nan"})
    assert outer.start <= inner.start <= inner.end <= outer.end
    with pytest.raises(TypeError, match="needs a name"):
        rollwright.span(call)


def test_a_run_traces_each_phase_across_threads_and_processes(tmp_path):
    @rollwright.span("my lookup")
    def look():
        return "x"

    (tmp_path / "reward.py").write_text(
        "import rollwright\n@rollwright.span('my grader')\ndef score(rollout):\n    return rollout.length\n"
    )
    settings = {
        "out": tmp_path / "run",
        "model": rig.save_caller(tmp_path / "model"),
        "data": ["?"] * 8,
        "reward": {"name": f"{tmp_path}/reward.py:score", "workers": 1},
        "agent": {"tools": [look]},
        "rollout": {
            "prompts_per_step": 2,
            "samples_per_prompt": 4,
            "oversample": 4.0,
            "synchronous_steps": 0,
            "max_new_tokens": 40,
        },
        "engine": {"max_running": 2},
        "eval": {"data": ["?"], "allow_overlap": True},
    }
    for steps in (2, 3):
        out = rollwright.train(**settings, steps=steps).out
    events = json.loads((out / "trace.json").read_text())
    names = defaultdict(set)
    for event in (each for each in events if each["ph"] == "X"):
        names[event["args"]["track"].split()[0]].add(event["name"])
    assert names["loop"] - {"probe"} == {"rollout", "learn", "publish", "evaluate", "keep the best", "save"}
    assert names["learner"] == {"forward and backward", "optimizer"}
    assert names["rollout"] == {"queued", "prefill", "decode", "paused", "tool", "my lookup", "reward", "my grader"}
    assert "decode" in names["evaluation"]
    assert {each["args"]["process"].rpartition(" ")[0] for each in events if each["name"] == "my grader"} == {
        "reward worker"
    }
    assert [each["step"] for each in events if each["name"] == "learn"] == [1, 2, 3]
    assert "evaluate" in {each.name for each in read_step(out, 0)}
