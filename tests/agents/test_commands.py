"""What a command is given, and what is kept of its output."""

import json
import sys
from pathlib import Path

import pytest

from rollwright import InputError
from rollwright.agents.config import AgentConfig
from rollwright.agents.programs import load_program
from tests.agents.rig import add, played

ASK = """
import os, urllib.request as r
key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
r.urlopen(r.Request(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"input": "?"}', key))
"""


async def output_of(code, env=None, settings=()):
    async def agent(prompt, policy):
        await policy.chat(prompt.messages)
        return await policy.run_command([sys.executable, "-c", code], env=env)

    return (await played(["a"], name=agent, **dict(settings))).response


async def test_a_command_gets_none_of_the_users_secrets_and_still_finds_its_packages(monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "HTTPS_PROXY", "LC_SMUGGLED", "ANY_NAME"):
        monkeypatch.setenv(name, "made-up-secret")
    (tmp_path / "mine.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    seen = tmp_path / "seen.json"
    code = f"{ASK}\nimport json, mine, psutil\njson.dump(dict(os.environ), open({str(seen)!r}, 'w'))"
    assert (await played(["a"], command=[sys.executable, "-c", code])).error is None
    given = json.loads(seen.read_text())
    assert [name for name, value in given.items() if value == "made-up-secret"] == []
    home = Path(given["HOME"])
    assert (home != Path.home(), home.exists()) == (True, False)


@pytest.mark.parametrize("named", [["PASSED", "SET=a=b"], {"PASSED": "mine", "SET": "a=b"}])
async def test_a_command_gets_the_variables_that_are_named(monkeypatch, named):
    monkeypatch.setenv("PASSED", "mine")
    monkeypatch.setenv("OTHER", "private")
    code = "import os; print(*map(os.getenv, ['PASSED', 'SET', 'OWN', 'OTHER']))"
    assert await output_of(code, {"OWN": "call"}, {"env": named}) == "mine a=b call None\n"


async def test_variables_that_would_not_reach_the_command_are_refused(monkeypatch):
    monkeypatch.delenv("MISSING", raising=False)
    with pytest.raises(InputError, match=r"agent\.env names MISSING, which is not set"):
        await load_program(AgentConfig(command=["true"], env=["MISSING"]))
    with pytest.raises(ValueError, match="OPENAI_API_KEY, which is the chat endpoint's"):
        AgentConfig(command=["true"], env=["OPENAI_API_KEY"])
    with pytest.raises(ValueError, match=r"agent\.env is for agent\.name or agent\.command"):
        AgentConfig(tools=[add], env=["A=1"])


async def test_a_flood_of_output_is_cut_with_a_mark():
    flood = "print('x' * 5_000_000, end='end')"
    output = await output_of(flood)
    assert (output[:27], output[-4:], len(output)) == ("[3,951,427 bytes left out]\n", "xend", 27 + 2**20)
    error = (await played(["a"], command=[sys.executable, "-c", f"{flood}; exit(1)"])).error
    assert ("bytes left out" in error, len(error) < 2500) == (True, True)


async def test_a_command_that_dies_of_its_frameworks_limit_is_truncated_and_not_failed():
    limit = f"{ASK}\nclass MaxTurnsExceeded(Exception): __module__ = 'agents.exceptions'\n"
    rollout = await played(["a"], command=[sys.executable, "-c", limit + "raise MaxTurnsExceeded('10 turns')"])
    assert (rollout.error, rollout.finish_reason) == (None, "length")
    own_fault = limit + "try: raise MaxTurnsExceeded\nfinally: 1 / 0"
    assert "ZeroDivisionError" in (await played(["a"], command=[sys.executable, "-c", own_fault])).error
