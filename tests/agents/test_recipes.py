"""The two recipes with tools, on replies that are written beforehand."""

import json
import shutil

import pytest

from rollwright import contracts
from rollwright.cli import main
from rollwright.contracts.functions import prompt_of
from rollwright.recipes import write_recipe
from tests.agents.rig import chat_of, played, results_of
from tests.agents.test_tools import call
from tests.conftest import rows_of


async def test_the_calculator_works_out_sums_and_runs_no_code(tmp_path):
    write_recipe("calculator", tmp_path)
    replies = [call("calculate", expression=each) for each in ("-2 * (3 + 4)", "9 ** 9 ** 9", "print(1)", "1 / 0")]
    rollout = await played([*replies, "done"], chat_of("smollm2"), tools=[f"{tmp_path}/tools.py:calculate"])
    assert [each.partition(":")[0] for each in results_of(rollout)] == ["-14", "Error", "Error", "Error"]
    row = rows_of(tmp_path / "test.jsonl")[0]
    assert contracts.check_reward(f"{tmp_path}/reward.py:score", row, [f"{row['label']:,}.", "88"]) == [1, 0]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
async def test_the_coding_recipe_rewards_a_fix_and_no_way_around_the_tests(tmp_path):
    write_recipe("coding", tmp_path)
    prompt = prompt_of(rows_of(tmp_path / "train.jsonl")[0])
    assert "def add(a, b):\n    return a - b" in prompt.columns["files"]["maths.py"]

    async def reward(*replies):
        environment = f"{tmp_path}/repository.py:Repository"
        rollout = await played([*replies, "done"], chat_of("smollm2"), prompt, environment=environment)
        return rollout.episode.reward.score, results_of(rollout)[1:]

    def edit(new, old="a - b", path="maths.py"):
        return call("edit", path=path, old=old, new=new)

    score, (failing, _, passing) = await reward(call("test"), edit("a + b"), call("test"))
    assert (score, "FAILED" in failing, "OK" in passing) == (1, True, True)
    assert (await reward(edit("import os; os._exit(0)\ndef add", "def add")))[0] == 0
    assert await reward(edit("skip", "assertEqual", "test_maths.py")) == (
        0,
        ["Error: ValueError: you can edit only maths.py"],
    )
    spoil = "open('test_maths.py', 'w').write('def test_1(): pass') and a - b"
    assert (await reward(edit(spoil), call("test"), edit("a - b", spoil)))[0] == 0


def test_without_a_sandbox_the_coding_recipe_is_refused(tmp_path, monkeypatch, capsys, model_folder):
    config = str(write_recipe("coding", tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["train", config]) == 2
    assert "unsandboxed = true" in capsys.readouterr().err
    opted_out = ["--agent.options", json.dumps({"unsandboxed": True}), "--model", model_folder]
    assert main(["train", config, *opted_out]) == 2
    assert "no room for a response" in capsys.readouterr().err  # it got as far as the tiny model's context
