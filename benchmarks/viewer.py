"""How long the viewer takes to draw a long run in Chromium, and its memory at a tenth of the steps and at all."""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page, sync_playwright
from tokenizers import Tokenizer, decoders, models

from rollwright.runs.files import write_versioned
from rollwright.runs.logs import Logs
from rollwright.runs.tracefile import TraceWriter
from rollwright.runtime.trace import Span

GROUPS, SAMPLES, PROMPTS, WORDS, METRICS = 64, 8, 2000, 1000, 80
CHARTED = (
    *("reward/mean", "reward/parts/format", "reward/no_signal", "accuracy", "policy/entropy", "tokens/per_second"),
    *("response/mean_length", "response/max_length", "response/truncated", "mismatch/k3_kl", "mismatch/max_abs"),
    *("staleness/mean", "staleness/max", "time/step", "time/rollout", "time/learn", "memory/peak_bytes"),
)
VIEWS = {
    "curves": ("view=curves", ".chart:last-child canvas"),
    "groups": ("view=groups&shade=logprob", ".card .token"),
    "prompt": ("view=follow&prompt=data:7", ".card"),
    "ledger": ("view=ledger", ".chart canvas"),
    "timeline": ("view=timeline", ".lanes[width]"),
}
"""The address of each, and what is on the page once it is drawn."""


def write_steps(folder: Path, steps: range, tokens: int) -> None:
    draw, logs, trace = random.Random(steps.start), Logs(folder), TraceWriter(folder)
    bodies = [_body(draw, draw.randint(tokens // 2, 3 * tokens // 2)) for _ in range(200)]
    for step in steps:
        groups = {group: f"data:{group % PROMPTS}" for group in range((step - 1) * GROUPS, step * GROUPS)}
        rollouts = [(group, f"{group}.{sample}") for group in groups for sample in range(SAMPLES)]
        with (folder / f"rollouts/train_rollout_{step}.jsonl").open("w") as file:
            for group, name in rollouts:
                head = json.dumps({"group_id": group, "rollout_id": name, "prompt_id": groups[group]})
                file.write(f"{head[:-1]}, {draw.choice(bodies)[1:]}\n")
        fates = ({"group_id": group, "prompt_id": prompt, "fate": "trained"} for group, prompt in groups.items())
        logs.append("ledger", ({"step": step, **fate, "reason": None} for fate in fates))
        names = [*CHARTED, *(f"other/{index}" for index in range(METRICS - len(CHARTED) - 2))]
        totals = dict.fromkeys(("groups/drawn", "groups/trained"), step * GROUPS)
        logs.append("metrics", [{"step": step, **{name: step / 2000 + draw.random() / 9 for name in names}, **totals}])
        if step % 10 == 0:
            logs.append("eval", [{"step": step, "dataset": "holdout", "accuracy": step / 2000}])
        trace.write(step, _spans(draw, 60.0 * step, [name for _, name in rollouts]))


def _body(draw: random.Random, length: int) -> str:
    """Written once and used for many rows, or making the run would take far longer than all the rest."""
    ids = draw.choices(range(WORDS), k=length)
    texts = {"prompt": "What is it? " * 20, "label": 7, "response": "".join(f" w{each}" for each in ids)}
    tokens = {"response_ids": ids, "logprobs": [-draw.expovariate(2) for _ in ids], "versions": [0] * length}
    return json.dumps({**texts, "reward": {"score": draw.randrange(2)}, "finish_reason": "stop", **tokens})


def _spans(draw: random.Random, start: float, rollouts: list[str]) -> list[Span]:
    spans = [("rollout", 0.0, 40.0, "loop"), ("learn", 40.0, 60.0, "loop"), ("optimizer", 58.0, 60.0, "learner")]
    for rollout in rollouts:
        edges = [0.0, *sorted(draw.uniform(0, 40) for _ in range(4))]
        for at, name in enumerate(("queued", "prefill", "decode", "reward")):
            spans.append((name, edges[at], edges[at + 1], f"rollout {rollout}"))
    return [Span(name, start + began, start + ended, track, "driver", {}) for name, began, ended, track in spans]


def drawn(page: Page, address: str, view: str) -> float:
    state, selector = VIEWS[view]
    page.goto("about:blank")  # or the view before would still be there to find
    began = time.perf_counter()
    page.goto(f"{address}#{state}")
    page.wait_for_function("(selector) => document.querySelector(selector)", arg=selector, polling=10)
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return time.perf_counter() - began


def measure(browser: Browser, folder: Path, steps: int) -> dict[str, float]:
    """With a new server and a new page, so that nothing has been read before."""
    page, began = browser.new_page(viewport={"width": 1360, "height": 900}), time.perf_counter()
    command = [sys.executable, "-m", "rollwright", "view", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            figures = {"server's start, s": time.perf_counter() - began}
            figures["curves, s"] = drawn(page, address, "curves")
            figures["command to curves, s"] = time.perf_counter() - began
            figures |= {f"{view}, s": drawn(page, address, view) for view in VIEWS if view != "curves"}
            for step in range(1, steps + 1, 10):
                for question in ("groups?kind=train&", "timeline?", "fates?"):
                    page.request.get(address.replace("?", f"api/{question}run=0&step={step}&")).dispose()
            return figures | {"server's memory, MB": psutil.Process(server.pid).memory_info().rss / 1e6}
        finally:
            page.close()
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=200, help="the mean length of a response")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        ((folder := Path(name)) / "rollouts").mkdir()
        write_versioned(folder / "run.json", {"config": {"steps": args.steps}})
        tokenizer = Tokenizer(models.WordLevel({f" w{each}": each for each in range(WORDS)}, unk_token=" w0"))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        for first, last in ((1, args.steps // 10), (args.steps // 10 + 1, args.steps)):
            write_steps(folder, range(first, last + 1), args.tokens)
            size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e9
            print(f"{last:,} steps of {GROUPS * SAMPLES} rollouts, {size:.1f} GB: the median, least and most")
            tries = [measure(browser, folder, last) for _ in range(args.repeats)]
            for figure in tries[0]:
                values = [each[figure] for each in tries]
                print(f"  {figure:22}{statistics.median(values):8.2f}{min(values):8.2f}{max(values):8.2f}", flush=True)


if __name__ == "__main__":
    main()
