"""Generate workload A with the built-in engine and with vLLM's CPU build, in turn, and print how they compare."""

import argparse
import os
import tempfile
from pathlib import Path

from workloads import MODEL, WORKLOADS, reward

import rollwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--python", default=".venv/servers/bin/python", help="where `make vllm` has put vLLM")
    parser.add_argument("--steps", type=int, default=2, help="the first is a warm-up")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    workload, costs = WORKLOADS["A"], {}
    for engine in ({"kind": "builtin"}, {"kind": "vllm", "python": args.python, "cache_gb": 3}):
        with tempfile.TemporaryDirectory() as out:
            rows = rollwright.train(
                out=out,
                steps=args.steps,
                model={"name": MODEL, "device": "cpu", "dtype": "float32"},
                data={"path": workload.rows(args.data, args.steps), "shuffle": False},
                reward=reward,
                engine=engine,
                rollout=workload.rollout,
                batches={"sample_only": True},
                log={"quiet": True},
            ).metrics[1:]
        seconds, tokens = (sum(row[name] for row in rows) for name in ("time/rollout", "tokens/generated"))
        costs[engine["kind"]] = cost = seconds / tokens
        print(f"{engine['kind']}: {seconds / len(rows):.1f} s a step, {1000 * cost:.2f} ms a token", flush=True)
    print(f"Per token, the built-in engine is {costs['vllm'] / costs['builtin']:.2f}x as fast.")


if __name__ == "__main__":
    main()
