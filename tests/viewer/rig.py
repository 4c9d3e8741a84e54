"""Run folders written by hand, and a viewer on loopback."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

from rollwright.viewer.access import Access
from rollwright.viewer.run import open_runs
from rollwright.viewer.server import serving


def append(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def begin(folder, **config):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "config": {"steps": 100, **config}}))
    return folder


def rollout(group, sample, **changes):
    return {
        "group_id": group,
        "rollout_id": f"{group}.{sample}",
        "prompt_id": f"data:{group % 2}",
        "prompt": f"question {group % 2}",
        "label": 7,
        "response": f"answer {group}.{sample}",
        "reward": {"score": float(sample)},
        "error": None,
        "finish_reason": "stop",
        "response_ids": [3, 4],
        "logprobs": [-0.1, -2.0],
        "versions": [0, 0],
        "images": [],
    } | changes


def add_step(folder, step, metrics=(), **changes):
    """Two groups of two rollouts, on the same two prompts each time."""
    groups = [2 * step, 2 * step + 1]
    rows = [rollout(group, sample, **changes) for group in groups for sample in range(2)]
    append(folder / f"rollouts/train_rollout_{step}.jsonl", *rows)
    fates = [{"step": step, "group_id": each, "prompt_id": f"data:{each % 2}", "fate": "trained"} for each in groups]
    append(folder / "ledger.jsonl", *fates)
    totals = {"groups/drawn": 2 * step, "groups/trained": 2 * step}
    append(folder / "metrics.jsonl", {"step": step, "reward/mean": step / 10, **totals, **dict(metrics)})


def written(folder, steps, **config):
    begin(folder, **config)
    for step in range(1, steps + 1):
        add_step(folder, step)
    return folder


def supervised(folder, steps):
    """A supervised run. In each step the first row has one turn, and the second several."""
    begin(folder, algorithm={"preset": "sft"})
    given = {"reward": None, "label": None, "logprobs": None, "versions": None}
    turns = [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(["user", "assistant"] * 2)]
    agent = {"conversations": [turns], "replies": [[0, 1, 0, 1]], "counts": {"turns": 2}, "response": "assistant 3"}
    append(folder / "eval.jsonl", {"step": 0, "dataset": "holdout", "prompts": 20, "loss": 2.5})
    for step in range(1, steps + 1):
        rows = rollout(2 * step, 0, **given), rollout(2 * step + 1, 0, **given, **agent, prompt=turns[:1])
        append(folder / f"rollouts/train_rollout_{step}.jsonl", *rows)
        metrics = {"loss": 2 / step, "policy/entropy": 1, "response/mean_length": 2, "optim/lr": 1e-4}
        metrics |= {"time/step": 2, "time/learn": 1.5, "groups/drawn": 2 * step, "groups/trained": 2 * step}
        append(folder / "metrics.jsonl", {"step": step, **metrics})
    append(folder / "eval.jsonl", {"step": steps, "dataset": "holdout", "prompts": 20, "loss": 0.75})
    return folder


def evaluate(folder, step, dataset="holdout", **metrics):
    append(folder / "eval.jsonl", {"step": step, "dataset": dataset, "prompts": 24, **metrics})
    append(folder / f"rollouts/eval_rollout_{step}.jsonl", rollout(0, 0, dataset=dataset, response=f"{dataset} {step}"))


class Viewer:
    def __init__(self, address):
        self.address = address

    def get(self, path, host=None):
        """The path is sent as it is written, and then the token of the address."""
        return self.get_bare(f"{path}{'&' if '?' in path else '?'}{urlsplit(self.address).query}", host)

    def get_bare(self, path, host=None):
        connection = HTTPConnection("127.0.0.1", urlsplit(self.address).port, timeout=30)
        try:
            connection.request("GET", path, headers={"Host": host} if host else {})
            response = connection.getresponse()
            return response.status, response.read(), response.headers
        finally:
            connection.close()

    def ask(self, question, **query):
        status, body, _ = self.get(f"/api/{question}?{urlencode({'run': 0} | query)}")
        assert status == 200, body
        return json.loads(body)


@contextmanager
def viewing(*folders, access=None):
    runs, ready, done = open_runs(folders), Future(), Future()

    async def serve():
        async with serving(runs, "127.0.0.1", 0, access or Access.when_listening_on("127.0.0.1")) as address:
            ready.set_result(address)
            await asyncio.wrap_future(done)

    (thread := threading.Thread(target=lambda: asyncio.run(serve()))).start()
    try:
        yield Viewer(ready.result(30))
    finally:
        done.set_result(None)
        thread.join(30)
