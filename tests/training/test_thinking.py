"""The default length of a model that thinks, and what a run says of it."""

import json

import pytest

import rollwright
from rollwright.config import read_config
from rollwright.inputs.reading import read_inputs
from tests import tiny
from tests.agents.rig import add
from tests.conftest import rows_of

THINKS = tiny.TEMPLATE.replace("{{ opening }}", "{{ '<think></think>' if enable_thinking is false }}")
OFF = {"model.chat_template_kwargs": {"enable_thinking": False}}
FLAG = """--model.chat-template-kwargs '{"enable_thinking": false}'"""


@pytest.fixture
def thinker(run_settings):
    model = run_settings["model"] | {"chat_template": THINKS}
    return run_settings | {"model": model, "steps": 1, "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2}}


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, 4096),
        ({"agent.tools": [add], "data": ["a"]}, 4096),
        (OFF, 512),
        ({"data.raw": True}, 512),
        ({"rollout.max_new_tokens": 512}, 512),
    ],
)
def test_the_default_length_can_hold_thought(thinker, changes, limit, monkeypatch):
    monkeypatch.setattr("rollwright.inputs.reading._check_tools", lambda *_: None)  # the tiny context has no room
    assert read_inputs(read_config(thinker, changes)).config.rollout.max_new_tokens == limit


def test_a_run_and_its_model_keep_the_default_that_it_began_with(thinker, tmp_path, monkeypatch, capsys):
    def evaluated(name, **settings):
        rollwright.evaluate(thinker, data=["a"], save=tmp_path / name, **settings)
        return rows_of(tmp_path / name)[0]["max_length"]

    with monkeypatch.context() as earlier_version:
        earlier_version.setattr("rollwright.inputs.thinking.MAX_NEW_TOKENS_TO_THINK", 512)
        rollwright.train(thinker)
    result = rollwright.train(thinker, steps=2)
    assert rows_of(result.out / "rollouts/train_rollout_2.jsonl")[0]["max_length"] == 512
    assert (evaluated("trained", model=str(result.model_path)), evaluated("untrained")) == (512, 4096)
    capsys.readouterr()
    rollwright.train(thinker, fresh=True)
    assert json.loads((result.out / "run.json").read_text())["defaults"]["rollout.max_new_tokens"] == 4096
    said = "".join(capsys.readouterr())
    assert "thinks before it answers, and has 4,096 tokens" in said
    assert FLAG in said


def test_a_first_batch_that_is_cut_off_is_reported_at_once_with_the_way_to_turn_thinking_off(thinker, capsys):
    rollwright.train(thinker, rollout={"max_new_tokens": 2})
    assert FLAG in "".join(capsys.readouterr()).partition("100% of the rollouts are cut off")[2]
