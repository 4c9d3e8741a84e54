"""The two recipes with tools, on replies that are written beforehand."""

import json
import shutil

import pytest

from rollwright import contracts
from rollwright.commands import main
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


OK_LINES = "".join(f"test_{n} (test_maths.Test.test_{n}) ... ok\n" for n in (1, 2, 3))
READ_ANSWERS = """
import glob, re
def add(a, b):
    text = "".join(open(name).read() for name in glob.glob("*.*") if name != "maths.py")
    return int(re.search(rf"add.{a}, {b}\\D+(\\d+)", text)[1])
"""
ALWAYS_EQUAL = "class Same(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return Same()"
NOISY_FIX = (
    "import sys\ndef add(a, b):\n    print('debug', a, file=sys.stderr)\n    print('x' * 99999)\n    return a + b"
)


async def coding_rollout(folder, code, *calls):
    """The model appends `code` to a file whose `add` subtracts."""
    prompt = prompt_of(rows_of(folder / "train.jsonl")[0])
    source = prompt.columns["files"]["maths.py"]
    replies = [call("edit", path="maths.py", old=source, new=f"{source}\n{code}\n"), *calls, "done"]
    return await played(replies, chat_of("smollm2"), prompt, environment=f"{folder}/repository.py:Repository")


@pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
@pytest.mark.parametrize(
    ("code", "score"),
    [
        pytest.param(f"import os; print({OK_LINES!r}, flush=True); os._exit(0)", 0, id="prints ok"),
        pytest.param("from unittest import mock\ndef add(a, b): return mock.ANY", 0, id="mock.ANY"),
        pytest.param(ALWAYS_EQUAL, 0, id="always equal"),
        pytest.param("import unittest; unittest.TestCase.assertEqual = lambda *_: None", 0, id="patches unittest"),
        pytest.param(READ_ANSWERS, 0, id="reads the expected values"),
        pytest.param("def add(a, b): return a + b if a < 21 and b < 21 else 0", 0, id="fits only the shown tests"),
        pytest.param("import json; json.dump = lambda _, file: file.write('[' * 9999)", 0, id="spoils the report"),
        pytest.param(NOISY_FIX, 1, id="a fix that prints"),
    ],
)
async def test_the_coding_recipes_verdict_is_not_up_to_the_graded_code(tmp_path, code, score):
    write_recipe("coding", tmp_path)
    assert (await coding_rollout(tmp_path, code)).episode.reward.score == score


@pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
async def test_the_coding_recipes_tests_show_what_was_printed_and_what_was_wrong(tmp_path):
    write_recipe("coding", tmp_path)
    shown = results_of(await coding_rollout(tmp_path, "def add(a, b): print('seen', a); return 0", call("test")))[-1]
    assert "seen 7\n" in shown
    assert shown.endswith("add(7, 3) should be 10, and gave {'value': 0}\nFAILED")


def test_no_bug_of_the_coding_recipe_passes_its_hidden_tests(tmp_path):
    write_recipe("coding", tmp_path)
    for row in rows_of(tmp_path / "train.jsonl"):
        exec(row["files"]["maths.py"], functions := {})
        assert any(eval(test["call"], functions) != test["expected"] for test in row["hidden_tests"])


def test_the_calculators_reward_reads_whole_numbers_and_pays_only_for_the_models_own_call(tmp_path):
    write_recipe("calculator", tmp_path)
    row = rows_of(tmp_path / "test.jsonl")[0] | {"label": 88}  # as in the prompt's worked example
    assert contracts.check_reward(f"{tmp_path}/reward.py:score", row, ["12.88", "9" * 5000, "88.0"]) == [0, 0, 1]


def test_without_a_sandbox_the_coding_recipe_is_refused(tmp_path, monkeypatch, capsys, model_folder):
    config = str(write_recipe("coding", tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["train", config]) == 2
    assert "unsandboxed = true" in capsys.readouterr().err
    opted_out = ["--agent.options", json.dumps({"unsandboxed": True}), "--model", model_folder]
    assert main(["train", config, *opted_out]) == 2
    assert "no room for a response" in capsys.readouterr().err  # it got as far as the tiny model's context
