import shutil
import socket
import threading

import pytest

from rollwright import InputError
from rollwright.agents import sandbox
from rollwright.extensions import Sandbox
from tests.agents.rig import played, results_of
from tests.agents.test_tools import call

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")


def python(code, **limits):
    return Sandbox(**limits).run(["python", "-c", code])


@needs_bubblewrap
def test_code_gets_its_files_and_input_and_leaves_nothing_for_the_next_run():
    box, files = Sandbox(), {"pkg/a.py": "print(input()); open('left', 'w'); open('/tmp/left', 'w'); exit(3)"}
    assert str(box.run(["python", "pkg/a.py"], files, stdin="typed")) == "typed\n[exit status 3]"
    assert "left" not in box.run(["ls", ".", "/tmp"]).output
    with pytest.raises(ValueError, match="leads out"):
        box.run(["true"], {"../x": ""})


@needs_bubblewrap
def test_code_has_no_network_none_of_our_files_and_none_of_our_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "value")
    (tmp_path / "ours").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        connect = f"import socket; socket.create_connection({ours.getsockname()!r})"
        assert (python(connect, unsandboxed=True).status, "ConnectionRefusedError" in python(connect).output) == (
            0,
            True,
        )
    assert "FileNotFoundError" in python(f"open({str(tmp_path / 'ours')!r})").output
    assert (
        python("import os, sys; print(os.access(sys.prefix, os.W_OK), os.getenv('A_SECRET'))").output == "False None\n"
    )


@needs_bubblewrap
@pytest.mark.parametrize("unsandboxed", [False, True])
def test_time_output_memory_disk_and_processes_are_limited(unsandboxed):
    def ran(code, **limits):
        return python(code, unsandboxed=unsandboxed, **limits)

    assert ran("import os, time; os.close(1); os.close(2); time.sleep(60)", seconds=0.3).limit == "time"
    assert ((flood := ran("while True: print('x' * 99)", output_kb=1)).limit, len(flood.output)) == ("output", 1024)
    assert "MemoryError" in ran("b'x' * 10**9", memory_mb=200).output
    assert "OSError" in ran("open('f', 'wb').write(bytes(3 << 20))", disk_mb=1).output
    family = "import os, time\nfor _ in range(3): os.fork()\nheld = b'x' * 30_000_000; time.sleep(60)"
    assert (ran(family, processes=5).limit, ran(family, memory_mb=150).limit) == ("processes", "memory")


async def test_a_tool_is_not_late_for_waiting_its_turn_in_the_sandbox(monkeypatch):
    monkeypatch.setattr(sandbox, "_CORES", taken := threading.Semaphore(0))

    def echo():
        threading.Timer(1.2, taken.release).start()
        return Sandbox(unsandboxed=True).run(["echo", "ran"]).output

    assert results_of(await played([call("echo"), "done"], tools=[echo], tool_timeout=1)) == ["ran\n"]


def test_without_bubblewrap_it_is_refused_unless_the_user_opts_out(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        with pytest.raises(InputError, match=r"bwrap is not on the PATH.*unsandboxed = true"):
            Sandbox()
        assert python("print(1)", unsandboxed=True).output == "1\n"
    with pytest.raises(InputError, match="true or false"):
        Sandbox(unsandboxed="false")
