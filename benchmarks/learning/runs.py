"""Start a trainer, watch its logs, and read from them how long it took to reach an accuracy."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple, Self

from rollwright.runs.jsonl import read_rows
from rollwright.runtime.supervisor import ChildProcess

_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


class Point(NamedTuple):
    """An evaluation, and what the run had spent until then."""

    step: int
    seconds: float
    tokens: int
    accuracy: float


@dataclass(frozen=True)
class Curve:
    """Its seconds are those of the start-up and of the steps, without the evaluations."""

    points: list[Point]

    @classmethod
    def of_logs(cls, out: Path, began: float) -> Self:
        """The start-up lasts from the time `began` until the trace's first span."""
        ready = next((event["ts"] / 1e6 for event in read_rows(out / "trace.json") if "ts" in event), None)
        if ready is None:
            return cls([])
        evaluations, steps = (list(read_rows(out / f"{log}.jsonl")) for log in ("eval", "metrics"))
        seconds = list(accumulate((row["time/step"] for row in steps), initial=ready - began))
        tokens = list(accumulate((row["tokens/generated"] for row in steps), initial=0))
        return cls([Point(at := row["step"], seconds[at], tokens[at], row["accuracy"]) for row in evaluations])

    def reaches(self, threshold: float) -> Point | None:
        return next((point for point in self.points if point.accuracy >= threshold), None)


def run_once(
    command: Sequence[object],
    out: Path,
    is_enough: Callable[[Curve], bool],
    variables: Mapping[str, str] | None = None,
) -> Curve:
    """Run a trainer until it ends or its curve is enough. The curve is kept beside `out`, and a rerun only reads it."""
    kept, log = (out.with_name(f"{out.name}.{suffix}") for suffix in ("json", "log"))
    if kept.exists():
        return Curve([Point(*each) for each in json.loads(kept.read_text())["points"]])
    rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    print(f"Running {out}", flush=True)
    with log.open("w") as file:
        began, curve, status = time.time(), Curve([]), None
        environment = os.environ | _NO_TELEMETRY | dict(variables or {})
        child = ChildProcess(
            [*map(str, command), "--out", str(out)], stdout=file, stderr=file, env=environment, cwd=out.parent
        )
        try:
            while status is None and not (curve.points and is_enough(curve)):
                time.sleep(0.5)
                status = child.poll()
                curve = Curve.of_logs(out, began)
        finally:
            child.kill()
    if status:
        raise SystemExit(f"The run failed. Its output is in {log}.")
    for weights in ("model", "best", "adapter", "checkpoints"):
        rmtree(out / weights, ignore_errors=True)
    kept.write_text(json.dumps(asdict(curve)))
    return curve
