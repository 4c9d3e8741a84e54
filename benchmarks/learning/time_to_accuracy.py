"""Train each task to its threshold with Rollwright and its peers, print the table, and draw the curves.

Finished runs are kept in the folder, so the same command goes on after an interruption. After a change to a trainer or
a task, give a new folder. See docs/learning.md.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from runs import Curve, run_once
from tasks import TASKS

SEEDS = (10, 11, 12)
"""None of them was used in tuning."""
MAX_STEPS = 80
PEER_PATIENCE, RELEASE_PATIENCE = 5, 1.5
"""A peer is stopped at so many times our median time, and an earlier release at so many times our median tokens."""
PEER_SETTINGS = {
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant",
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 4,
    "cache_implementation": "static",
}
RELEASE = "The release"

Results = dict[str, list[Curve]]


def cost(curves: Sequence[Curve], threshold: float, unit: str) -> tuple[float, bool]:
    """Return the median seconds or tokens to the threshold, and whether that is only a lower bound."""
    reached = [curve.reaches(threshold) for curve in curves]
    spent = [getattr(point or curve.points[-1], unit) for point, curve in zip(reached, curves, strict=True)]
    at_most = median(value if point else math.inf for value, point in zip(spent, reached, strict=True))
    return median(spent), at_most > median(spent)


def run_task(name: str, args: argparse.Namespace) -> Results:
    task, folder = TASKS[name], args.folder / name
    config, threshold = task.write(folder / "project", args.corpora), task.threshold or 1.0

    def until(unit: str, limit: float) -> Callable[[Curve], bool]:
        return lambda curve: bool(curve.reaches(threshold)) or getattr(curve.points[-1], unit) >= limit

    def train(seed: int) -> list[object]:
        flags = {"seed": seed, "steps": MAX_STEPS, "eval.every": task.every, "checkpoint.every": 0}
        return [sys.executable, "-m", "rollwright", "train", config, *as_flags(flags), "--model.dtype", "float32"]

    def train_peer(python: str, seed: int, seconds: float) -> list[object]:
        settings = json.dumps(PEER_SETTINGS | {"seed": seed})
        flags = {"python": sys.executable, "every": task.every, "seconds": seconds, "settings": settings}
        return [python, Path(__file__).with_name("peer.py").absolute(), config, *as_flags(flags)]

    ours = [
        run_once([*train(seed), "--eval.keep_best", "false"], folder / f"rollwright-{seed}", until("step", MAX_STEPS))
        for seed in SEEDS
    ]
    results = {"Rollwright": ours}
    seconds = PEER_PATIENCE * cost(ours, threshold, "seconds")[0]
    for peer, python, flags in [("TRL", args.trl, []), ("Unsloth", args.unsloth, ["--unsloth"])]:
        if python:
            commands = {f"{peer.lower()}-{seed}": [*train_peer(python, seed, seconds), *flags] for seed in SEEDS}
            results[peer] = [run_once(each, folder / out, until("seconds", seconds)) for out, each in commands.items()]
    if args.release:
        is_enough = until("tokens", RELEASE_PATIENCE * cost(ours, threshold, "tokens")[0])
        source = {"PYTHONPATH": str(args.release / "src")}
        results[RELEASE] = [
            run_once([*train(seed), "--steps", 10 * MAX_STEPS], folder / f"release-{seed}", is_enough, source)
            for seed in SEEDS
        ]
    return results


def as_flags(values: dict[str, object]) -> list[object]:
    return [word for name, value in values.items() for word in (f"--{name}", value)]


def print_table(results: dict[str, Results]) -> None:
    print("| Task | Trainer | Seconds | Tokens | Seeds that reached it | Last accuracy |\n" + "| --- " * 6 + "|")
    for name, by_trainer in results.items():
        threshold = TASKS[name].threshold or 1.0
        for trainer, curves in by_trainer.items():
            costs = (cost(curves, threshold, unit) for unit in ("seconds", "tokens"))
            cells = [f"{'over ' * is_bound}{value:,.0f}" for value, is_bound in costs]
            cells.append(f"{sum(bool(curve.reaches(threshold)) for curve in curves)} of {len(curves)}")
            cells.append(", ".join(f"{curve.points[-1].accuracy:.0%}" for curve in curves))
            print(f"| `{name}`, to {threshold:.0%} | {trainer} | {' | '.join(cells)} |")


def draw(name: str, results: Results, folder: Path) -> None:
    """Draw a line for each seed, since the seeds are evaluated at different times. A release is compared by tokens."""
    figure = Figure((6.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for colour, (trainer, curves) in enumerate(results.items()):
        for index, curve in enumerate(curves if trainer != RELEASE else []):
            minutes = [each.seconds / 60 for each in curve.points]
            accuracy = [100 * each.accuracy for each in curve.points]
            axes.plot(minutes, accuracy, f"C{colour}.-", linewidth=1, markersize=3, label=None if index else trainer)
    axes.axhline(100 * (TASKS[name].threshold or 1.0), color="grey", linestyle=":", linewidth=1)
    axes.set(title=name, xlabel="Minutes", xlim=(0, None), ylabel="Held-out accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(folder / f"curves-{name}.png", dpi=110)


def main() -> None:
    timed = [name for name, task in TASKS.items() if task.threshold]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=absolute, help="the folder `corpora` of NLTK's data, with `qc` in it")
    parser.add_argument("folder", type=absolute, help="for the runs, and a picture of each task's curves")
    parser.add_argument("--tasks", nargs="+", choices=timed, default=timed)
    parser.add_argument("--trl", default=sys.executable, metavar="PYTHON", help="one that has TRL, or '' for none")
    parser.add_argument("--unsloth", metavar="PYTHON", help="one that has Unsloth")
    parser.add_argument("--release", type=absolute, metavar="CHECKOUT", help="an earlier Rollwright to compare with")
    args = parser.parse_args()
    results = {name: run_task(name, args) for name in args.tasks}
    print_table(results)
    for name, by_trainer in results.items():
        draw(name, by_trainer, args.folder)


def absolute(path: str) -> Path:
    return Path(path).absolute()


if __name__ == "__main__":
    main()
