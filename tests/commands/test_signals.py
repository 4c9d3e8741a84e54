"""Real processes, stopped and killed. They are forked from one that has done the slow imports."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

import rollwright
from rollwright.commands import main
from rollwright.core.prompts import Prompt
from rollwright.data.order import PromptOrder
from rollwright.learner.learner import LocalLearner
from rollwright.rollout.storage import read_buffer
from rollwright.runs.checkpoints import latest_checkpoint
from tests.conftest import letters, rows_of, small_run
from tests.training.test_resume import outcome

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.commands.preloaded"])
ROWS = 23
CONFIG = """
out = "run"
model = {{ name = "{model}", device = "cpu" }}
data = {{ path = "rows.jsonl", shuffle = false }}
reward = {{ name = "reward.py:score", workers = 1 }}
learner.peak_tflops = 1
optim.lr = 1e-4
log.quiet = true
eval = {{ data = "rows.jsonl", allow_overlap = true, every = 4 }}
checkpoint = {{ every = 2, keep = 1 }}

[rollout]
prompts_per_step = 3
samples_per_prompt = 2
max_new_tokens = 8
oversample = 1.0
synchronous_steps = 0
partial = true
max_staleness = 1
filter = "dapo"
"""
AWAITING_REWARD = "import asyncio\nasync def score(response):\n    return await asyncio.sleep(0.002, len(response) % 5)"
"""It spares each start a worker process."""


@pytest.fixture
def command(tmp_path, model_folder):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "{index}"}}\n' for index in range(ROWS)))
    (tmp_path / "reward.py").write_text("def score(response):\n    return len(response) % 5")
    (tmp_path / "config.toml").write_text(CONFIG.format(model=model_folder))
    return ["train", str(tmp_path / "config.toml")]


def start(command):
    code = f"from rollwright.commands import main; raise SystemExit(main({[*command, '--steps', '1000000']!r}))"
    (process := FORKS.Process(target=exec, args=(code, {}), daemon=True)).start()
    return process


def steps_done(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


def wait_for_step(process, out, step):
    deadline = time.monotonic() + 120
    while steps_done(out) < step:
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish_and_audit(command, out):
    steps = steps_done(out) + 2
    assert main([*command, "--steps", str(steps)]) == 0
    metrics, ledger = rows_of(out / "metrics.jsonl"), rows_of(out / "ledger.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, steps + 1))
    assert [row["step"] for row in rows_of(out / "eval.jsonl")] == [*range(0, steps, 4), steps]
    buffer = read_buffer(out / f"checkpoints/step-{steps}", PromptOrder([[Prompt("row", "text")]], 0, shuffle=False))
    groups = [row["group_id"] for row in ledger] + [draft.id for draft in buffer.groups]
    assert sorted(groups) == list(range(metrics[-1]["groups/drawn"]))
    lines = [int(row["prompt_id"].partition(":")[2]) - 1 for row in ledger if row["fate"] != "expired"]
    waiting = [place % ROWS for place in (*(draft.position for draft in buffer.groups), *buffer.expired)]
    assert Counter(lines + waiting) == Counter(place % ROWS for place in range(buffer.cursor))
    trained = [row["group_id"] for file in out.glob("rollouts/train_*") for row in rows_of(file)]
    assert sorted(trained) == sorted([row["group_id"] for row in ledger if row["fate"] == "trained"] * 2)
    return buffer


def test_twenty_kills_at_random_moments_lose_no_prompt(command, tmp_path):
    (tmp_path / "reward.py").write_text(AWAITING_REWARD)
    rng, out = random.Random(0), tmp_path / "run"
    for kill in range(20):
        process = start(command)
        if kill % 4:  # the others strike during the start, while the run is rolled back
            wait_for_step(process, out, steps_done(out) + 1)
        time.sleep(rng.uniform(0, 0.2))
        assert process.is_alive()
        process.kill()
        process.join()
    assert finish_and_audit(command, out).cursor > 2 * ROWS


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_saves_every_finished_step_and_leaves_no_lock_or_child(command, tmp_path, capfd, number):
    out, command = tmp_path / "run", [*command, "--checkpoint.every", "0"]
    process = start(command)
    try:
        wait_for_step(process, out, 3)
        assert main(command) == 2
        assert "A live run is using" in capfd.readouterr().err
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert children
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=2)[1])
    if number != signal.SIGKILL:
        assert (process.exitcode, latest_checkpoint(out).step) == (130, steps_done(out))
    finish_and_audit(command, out)


@pytest.fixture(scope="module")
def synchronous(tmp_path_factory, model_folder):
    """The settings of a synchronous run, and its result when nothing stops it."""
    settings = small_run(tmp_path_factory.mktemp("unbroken"), model_folder)
    settings |= {"steps": 4, "eval": {"holdout": 0.2, "every": 3}}
    settings["rollout"] |= {"max_new_tokens": 3}
    return settings, rollwright.train(settings)


@pytest.mark.parametrize("calls", [1, 3, 10, 40, 52, "learning"])
def test_a_synchronous_run_stopped_in_any_phase_ends_as_if_unbroken(synchronous, tmp_path, monkeypatch, calls):
    """The reward is called twice for each evaluation, and 16 times for each step."""
    count, update = 0, LocalLearner.update

    async def reward(response):
        nonlocal count
        if (count := count + 1) == calls:
            signal.raise_signal(signal.SIGTERM)
        return letters(response)

    async def signal_and_update(self, batch):
        signal.raise_signal(signal.SIGUSR1)
        return await update(self, batch)

    settings, unbroken = synchronous
    settings = settings | {"reward": reward, "out": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if calls == "learning":
            patch.setattr(LocalLearner, "update", signal_and_update)
        rollwright.train(settings)
    assert latest_checkpoint(settings["out"]).step == steps_done(settings["out"])
    resumed = rollwright.train(settings)
    assert (outcome(resumed.out), resumed.evaluations) == (outcome(unbroken.out), unbroken.evaluations)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
