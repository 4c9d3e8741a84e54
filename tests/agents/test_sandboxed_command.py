"""An outside program in the sandbox: what it reaches, what comes back, and that it ends with its rollout."""

import asyncio
import socket
import uuid

import psutil
import pytest

from rollwright import InputError
from rollwright.contracts.agents import scripted
from rollwright.extensions import Sandbox
from tests.agents.rig import chat_of, played
from tests.agents.stand_in import install_stand_in, outputs_of, sleepers
from tests.agents.test_sandbox import needs_bubblewrap

pytestmark = needs_bubblewrap


@pytest.fixture
def program(tmp_path):
    return install_stand_in(tmp_path / "installed")


@pytest.fixture
def mark():
    """A time to sleep for that no other process has."""
    return f"60.{uuid.uuid4().int % 10**9}"


async def run(program, replies, limits=(), settings=(), **options):
    """Return the rollout, and the program's result."""
    sandbox, results = Sandbox(**{"seconds": 60, "readable": [program.parents[1]], **dict(limits)}), [None]

    async def agent(prompt, policy):
        results.append(await policy.run_in_sandbox(sandbox, [program], stdin="Go.", **options))

    return await played(replies, chat_of("smollm2"), name=agent, **dict(settings)), results[-1]


async def until(condition, seconds=50):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("unsandboxed", [False, True])
async def test_a_program_reaches_the_endpoint_and_only_without_a_sandbox_another_server(program, unsandboxed):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        connect = f'python -S -c "import socket; socket.create_connection({ours.getsockname()!r})"'
        rollout, ran = await run(program, [connect, "done"], {"unsandboxed": unsandboxed})
    assert (ran.status, len(rollout.segments), rollout.episode.counts["turns"]) == (0, 1, 2)
    assert ("ConnectionRefusedError" in outputs_of(rollout)[0]) is not unsandboxed


async def test_a_program_gets_named_variables_an_empty_home_and_its_installation_read_only(program, monkeypatch):
    monkeypatch.setenv("A_SECRET", "value")
    (beside := program.parents[2] / "beside").write_text("text")
    replies = ['echo "$A_SECRET,$NAMED,$OWN"; touch ~/own; ls', f"touch {program}", f"cat {beside}", "done"]
    rollout, _ = await run(program, replies, settings={"env": ["NAMED=a"]}, env={"OWN": "b"}, files={"given": ""})
    seen, written, read = outputs_of(rollout)
    assert (seen, "Read-only" in written, "No such file" in read) == (",a,b\ngiven\n", True, True)


async def test_only_regular_files_are_collected_and_no_link_is_followed(program, tmp_path):
    (tmp_path / "ours").write_text("private")
    make = f"echo new > pkg/a; rm gone; ln -s {tmp_path}/ours link; ln -s {tmp_path} via; mkfifo pipe; touch unasked"
    sparse = "truncate -s 700K fits too_much"
    names = ["pkg/a", "kept", "gone", "link", "via/ours", "pipe", "pkg", "kept/below", "fits", "too_much"]
    files = {"pkg/a": "old", "kept": b"\xff", "gone": ""}
    _, ran = await run(program, [make, sparse, "done"], {"disk_mb": 1}, files=files, collect=names)
    assert ran.files == {"pkg/a": b"new\n", "kept": b"\xff", "fits": bytes(700 << 10)}


async def test_the_wait_for_the_model_is_not_the_programs_time_and_a_late_program_keeps_its_files(program, mark):
    replies = scripted(chat_of("smollm2"), [f"echo work > a; setsid sleep {mark} & sleep {mark}"])

    async def slow(request):
        await asyncio.sleep(2.2)
        return await replies(request)

    _, ran = await run(program, slow, {"seconds": 2}, collect=["a"])
    assert (ran.limit, ran.files, sleepers(mark)) == ("time", {"a": b"work\n"}, [])


async def test_what_a_program_leaves_running_ends_with_it(program, mark):
    rollout, ran = await run(program, [f"setsid sleep {mark} > /dev/null 2>&1 & sleep 0.1; echo begun", "done"])
    assert (outputs_of(rollout), ran.status) == (["begun\n"], 0)
    await until(lambda: not sleepers(mark), seconds=5)


async def test_a_cancelled_rollout_leaves_no_process_and_no_open_file(program, mark):
    await run(program, ["done"])  # which opens what a process keeps for good
    before = psutil.Process().num_fds()
    rollout = asyncio.create_task(run(program, [f"setsid sleep {mark} & sleep {mark}"]))
    await until(lambda: len(sleepers(mark)) == 2)
    rollout.cancel()
    await asyncio.wait([rollout], timeout=30)
    assert (rollout.cancelled(), sleepers(mark)) == (True, [])
    await until(lambda: psutil.Process().num_fds() <= before)


async def test_a_program_that_cannot_start_fails_the_rollout_with_the_cause(program):
    rollout, _ = await run(program, ["done"], {"readable": []})
    assert f"Cannot run {program}: No such file or directory" in rollout.error


@pytest.mark.parametrize(("collect", "message"), [("a.py", "a list of paths"), (["../a.py"], "leads out")])
async def test_paths_that_cannot_be_collected_are_refused(program, collect, message):
    assert message in (await run(program, ["done"], collect=collect))[0].error


def test_a_readable_link_is_seen_by_both_its_names(program, tmp_path):
    (link := tmp_path / "link").symlink_to(program.parents[1])
    assert Sandbox(readable=[link]).run(["cmp", f"{link}/bin/agent", str(program)]).status == 0


def test_a_readable_virtual_environment_brings_its_python(tmp_path):
    (python := tmp_path / "base/bin/python3").parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\necho base")
    python.chmod(0o755)
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/pyvenv.cfg").touch()
    (tmp_path / "venv/bin/python").symlink_to(python)
    assert Sandbox(readable=[tmp_path / "venv"]).run([f"{tmp_path}/venv/bin/python"]).output == "base\n"


@pytest.mark.parametrize(
    ("readable", "message"), [("/usr", "a list of paths"), (["missing"], "does not exist"), (["/"], "has its own /")]
)
def test_paths_that_cannot_be_shown_are_refused(readable, message):
    with pytest.raises(InputError, match=message):
        Sandbox(readable=readable)
