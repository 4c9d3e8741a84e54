"""Run Rollwright and TRL in turn on the same work, and print how they compare. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from stand_ins import write_stand_ins
from turns import Player, take_turns
from workloads import MODEL, WORKLOADS, Measurement, Task

from rollwright.models.kernels.matmul import PackedProduct, has_onednn

# The fastest of the settings that were tried; docs/performance.md lists them.
TRL_SETTINGS = {
    "A": {"per_device_train_batch_size": 2, "cache_implementation": "static"},
    "B": {"per_device_train_batch_size": 1, "cache_implementation": "static"},
}
# Not tuned, since no GPU has been tried.
TRL_ON_CUDA = {"per_device_train_batch_size": 32}
TURN_SECONDS = {"A": (4.0, 11.0), "B": (3.0, 25.0)}


def matmul_peak() -> float:
    """The best float32 FLOP/s of short bursts, by PyTorch's BLAS and by oneDNN, on shapes that fit the cache."""
    rates = []
    for rows, inner, columns in [(256, 576, 1536), (1024, 1536, 576), (1024, 1024, 1024)] * 3:
        left, right, out = torch.randn(rows, inner), torch.randn(columns, inner), torch.zeros(rows, columns)
        products: list[Callable[[], object]] = [partial(torch.mm, left, right.T, out=out)]
        if has_onednn(left.device, left.dtype):
            products.append(partial(PackedProduct(right, None), left))
        for product in products:
            began, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < 0.3:
                product()
                count += 1
            rates.append(2 * rows * inner * columns * count / elapsed)
    return max(rates)


def run(task: Task, trl_settings: dict[str, Any], folder: Path) -> list[Measurement]:
    """Ours and TRL's, each in a process of its own. On a CPU they take turns, so timed that they end together."""
    players, results = [], [folder / f"{name}.json" for name in ("rollwright", "trl")]
    for result, settings, turn in zip(results, ({}, trl_settings), TURN_SECONDS[task.workload], strict=True):
        script = Path(__file__).with_name(f"run_{result.stem}.py")
        command = [sys.executable, str(script), json.dumps(asdict(task)), str(result), json.dumps(settings)]
        players.append(Player(command, turn if task.device == "cpu" else None))
    print(f"Running {task.workload}, and TRL with {trl_settings}", file=sys.stderr, flush=True)
    take_turns(players)
    measured = [Measurement(**json.loads(result.read_text())) for result in results]
    return [each.counting(player.seconds_run) for each, player in zip(measured, players, strict=True)]


def report(workload: str, ours: Measurement, trl: Measurement, peak: float | None) -> None:
    print(f"\nWorkload {workload}   s/step  generating  tokens/step  ms/token  peak GB")
    for name, each in (("Rollwright", ours), ("TRL", trl)):
        steps = len(each.step_seconds)
        print(
            f"{name:<10}  {sum(each.step_seconds) / steps:7.1f}  {sum(each.generate_seconds) / steps:10.1f}"
            f"  {sum(each.generated_tokens) / steps:11.0f}  {1000 * each.seconds_per_token:8.2f}"
            f"  {each.peak_bytes / 1e9:7.2f}"
        )
    print("Each step:", *(" ".join(f"{seconds:.1f}" for seconds in each.step_seconds) + ";" for each in (ours, trl)))
    rate = (ours.matmul_flops or 0) / sum(ours.step_seconds)
    print(
        f"Per generated token, a whole step is {trl.seconds_per_token / ours.seconds_per_token:.2f}x as fast as TRL's."
    )
    if peak is not None:
        print(f"Its matrix work ran at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak, {peak / 1e9:.0f}.")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("data", nargs="?", type=Path, help="GSM8K's train.jsonl")
    given.add_argument("--random", type=int, metavar="LAYERS", help="download nothing: use a random model and rows")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="from the second on, the optimizer's state is in memory")
    parser.add_argument("--trl", type=json.loads, default={}, help="other GRPOConfig arguments to try, as JSON")
    args = parser.parse_args()
    if args.data and not args.data.is_file():
        parser.error(f"{args.data} does not exist")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    with tempfile.TemporaryDirectory() as folder:
        model, data = (MODEL, args.data) if args.data else write_stand_ins(Path(folder), args.random)
        for workload in args.workloads:
            task, on_cpu = Task(workload, str(data), args.steps, str(model), args.device), args.device == "cpu"
            before = matmul_peak() if on_cpu else 0.0
            ours, theirs = run(task, (TRL_SETTINGS[workload] if on_cpu else TRL_ON_CUDA) | args.trl, Path(folder))
            peak = max(before, matmul_peak()) if on_cpu else None
            report(workload, ours, theirs, peak)


if __name__ == "__main__":
    main()
