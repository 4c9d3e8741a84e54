"""Run Rollwright and TRL in turn on the same work, and print how they compare. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from workloads import WORKLOADS, Measurement

from rollwright.models.matmul import PackedProduct, has_onednn

# The fastest of the settings that were tried; docs/performance.md lists them.
TRL_SETTINGS = {
    "A": {"per_device_train_batch_size": 2, "cache_implementation": "static"},
    "B": {"per_device_train_batch_size": 1, "cache_implementation": "static"},
}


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


def run(trainer: str, workload: str, data: Path, steps: int, settings: dict[str, Any]) -> Measurement:
    """In a new process, so that the peak memory is this trainer's own."""
    print(f"Running {trainer} on {workload} with {settings or 'its defaults'}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        script, result = Path(__file__).with_name(f"run_{trainer}.py"), Path(folder) / "result.json"
        arguments = (sys.executable, script, workload, data, steps, result, json.dumps(settings))
        subprocess.run(list(map(str, arguments)), check=True, stdout=sys.stderr)
        return Measurement(**json.loads(result.read_text()))


def report(workload: str, ours: Measurement, trl: Measurement, peak: float) -> None:
    print(f"\nWorkload {workload}   s/step  generating  tokens/step  ms/token  peak GB")
    for name, each in (("Rollwright", ours), ("TRL", trl)):
        steps = len(each.step_seconds)
        print(
            f"{name:<10}  {sum(each.step_seconds) / steps:7.1f}  {sum(each.generate_seconds) / steps:10.1f}"
            f"  {sum(each.generated_tokens) / steps:11.0f}  {1000 * each.seconds_per_token:8.2f}"
            f"  {each.peak_bytes / 1e9:7.2f}"
        )
    rate = (ours.matmul_flops or 0) / sum(ours.step_seconds)
    print(
        f"Per generated token, a whole step is {trl.seconds_per_token / ours.seconds_per_token:.2f}x as fast as TRL's."
    )
    print(
        f"Its matrix work ran at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak, {peak / 1e9:.0f}.", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="from the second on, the optimizer's state is in memory")
    parser.add_argument("--trl", type=json.loads, default={}, help="other GRPOConfig arguments to try, as JSON")
    args = parser.parse_args()
    if not args.data.is_file():
        parser.error(f"{args.data} does not exist")
    for workload in args.workloads:
        peak = matmul_peak()
        ours = run("rollwright", workload, args.data, args.steps, {})
        peak = max(peak, matmul_peak())
        report(workload, ours, run("trl", workload, args.data, args.steps, TRL_SETTINGS[workload] | args.trl), peak)


if __name__ == "__main__":
    main()
