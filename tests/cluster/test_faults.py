"""Real runs on Ray, as commands, in which processes are killed and frozen."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from rollwright.runs.logs import Logs
from tests import tiny
from tests.conftest import rows_of

pytestmark = pytest.mark.cluster

STEPS = 60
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
partial = true
filter = "watch.py:keep"
"""
NODES = """
import time
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=2, object_store_memory=10**8, include_dashboard=False)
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
    segment = group.rollouts[0].segments[0]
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

    def start(*command, steps=1000, family="qwen3_moe", **variables):
        (tmp_path / "run.toml").write_text(CONFIG.format(steps=steps, model=folder_of(family)))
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
def two_nodes(launch, tmp_path):
    """A cluster of two nodes on loopback, each with room for two of a run's processes."""
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    (tmp_path / "nodes.py").write_text(NODES)
    said = launch("nodes", **variables).stdout
    return next(line.split()[1] for line in said if line.startswith("address ")), variables


def lives(out, name):
    """The process and the node of each start of an actor."""
    log = out / "logs" / f"{name}.log"
    return re.findall(r"Process (\d+) on node (\w+)", log.read_text()) if log.exists() else []


def test_a_run_on_two_nodes_outlives_a_killed_engine_a_frozen_one_and_a_killed_rank(launch, two_nodes, tmp_path):
    (address, variables), out = two_nodes, tmp_path / "run"
    flags = "--cluster.learners", "2", "--cluster.engines", "2", "--cluster.colocate", "false", "--cluster.scorers", "1"
    run = launch("rollwright", "train", "run.toml", *flags, "--cluster.address", address, steps=STEPS, **variables)

    def metrics():
        return list(Logs(out).read("metrics"))

    def strike(name, number):
        os.kill(int(lives(out, name)[-1][0]), number)

    def has_all_engines_after(restarts):
        return any((row["engine/restarts"], row["engine/up"]) == (restarts, 2) for row in metrics()[-1:])

    wait_for(metrics, run)
    names = "learner-0", "learner-1", "engine-0", "engine-1"
    assert len({lives(out, name)[0][1] for name in names}) == 2
    strike("engine-0", signal.SIGKILL)
    wait_for(lambda: has_all_engines_after(1), run)
    strike("engine-1", signal.SIGSTOP)
    wait_for(lambda: has_all_engines_after(2), run)
    wait_for(lambda: len(metrics()) % 3 == 1, run)
    strike("learner-1", signal.SIGKILL)
    (tmp_path / "slow").unlink()
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output
    assert "learner-1 has died" in output

    assert [row["step"] for row in metrics()] == list(range(1, STEPS + 1))
    assert max(row["mismatch/max_abs"] for row in metrics()) < 5e-4
    assert sum(row["reward/failures"] for row in metrics()) == 0
    ledger = list(Logs(out).read("ledger"))
    assert len({row["group_id"] for row in ledger}) == len(ledger)
    for row in metrics():
        terms = {name.removeprefix("groups/"): count for name, count in row.items() if name.startswith("groups/")}
        ended = Counter(each["fate"] for each in ledger if each["step"] <= row["step"])
        assert terms.pop("drawn") == sum(terms.values())
        assert ended == +Counter({name: terms[name] for name in ("trained", "filtered", "failed", "expired")})
    started = {int(pid) for name in (*names, "scorer-0") for pid, _ in lives(out, name)}
    wait_for(lambda: not started & {each.pid for each in marked(str(tmp_path))}, seconds=10)
    assert not (out / ".weights").exists()

    watched = rows_of(tmp_path / "watched.jsonl")
    assert all(row["nodes"] for row in watched)  # what lies in the driver's own memory is on no node
    assert max(row["pieces"] for row in watched) > 1
    assert max(row["held"] for row in watched) < 16 * STEPS / 2  # each step trains 16 rollouts, so a leak passes it


def test_a_private_ray_stays_on_loopback_and_goes_with_its_killed_launcher(launch, tmp_path):
    (tmp_path / "image.png").write_bytes(tiny.picture(0))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "<image>?", "images": ["image.png"]}\n' * 50)
    command = "rollwright", "train", "run.toml", "--cluster.learners", "1"
    run = launch(*command, family="qwen3_5_moe", RAY_ADDRESS="127.0.0.1:1")
    assert wait_for(lambda: list(Logs(tmp_path / "run").read("metrics")), run)[0]["mismatch/max_abs"] < 5e-4
    listening = [
        each for process in marked(str(tmp_path)) for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
    run.kill()
    wait_for(lambda: not marked(str(tmp_path)), seconds=10)
    assert {row["inputs"] for row in rows_of(tmp_path / "watched.jsonl")} == {"DeferredInputs"}
