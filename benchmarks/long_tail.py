"""Compare synchronous steps with over-sampling and partial rollouts, on long-tailed lengths."""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from workloads import LEARNING_RATE, MODEL

import rollwright
from rollwright.agents.single_turn import SingleTurn
from rollwright.core.protocols import Generate
from rollwright.core.types import Attempt, Rollout
from rollwright.recipes.arithmetic import make_data

MEDIAN, LONGEST = 24, 512
MODES: dict[str, dict[str, Any]] = {
    "synchronous": {},
    "partial": {"oversample": 1.0, "partial": True, "max_staleness": 8, "synchronous_steps": 0},
}


class WithSetLengths(SingleTurn):
    """Each rollout runs to a log-normal length that its seed fixes, so both modes meet the very same tail."""

    def __init__(self, *parts: Any, sigma: float) -> None:
        super().__init__(*parts)
        self._sigma = sigma

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        length = min(LONGEST, 1 + int(MEDIAN * random.Random(attempt.seed).lognormvariate(0, self._sigma)))
        sampling = replace(attempt.sampling, max_new_tokens=length, stop_ids=frozenset())
        return await super().__call__(replace(attempt, sampling=sampling), generate)


def tokens_per_second(mode: str, rows: list[Any], args: argparse.Namespace) -> float:
    agent = partial(WithSetLengths, sigma=args.sigma)
    with tempfile.TemporaryDirectory() as out, patch("rollwright.build.SingleTurn", agent):
        metrics = rollwright.train(
            out=out,
            steps=args.warm_up + args.steps,
            model={"name": MODEL, "device": "cpu", "dtype": "float32"},
            data={"path": rows, "shuffle": False},
            reward=lambda rollout: int(rollout.id[-1]),  # no advantage is 0, so no rollout is skipped
            rollout={"prompts_per_step": 4, "samples_per_prompt": args.samples, "max_new_tokens": LONGEST}
            | MODES[mode],
            optim={"lr": LEARNING_RATE},
            log={"quiet": True},
        ).metrics[args.warm_up :]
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
    parser.add_argument("--data", type=Path, help="prompts as JSON Lines; the default is the `arithmetic` recipe's")
    parser.add_argument("--samples", type=int, default=2, help="for each prompt")
    parser.add_argument("--sigma", type=float, default=1.5, help="of the logarithm of a length")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--warm-up", type=int, default=3, help="steps before those, which fill the buffer")
    args = parser.parse_args()
    text = args.data.read_text(encoding="utf-8") if args.data else make_data.files()["train.jsonl"]
    slow, fast = (tokens_per_second(mode, list(map(json.loads, text.splitlines())), args) for mode in MODES)
    print(f"Over-sampling with partial rollouts trains {fast / slow:.2f}x as many tokens a second.")


if __name__ == "__main__":
    main()
