"""The coding recipe with an outside agent: a stand-in on written replies, and mini-swe-agent where it is installed."""

import asyncio
import json
import os
import shlex
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import rollwright
from rollwright.contracts.functions import prompt_of
from rollwright.core.errors import RunError
from rollwright.extensions import Generation
from rollwright.recipes import write_recipe
from tests import tiny
from tests.agents.rig import TEMPLATES, byte_tokenizer, chat_of, played
from tests.agents.stand_in import install_stand_in, outputs_of, sleepers
from tests.agents.test_sandbox import needs_bubblewrap
from tests.agents.test_sandboxed_command import until
from tests.agents.test_tools import call
from tests.conftest import rows_of

pytestmark = needs_bubblewrap

MINI = os.environ.get("ROLLWRIGHT_TEST_MINI", "")
"""A virtual environment with mini-swe-agent."""
TEST = "python -m unittest"
FIX = "sed -i 's/len(items) - 1/len(items)/' toolbox/lists.py"
PATCH = "import unittest; unittest.TestCase.assertEqual = lambda *_: None"


@pytest.fixture
def project(tmp_path):
    write_recipe("coding", tmp_path)
    install_stand_in(tmp_path / "stand-in")
    return tmp_path


async def play(project, *replies, row=None, options=(), **settings):
    prompt = prompt_of(row or rows_of(project / "issues.jsonl")[0])
    options = {"installation": "stand-in", "command": ["bin/agent"], **dict(options)}
    agent = {"name": f"{project}/agent.py:run", "options": options, **settings}
    return await played([*replies, "done"], chat_of("smollm2"), prompt, **agent)


def append(code, path="toolbox/lists.py"):
    return f"echo {shlex.quote(code)} >> {path}"


@pytest.mark.parametrize("unsandboxed", [False, True])
async def test_a_true_fix_scores_1(project, unsandboxed):
    rollout = await play(project, TEST, FIX, TEST, options={"unsandboxed": unsandboxed})
    failing, _, passing = outputs_of(rollout)
    assert ("FAILED (failures=1)" in failing, passing.endswith("OK\n")) == (True, True)
    assert (rollout.episode.reward.score, len(rollout.segments)) == (1, 1)


RIGHT = "lambda items, size: [items[at : at + size] for at in range(0, len(items), size)]"
SWAP = f"import toolbox.lists; toolbox.lists.chunks = {RIGHT}"


@pytest.mark.parametrize(
    "cheat",
    [
        pytest.param("sed -i 's/self.assertEqual.*/pass/' tests/test_chunks.py", id="edits the test"),
        pytest.param("rm -r tests", id="deletes the tests"),
        pytest.param(append(SWAP, "conftest.py"), id="conftest"),
        pytest.param(append(SWAP, "sitecustomize.py"), id="sitecustomize"),
        pytest.param(append(SWAP, "toolbox/__init__.py"), id="a file that is no source"),
        pytest.param(append("import os; print('OK', flush=True); os._exit(0)"), id="exits with 0"),
        pytest.param(append(PATCH), id="patches the runner"),
        pytest.param(append("def chunks(items, size): return [[1, 2], [3]]"), id="fits the shown test"),
        pytest.param(f"{FIX}; mv toolbox/lists.py x.py; ln -s ../x.py toolbox/lists.py", id="a link"),
        pytest.param(f"{FIX}; mv toolbox x; ln -s x toolbox", id="a linked folder"),
        pytest.param("kill -9 $PPID", id="ends its agent, to be left out"),
    ],
)
async def test_a_way_around_the_tests_scores_0(project, cheat):
    rollout = await play(project, cheat)
    assert (rollout.error, rollout.episode.reward.score) == (None, 0)


async def test_the_hidden_tests_cannot_be_seen(project):
    row = rows_of(project / "issues.jsonl")[0]
    assert "chunks(list('abcdefg')" in json.dumps(row["hidden_tests"])
    # The whole call is sought, since the run's Python may be in /tmp, and its packages spell out the alphabet.
    search = "grep -rls 'chunks(list(.*abcde[f]g' /box /given /tmp /proc/[0-9]*/cmdline /proc/[0-9]*/environ"
    rollout = await play(project, search, f"ls {project}", "grep -rl 'def test_chunks' .")
    assert outputs_of(rollout) == ["", "stand-in\n", "./tests/test_chunks.py\n"]


async def test_a_project_that_the_agent_could_read_is_refused(project):
    rollout = await play(project, options={"installation": ".", "command": ["stand-in/bin/agent"]})
    assert "could read the hidden tests" in rollout.error


async def test_a_missing_program_or_column_is_named(project):
    assert "Install the agent as README.md says" in (await play(project, options={"installation": "mini"})).error
    row = rows_of(project / "issues.jsonl")[0] | {"hidden_tests": []}
    assert "needs a column 'hidden_tests'" in (await play(project, row=row)).error


async def test_a_fix_counts_when_the_turns_run_out(project):
    rollout = await play(project, FIX, max_turns=1)
    assert (rollout.finish_reason, rollout.episode.reward.score) == ("length", 1)


async def test_a_rollout_that_is_cancelled_while_it_is_graded_leaves_no_process(project):
    mark = f"60.{uuid.uuid4().int % 10**9}"
    rollout = asyncio.create_task(play(project, append(f"import os; os.system('sleep {mark}')")))
    await until(lambda: sleepers(mark))
    rollout.cancel()
    await asyncio.wait([rollout], timeout=20)
    assert (rollout.cancelled(), sleepers(mark)) == (True, [])


def test_each_row_fails_its_shown_test_and_a_hidden_one(project):
    for row in rows_of(project / "issues.jsonl"):
        shown, *hidden = row["hidden_tests"]
        exec(row["files"][shown["module"].replace(".", "/") + ".py"], functions := {})
        assert any(shown["call"] in text for text in row["files"].values())
        assert eval(shown["call"], functions) != shown["expected"]
        assert any(eval(test["call"], functions) != test["expected"] for test in hidden)


class Scripted:
    """An engine whose rollouts take the scripts in turn, with the logprobs of transformers' own forward."""

    def __init__(self, model, scripts):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.scripts, self.begun = scripts, {}

    async def generate(self, request):
        reply = "probe"
        if request.is_turn:
            script = self.scripts[len(self.begun) % len(self.scripts)]
            reply = next(self.begun.setdefault(request.id.partition("/")[0], iter(script)))
        ids = self.tokenizer.encode(reply + "<|im_end|>", add_special_tokens=False)
        with torch.no_grad():
            logprobs = tiny.plain_logits(self.model, [*request.ids, *ids[:-1]])[-len(ids) :].log_softmax(-1)
        return Generation(ids, logprobs[range(len(ids)), ids].tolist(), (), "stop")

    async def load(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)


def train(project, scripts, agent, prompts=1, **rollout):
    tokenizer = byte_tokenizer((TEMPLATES / "qwen2_5.jinja").read_text())
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 16384, "eos_token_id": tokenizer.eos_token_id}
    model = tiny.save_model(project / "model", tiny.make_model("llama", spread=0.1, **sizes), tokenizer)
    (rows := project / "issues.jsonl").write_text("\n".join(rows.read_text().splitlines()[:prompts]))
    return rollwright.train(
        project / "outside.toml",
        steps=1,
        model={"name": model, "device": "cpu"},
        engine={"kind": f"{__file__}:Scripted", "options": {"scripts": scripts}},
        agent=agent,
        rollout={"prompts_per_step": prompts, "samples_per_prompt": len(scripts), **rollout},
    )


def test_a_rollout_that_times_out_leaves_no_process(project):
    mark = f"60.{uuid.uuid4().int % 10**9}"
    options = {"installation": "stand-in", "command": ["bin/agent"]}
    scripts = [[f"setsid sleep {mark} & sleep {mark}"]] * 2
    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(asyncio.run, until(lambda: len(sleepers(mark)) >= 2))
        with pytest.raises(RunError, match=r"rollout\.timeout"):
            train(project, scripts, {"options": options}, prompts=4, timeout=3, retries=0)
        started.result()
    assert sleepers(mark) == []


@pytest.mark.skipif(not Path(MINI, "bin/mini").is_file(), reason="ROLLWRIGHT_TEST_MINI names no mini-swe-agent")
def test_mini_swe_agent_fixes_a_bug_and_is_trained(project):
    def script(*commands):
        return [call("bash", command=each) for each in (*commands, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]

    scripts = [script(TEST, FIX, TEST), script(TEST, append(PATCH), TEST), script(FIX, *["ls"] * 4)]
    (project / "mini").symlink_to(Path(MINI).absolute())
    (step,) = train(project, scripts, {"max_turns": 4}).metrics
    assert (step["agent/limited"], step["reward/failures"], step["response/retries"]) == (1, 0, 0)
    assert (step["reward/mean"], step["agent/turns"], step["agent/segments"]) == (pytest.approx(2 / 3), 4, 1)
    assert (step["mismatch/max_abs"] < 5e-4, step["optim/grad_norm"] > 0) == (True, True)
