"""Whether time and memory keep in step with the work, at ten times the prompts and at ten times the length."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from stand_ins import write_stand_ins

import rollwright

SIZES = {"base": (2, 64), "10x prompts": (20, 64), "10x length": (2, 640)}


def last_step(model: Path, data: Path, out: Path, prompts: int, tokens: int) -> dict[str, float]:
    return rollwright.train(
        out=out,
        steps=2,
        model={"name": model, "device": "cpu", "dtype": "float32"},
        data=data,
        reward=lambda rollout: int(rollout.id[-1]),
        rollout={"prompts_per_step": prompts, "samples_per_prompt": 8, "max_new_tokens": tokens},
        log={"quiet": True},
    ).metrics[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="of a random model with SmolLM2-135M's width")
    args = parser.parse_args()
    print(f"{'':<12} seconds   TFLOP  s/TFLOP  peak MB")
    with tempfile.TemporaryDirectory() as folder:
        model, data = write_stand_ins(Path(folder), args.layers)
        for name, sizes in SIZES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # for a peak of its own
                row = process.submit(last_step, model, data, Path(folder, name), *sizes).result()
            seconds, work = row["time/step"], (row["flops/engine"] + row["flops/learner"]) / 1e12
            peak = row["memory/peak_bytes"] / 1e6
            print(f"{name:<12} {seconds:7.1f} {work:7.2f} {seconds / work:8.1f} {peak:8.0f}", flush=True)


if __name__ == "__main__":
    main()
