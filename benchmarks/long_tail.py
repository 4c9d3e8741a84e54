"""Compare synchronous steps with over-sampling and partial rollouts, on long-tailed lengths."""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workloads import LEARNING_RATE, MODEL

import rollwright
from rollwright.agents.single_turn import SingleTurn
from rollwright.types import Prompt, Rollout, Sampling

MEDIAN, SIGMA, LONGEST = 24, 1.2, 512
MODES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "partial": {"oversample": 1.0, "partial": True, "max_staleness": 8},
}


class WithSetLengths(SingleTurn):
    """Each rollout runs to a log-normal length that its seed fixes, so both modes meet the very same tail."""

    async def __call__(
        self, prompt: Prompt, sampling: Sampling, rollout_id: str, seed: int, so_far: Rollout | None = None
    ) -> Rollout:
        length = min(LONGEST, 1 + int(MEDIAN * random.Random(seed).lognormvariate(0, SIGMA)))
        sampling = replace(sampling, max_new_tokens=length, stop_ids=frozenset())
        return await super().__call__(prompt, sampling, rollout_id, seed, so_far)


def tokens_per_second(mode: str, rows: list[Any], steps: int) -> float:
    with tempfile.TemporaryDirectory() as out, patch("rollwright.api.assembly.SingleTurn", WithSetLengths):
        metrics = rollwright.train(
            out=out,
            steps=steps,
            model={"name": MODEL, "device": "cpu", "dtype": "float32"},
            data={"path": rows, "shuffle": False},
            reward=lambda rollout: int(rollout.id[-1]),  # no advantage is 0, so no rollout is skipped
            rollout={"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": LONGEST} | MODES[mode],
            optim={"lr": LEARNING_RATE},
            log={"quiet": True},
        ).metrics
    column = {name: [row[name] for row in metrics] for name in metrics[-1]}
    trained, seconds = sum(column["tokens/trained"]), sum(column["time/step"])
    print(
        f"{mode}: {trained:,} trained tokens in {seconds:.0f} s ({sum(column['time/rollout']):.0f} s sampling), "
        f"{trained / seconds:.1f} a second. Staleness at most {max(column['staleness/max'])}, "
        f"{column['groups/expired'][-1]} groups expired, largest gap {max(column['mismatch/max_abs']):.0e}.",
        flush=True,
    )
    return float(trained / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()]
    synchronous, partial = (tokens_per_second(mode, rows, args.steps) for mode in MODES)
    print(f"Over-sampling with partial rollouts trains {partial / synchronous:.2f}x as many tokens a second.")


if __name__ == "__main__":
    main()
