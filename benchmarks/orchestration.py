"""How many rollouts a second the driver sustains when the engine answers at once and nothing is learned."""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import MODEL

import rollwright
from rollwright.extensions import Generation, Request


class Instant:
    in_flight = most_in_flight = 0

    def __init__(self, model: str) -> None:
        rng = np.random.default_rng(0)
        self._ids, self._logprobs = rng.integers(100, 20_000, 100_000).tolist(), (-rng.random(100_000)).tolist()

    async def generate(self, request: Request) -> Generation:
        Instant.in_flight += 1
        Instant.most_in_flight = max(Instant.most_in_flight, Instant.in_flight)
        await asyncio.sleep(0)
        Instant.in_flight -= 1
        part = slice(start := request.seed % 50_000, start + (size := request.sampling.max_new_tokens))
        return Generation(self._ids[part], self._logprobs[part], [0] * size, "length")

    async def load(self, folder: Path) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--prompts", type=int, default=512, help="in each step, with 8 samples each")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--settings", type=json.loads, default={}, help="more of the config, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        config = {
            "out": out,
            "steps": args.steps,
            "model": {"name": MODEL, "dtype": "float32"},
            "data": args.data,
            "reward": "gsm8k",
            "engine": {"kind": Instant},
            "rollout": {"prompts_per_step": args.prompts, "max_new_tokens": args.tokens},
            "batches": {"sample_only": True},
            "log": {"quiet": True},
        }
        ends: list[float] = []
        config["callbacks"] = {"on_step": lambda metrics: ends.append(time.perf_counter())}
        rows = rollwright.train(config, **args.settings).metrics
    # From one step's end to the next, so that all that is written counts, and the reward's workers have started.
    rate = sum(row["response/count"] for row in rows[1:]) / (ends[-1] - ends[0])
    print(f"{Instant.most_in_flight:,} in flight, {rate:,.0f} rollouts a second, {1e6 / rate:.0f} µs each")
    print(f"peak memory {rows[-1]['memory/peak_bytes'] / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
