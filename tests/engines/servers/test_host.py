import asyncio
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rollwright.engines.servers.host import Host

# A server with a worker that has left its session and lost its parent, as a daemon's does.
SERVER = """
import os, subprocess, sys, time
worker = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
subprocess.run([sys.executable, "-c", worker])
print(os.getpid(), os.getppid(), os.environ.get("CUDA_VISIBLE_DEVICES", 0))
time.sleep(600)
"""
RUN = """
import asyncio, pathlib, sys, time
from rollwright.engines.servers.host import Host
host = Host()
asyncio.run(host.spawn([sys.executable, "-c", sys.argv[1]], {}, pathlib.Path(sys.argv[2])))
time.sleep(600)
"""


def eventually(find, seconds):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def started(log):
    """The worker, the server and its supervisor, and the server's GPUs. The log shows them while the server lives."""
    *pids, gpus = eventually(lambda: log.exists() and len(words := log.read_text().split()) == 4 and words, 30)
    return [psutil.Process(int(pid)) for pid in pids], gpus


def are_gone(processes):
    try:
        return all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
    except psutil.NoSuchProcess:
        return False


def test_servers_end_when_the_run_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", RUN, SERVER, tmp_path / "log"]) as run:
        try:
            processes, _ = started(tmp_path / "log")
        finally:
            run.kill()
    assert eventually(lambda: are_gone(processes), 10)


async def test_a_kill_ends_frozen_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    await (host := Host()).spawn([sys.executable, "-c", SERVER], {"CUDA_VISIBLE_DEVICES": "6,7"}, tmp_path / "log")
    processes, gpus = started(tmp_path / "log")
    for each in processes:
        each.send_signal(signal.SIGSTOP)
    assert host.is_running()
    await host.kill()
    assert are_gone(processes)
    assert not host.is_running()
    assert gpus == "6,7"


@pytest.mark.parametrize("victim", ["server", "supervisor"])
async def test_a_death_is_noticed_and_leaves_no_server(tmp_path, victim):
    await (host := Host()).spawn([sys.executable, "-c", SERVER], {}, tmp_path / "log")
    (worker, server, supervisor), _ = started(tmp_path / "log")
    {"server": server, "supervisor": supervisor}[victim].kill()
    async with asyncio.timeout(10):
        while host.is_running():
            await asyncio.sleep(0.02)
    await host.kill()
    if victim == "supervisor":  # nothing is left that knows of a worker in another session
        worker.kill()
    assert eventually(lambda: are_gone([worker, server, supervisor]), 10)
