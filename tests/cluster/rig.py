"""Runs on Ray as commands, and the means to find their processes and to check their books."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from rollwright.runs.logs import Logs

CONFIG = """
out = "run"
steps = {steps}
model = {{ name = "{model}", device = "cpu" }}
data = "rows.jsonl"
reward = "reward.py:score"
optim.lr = 1e-3
checkpoint.every = 3
engine = {{ health_interval = 0.2, health_timeout = 4, health_first_wait = 0, health_misses = 2 }}

[rollout]
prompts_per_step = 4
samples_per_prompt = 4
max_new_tokens = 16
oversample = 1.0
synchronous_steps = 0
partial = true
filter = "watch.py:keep"
"""
NODES = """
import sys, time
from ray.cluster_utils import Cluster

cluster = Cluster()
for cpus in sys.argv[1:]:
    cluster.add_node(num_cpus=int(cpus), object_store_memory=10**8, include_dashboard=False)
print("address", cluster.address, flush=True)
time.sleep(900)
"""
REWARD = """
import pathlib, time

def score(response):
    time.sleep(0.2 * pathlib.Path({slow!r}).exists())
    return sum(letter in "aeiou" for letter in response)
"""
WATCH = """
import json, ray

def keep(group):
    if (segment := group.rollouts[0].segments[0]).routes is None:
        return True
    keys = [piece.key for piece in segment.routes.pieces]
    seen = {
        "nodes": [each["node_ids"] for each in ray.experimental.get_object_locations(keys[:1]).values()][0],
        "pieces": len(keys),
        "held": len(ray._private.worker.global_worker.core_worker.get_all_reference_counts()),
        "inputs": segment.pixels and type(segment.pixels.inputs).__name__,
    }
    with open("watched.jsonl", "a") as file:
        print(json.dumps(seen), file=file)
    return True
"""
"""A filter runs on the driver, and so can tell what that holds."""


def wait_for(condition, run=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        assert run is None or run.poll() is None, run.stdout.read()
        time.sleep(0.1)
    return found


def marked(mark):
    """The live processes that carry this test's mark in their environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("ROLLWRIGHT_TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture
def launch(tmp_path, folder_of):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "{n}+1=?"}}\n' for n in range(50)))
    (tmp_path / "reward.py").write_text(REWARD.format(slow=str(tmp_path / "slow")))
    (tmp_path / "watch.py").write_text(WATCH)
    (tmp_path / "slow").touch()
    started = []

    def start(*command, steps=1000, family="qwen3_moe", model=None, **variables):
        (tmp_path / "run.toml").write_text(CONFIG.format(steps=steps, model=model or folder_of(family)))
        variables = os.environ | {"ROLLWRIGHT_TEST_MARK": str(tmp_path), "OMP_NUM_THREADS": "1"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([sys.executable, "-m", *command], cwd=tmp_path, env=variables, **pipes))
        return started[-1]

    yield start
    for each in started:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(each.pid).children(recursive=True) if each.poll() is None else ():
                child.kill()
        each.kill()
        each.wait()


@pytest.fixture
def nodes(launch, tmp_path):
    """Starts a cluster on loopback, given how many of a run's processes each node has room for."""
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_health_check_period_ms": "1000",
    }
    (tmp_path / "nodes.py").write_text(NODES)

    def start(*rooms):
        said = launch("nodes", *map(str, rooms), **variables).stdout
        return next(line.split()[1] for line in said if line.startswith("address ")), variables

    return start


def lives(out, name):
    """The process and the node of each start of an actor."""
    log = out / "logs" / f"{name}.log"
    return re.findall(r"Process (\d+) on node (\w+)", log.read_text()) if log.exists() else []


def metrics(out):
    return list(Logs(out).read("metrics"))


def strike(out, name, number):
    os.kill(int(lives(out, name)[-1][0]), number)


def has_two_engines_after(out, restarts):
    return any((row["engine/restarts"], row["engine/up"]) == (restarts, 2) for row in metrics(out)[-1:])


def check_books(out, steps, *, lost_node=False):
    """Every step is there once, sampler and learner agreed in it, and the ledger has each group that ended."""
    rows, ledger = metrics(out), list(Logs(out).read("ledger"))
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    unmeasured = [row for row in rows if "mismatch/max_abs" not in row]  # no engine was left to probe
    assert [row["engine/up"] for row in unmeasured] in ([], [0] * lost_node)
    assert max(row["mismatch/max_abs"] for row in rows if row not in unmeasured) < 5e-4
    assert sum(row["reward/failures"] for row in rows) == 0
    assert len({row["group_id"] for row in ledger}) == len(ledger)
    for row in rows:
        terms = {name.removeprefix("groups/"): count for name, count in row.items() if name.startswith("groups/")}
        ended = Counter(each["fate"] for each in ledger if each["step"] <= row["step"])
        assert terms.pop("drawn") == sum(terms.values())
        assert ended == +Counter({name: terms[name] for name in ("trained", "filtered", "failed", "expired")})
    assert not (out / ".weights").exists()


def check_all_gone(out, *names):
    started = {int(pid) for name in names for pid, _ in lives(out, name)}
    wait_for(lambda: not started & {each.pid for each in marked(str(out.parent))}, seconds=10)
