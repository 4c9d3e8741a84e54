"""Time a step of a random model in Qwen3-1.7B's shape against the limits of the device, and against TRL.

It downloads nothing, and prints each figure as soon as it has it. See docs/hardware.md.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from memory_plan import MODELS
from stand_ins import write_rows, write_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import WORKLOADS, Measurement, Task, Workload

from rollwright.models.costs import peak_flops

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "head_dim": 8, "vocab_size": 4096}
# With a static cache, transformers compiles its decode step and captures it. The faster one is the baseline.
TRL_SETTINGS = [{}, {"cache_implementation": "static"}]
TRL_MICRO_BATCH = 4
"""Twice as many sequences of 1,100 tokens would nearly fill 80 GB."""


def write_model(folder: Path, sizes: dict[str, Any], device: str) -> tuple[int, int]:
    """Return the bytes of its weights, and of one token's keys and values."""
    family, shape = MODELS["Qwen3-1.7B"]
    config = AutoConfig.for_model(family, **shape | sizes)
    config.update(write_tokenizer(folder, config.vocab_size))
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=compute_type(device))
    model.save_pretrained(folder)
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return model.num_parameters() * model.dtype.itemsize, per_token * model.dtype.itemsize


def compute_type(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def measure_bandwidth(device: str) -> float:
    """Return the bytes read and written per second in the fastest of a few large copies."""
    source = torch.ones(1 << (30 if device == "cuda" else 26), device=device)
    target, best = torch.zeros_like(source), float("inf")
    for _ in range(5):
        began = time.perf_counter()
        float(target.copy_(source)[0])  # reading it waits for the device
        best = min(best, time.perf_counter() - began)
    return 2 * source.nbytes / best


def decoding_bytes(tokens: int, rollouts: int, weight_bytes: int, token_bytes: int) -> float:
    """The least that decoding must read: the weights in each pass, and each rollout's own keys and values.

    A rollout's first token comes from prefill. Prompts are left out, and unequal lengths would only add.
    """
    passes = tokens / rollouts - 1
    return passes * weight_bytes + rollouts * passes * (passes - 1) / 2 * token_bytes


def train(trainer: str, workload: Workload, task: Task, settings: dict[str, Any]) -> Measurement:
    WORKLOADS[task.workload] = workload
    return importlib.import_module(f"run_{trainer}").measure(task, settings)


def in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that each trainer has the whole device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def warm_seconds_per_token(run: Measurement) -> float:
    return sum(run.step_seconds[1:]) / sum(run.generated_tokens[1:])


def describe(name: str, run: Measurement) -> None:
    pairs = zip(run.step_seconds, run.generate_seconds, strict=True)
    steps = ", ".join(f"{step:.1f} s ({generating:.1f} generating)" for step, generating in pairs)
    print(f"{name}: {steps}; peak {run.peak_bytes / 1e9:.1f} GB", flush=True)


def report_limits(
    rows: list[dict[str, Any]], rollouts: int, model: tuple[int, int], bandwidth: float, peak: float
) -> None:
    """Generation's time includes prefill, and the learner's includes the optimizer."""
    mean = {key: statistics.mean(row[key] for row in rows) for key in ("time/generate", "time/learn", "flops/learner")}
    read = statistics.mean(decoding_bytes(row["tokens/generated"], rollouts, *model) for row in rows)
    reading, computing = read / mean["time/generate"], mean["flops/learner"] / mean["time/learn"]
    print(f"Decoding: {reading / 1e9:.4g} GB/s, {reading / bandwidth:.0%} of {bandwidth / 1e9:.4g}")
    print(f"The learner: {computing / 1e12:.3g} TFLOP/s, {computing / peak:.0%} of {peak / 1e12:.3g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and short answers, to try this script")
    parser.add_argument("--steps", type=int, default=3, help="Rollwright's; the first compiles, and is left out")
    parser.add_argument("--gbps", type=float, help="a rated memory bandwidth, in place of the measured one")
    parser.add_argument("--tflops", type=float, help="a rated matrix peak, in place of the measured one")
    parser.add_argument("--rollwright", type=json.loads, default={}, help="other settings to try, as JSON")
    parser.add_argument("--trl", type=json.loads, nargs="*", default=TRL_SETTINGS, help="GRPOConfig arguments, as JSON")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first step is left out")

    workload, dtype = Workload(2, 4, 16) if args.tiny else Workload(8, 8, 1024), compute_type(args.device)
    bandwidth = 1e9 * args.gbps if args.gbps else measure_bandwidth(args.device)
    peak = 1e12 * args.tflops if args.tflops else peak_flops(torch.device(args.device), dtype)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder / "model", TINY if args.tiny else {}, args.device)
        torch.cuda.empty_cache()
        task = Task("roofline", str(write_rows(folder)), args.steps, str(folder / "model"), args.device)
        ours = in_a_process(train, "rollwright", workload, task, {"out": folder / "run"} | args.rollwright)
        describe("Rollwright", ours)
        rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
        report_limits(rows[1:], workload.prompts_per_step * workload.samples_per_prompt, model, bandwidth, peak)
        for each in args.trl:
            settings = {"per_device_train_batch_size": TRL_MICRO_BATCH} | each
            theirs = in_a_process(train, "trl", workload, replace(task, steps=2), settings)
            describe(f"TRL with {each}", theirs)
            ratio = warm_seconds_per_token(theirs) / warm_seconds_per_token(ours)
            print(f"Per generated token, a whole step is {ratio:.2f}x as fast as that.", flush=True)


if __name__ == "__main__":
    main()
