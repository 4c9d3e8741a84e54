"""No held-out prompt is trained on, at the start of a run or after a resume."""

import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import rollwright
from rollwright import InputError
from rollwright.config import read_config
from rollwright.core.types import derive_seed
from rollwright.inputs.reading import read_inputs
from tests import tiny
from tests.conftest import rows_of

NAMES = [f"p{number}" for number in range(20)]
HOLDOUT = {"holdout": 0.25}


def rows(names):
    return [{"prompt": name, "name": name} for name in names]


def names_in(sets):
    return [prompt.columns["name"] for prompts in sets for prompt in prompts]


def drawn_by_position(names, share, seed):
    """The holdout as the first release drew it."""
    order = np.argsort(np.random.PCG64(derive_seed(seed, "holdout")).random_raw(len(names)), kind="stable")
    held = set(order[: max(1, round(share * len(names)))].tolist())
    return [each for at, each in enumerate(names) if at not in held], [names[at] for at in sorted(held)]


@pytest.fixture(scope="module")
def sides(model_folder, tmp_path_factory):
    """The names of the rows that a run with these settings trains on, and of those that it holds out."""
    base = {"model": model_folder, "reward": lambda response: 0.0, "out": tmp_path_factory.mktemp("unused")}
    chat = read_inputs(read_config(base, {"data": ["a"]})).chat

    def split(config=base, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rollwright.inputs.reading.read_chat", lambda _: chat)
            inputs = read_inputs(read_config(config, settings))
        return names_in(inputs.train), names_in(inputs.held_out)

    return split


@pytest.mark.parametrize("copies", [2, 100])
def test_equal_prompts_fall_on_one_side(sides, copies):
    trained, held = sides(data=rows(NAMES * copies), eval=HOLDOUT)
    assert not set(trained) & set(held)
    assert (len(set(held)), len(held), len(trained)) == (5, 5, 15 * copies)


def test_equal_means_what_the_model_is_shown_in_whichever_source(sides):
    spaced = [{"prompt": f" {name}\n", "name": name, "label": 1} for name in NAMES]
    messages = [{"messages": [{"role": "user", "content": name}], "name": name} for name in reversed(NAMES)]
    trained, held = sides(data={"sources": [{"path": each} for each in (rows(NAMES), spaced, messages)]}, eval=HOLDOUT)
    assert not set(trained) & set(held)
    assert len(held) == 15


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.lists(st.sampled_from(NAMES[:9]), max_size=12), min_size=1, max_size=3), st.integers(0, 9)
)
def test_every_row_is_on_one_side_and_every_source_on_both(sides, shared, seed):
    sources = [[*names, *(f"{at}-{own}" for own in range(8))] for at, names in enumerate(shared)]
    trained, held = sides(data={"sources": [{"path": rows(each)} for each in sources]}, eval=HOLDOUT, seed=seed)
    assert not set(trained) & set(held)
    assert trained == [name for source in sources for name in source if name not in held]
    assert all(set(source) & set(held) and set(source) & set(trained) for source in sources)


@pytest.mark.parametrize(
    ("differing", "settings"),
    [
        (lambda at: {"hint": at}, {"template": "{{prompt}} {{hint}}"}),
        (lambda at: {"tools": [{"name": f"f{at}", "description": ""}]}, {}),
        (lambda at: {"image": tiny.picture(at)}, {}),
    ],
    ids=["template", "tools", "images"],
)
def test_data_without_repeats_is_split_by_position(sides, monkeypatch, differing, settings):
    monkeypatch.setattr("rollwright.inputs.sources.LengthLimit.apply", lambda self, prompts, *_: prompts)
    data = [{"prompt": "the same", "name": name, **differing(at)} for at, name in enumerate(NAMES)]
    assert sides(data={"path": data, **settings}, eval=HOLDOUT, seed=3) == drawn_by_position(NAMES, 0.25, 3)


async def any_agent(prompt, policy):
    return 0.0


class Game:
    def reset(self, name):
        pass


class AnyGame:
    def reset(self, **row):
        pass


AGENTS = [{"name": any_agent}, {"environment": Game}, {"environment": AnyGame}, {"command": ["echo", "{{name}}"]}]
AGENT_IDS = ["function", "environment", "environment of any column", "command"]


@pytest.mark.parametrize("agent", AGENTS, ids=AGENT_IDS)
@pytest.mark.parametrize(("column", "copies"), [("id", 30), ("split", 2), ("origin", 3)])
def test_an_agents_equal_prompts_fall_on_one_side_whatever_else_their_rows_note(sides, agent, column, copies):
    data = [row | {column: at} for at, row in enumerate(rows(NAMES * copies))]
    trained, held = sides(data=data, eval=HOLDOUT, agent=agent)
    assert (len(held), len(trained), set(trained) & set(held)) == (5, 15 * copies, set())
    evaluated = [row | {column: "test"} for row in rows(NAMES[:3])]
    assert sides(data=data, eval={"data": evaluated}, agent=agent)[0] == NAMES[3:] * copies


@pytest.mark.parametrize("agent", AGENTS, ids=AGENT_IDS)
def test_tasks_with_one_generic_prompt_are_told_apart_by_what_the_agent_reads(sides, agent):
    data = [{"prompt": "Play.", "name": name, "extra_info": {"index": at}} for at, name in enumerate(NAMES * 2)]
    trained, held = sides(data=data, eval=HOLDOUT, agent=agent)
    assert (len(trained), len(held), set(trained) & set(held)) == (30, 5, set())
    assert sides(data=data, eval={"data": data[:1]}, agent=agent)[0] == NAMES[1:] * 2


def instructed(system, question, name):
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}], "name": name}


@pytest.mark.parametrize("template", [None, "{{prompt}} Box it.", "Solve {{question}}."])
@pytest.mark.parametrize("systems", [0, 1, 3])
def test_a_held_out_question_is_left_out_whatever_stands_around_it(sides, template, systems):
    data = [instructed(f"Be {at}.", name, name) for at in range(systems) for name in NAMES] or rows(NAMES)
    evaluated = {"path": [{"question": name, "name": name} for name in NAMES[:3]], "template": template}
    assert set(sides(data=data, eval={"sets": [evaluated]})[0]) == set(NAMES[3:])


def test_tasks_in_the_system_message_are_not_equal_for_their_generic_question(sides):
    data = [instructed(name, "Go.", name) for name in NAMES]
    assert sides(data=data, eval={"data": data[:1]})[0] == NAMES[1:]
    assert sides(data=data, eval=HOLDOUT) == drawn_by_position(NAMES, 0.25, 0)


def test_an_evaluation_set_keeps_its_repeats(sides):
    assert sides(data=rows(NAMES), eval={"data": rows(["other"] * 4)})[1] == ["other"] * 4


@pytest.mark.parametrize("key", ["data", "sets"])
def test_training_rows_that_are_evaluated_are_left_out_and_counted(sides, caplog, key):
    evaluated = rows([*NAMES[:3], "other"])
    trained, held = sides(data=rows(NAMES * 2), eval={key: evaluated if key == "data" else [{"path": evaluated}]})
    assert (trained, held) == (NAMES[3:] * 2, [*NAMES[:3], "other"])
    assert "Left out 6 of the 40 training rows" in caplog.text


@pytest.mark.parametrize("evaluation", [{"data": rows(["a"])}, HOLDOUT], ids=["data", "holdout"])
def test_where_nothing_would_be_left_the_refusal_names_the_key_that_allows_it(sides, evaluation):
    with pytest.raises(InputError, match=r"eval\.allow_overlap"):
        sides(data=rows("aaaa"), eval=evaluation)
    trained, held = sides(data=rows("aaaa"), eval=evaluation | {"allow_overlap": True})
    assert set(trained) == set(held) == {"a"}


@pytest.fixture
def run(run_settings):
    """The settings of a run with a holdout that has trained for a step."""
    settings = run_settings | {"data": rows(NAMES), "eval": HOLDOUT, "steps": 1}
    rollwright.train(settings)
    return settings


def evaluated_at(out, step):
    return sorted(row["prompt"] for row in rows_of(out / f"rollouts/eval_rollout_{step}.jsonl"))


def test_a_run_keeps_its_holdout_through_one_change_after_another(run):
    held = evaluated_at(run["out"], 1)
    more = rows([*reversed(NAMES), "new", "newer"])
    changes = [{"seed": 1}, {"seed": 1}, {"data": {"path": more, "system_prompt": "Hi."}}, {"data": more[::-1]}]
    for step, change in enumerate(changes, 2):
        rollwright.train(run | change, steps=step, accept_changes=True)
        assert evaluated_at(run["out"], step) == held, change
        assert not {row["prompt"] for row in rows_of(run["out"] / f"rollouts/train_rollout_{step}.jsonl")} & set(held)


def test_no_change_of_rows_or_settings_moves_a_prompt_to_the_other_side(run, sides, caplog):
    trained, held = map(set, drawn_by_position(NAMES, 0.25, 0))
    relabelled = [row | {"label": 1} for row in rows(reversed(NAMES))]
    for change in (
        {"eval": {"holdout": 0.5}},
        {"data": {"path": rows(NAMES), "template": "Say {{name}}."}},
        {"data": {"path": relabelled, "template": "{{prompt}}?"}},
        {"data": {"sources": [{"path": rows(NAMES[10:])}, {"path": rows(NAMES[:10])}]}},
    ):
        assert tuple(map(set, sides(run | change))) == (trained, held), change
    assert set(sides(run | {"eval": {}})[0]) == trained
    with pytest.raises(InputError, match="one change at a time"):
        sides(run | {"data": {"path": relabelled, "template": "Say {{name}}."}})

    without = [name for name in NAMES if name != min(held)]
    rollwright.train(run | {"data": rows(without)}, steps=2, accept_changes=True)
    assert set(sides(run)[1]) == held, "a row that comes back is still held out"


def test_a_held_out_prompt_stays_held_out_when_new_rows_make_it_generic(run, sides):
    settings = run | {"agent": {"environment": AnyGame}}
    rollwright.train(settings, steps=2, accept_changes=True)
    relabelled = [row | {"label": label} for row in rows(NAMES) for label in (1, 2)]
    assert tuple(map(set, sides(settings | {"data": relabelled}))) == tuple(map(set, sides(run)))


def test_a_run_that_began_without_a_holdout_cannot_take_one_from_its_training_rows(run_settings):
    rollwright.train(run_settings, steps=1)
    with pytest.raises(InputError, match="may have trained on any row"):
        rollwright.train(run_settings, eval=HOLDOUT, accept_changes=True)


def test_a_run_that_stored_only_its_config_goes_on_with_its_own_rows(run_settings, sides):
    settings = run_settings | {"data": rows(NAMES * 2), "eval": HOLDOUT, "seed": 5}
    record = rollwright.train(settings | {"eval": HOLDOUT | {"allow_overlap": True}}, steps=1).out / "run.json"
    stored = json.loads(record.read_text())
    del stored["split"], stored["identity"]["eval.allow_overlap"], stored["config"]["eval"]["allow_overlap"]
    record.write_text(json.dumps(stored))

    own = drawn_by_position(NAMES * 2, 0.25, 5)
    assert sides(settings) == sides(settings, seed=6) == own
    with pytest.raises(InputError, match=r"different run: data\.path has changed"):
        sides(settings | {"data": rows(NAMES)})
    rollwright.train(settings, steps=2)
    assert sides(settings, seed=6) == own


def test_a_resume_notices_an_edited_image_file(run_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("rollwright.inputs.sources.LengthLimit.apply", lambda self, prompts, *_: prompts)
    config = read_config(run_settings, {"data": [{"prompt": "x", "image": tmp_path / "a.png"}]})
    identities = []
    for seed in (0, 0, 1):
        (tmp_path / "a.png").write_bytes(tiny.picture(seed))
        identities.append(read_inputs(config).identity)
    assert identities[0] == identities[1] != identities[2]
