"""Generate workload A in float32 with the built-in engine, vLLM's CPU build and llama.cpp's server, in turn."""

import argparse
import os
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from llama_server import LlamaServer, largest_gap, write_gguf
from workloads import MODEL, WORKLOADS, reward

import rollwright
from rollwright.engines.servers.backend import Launch
from rollwright.engines.vllm import Vllm

WORKLOAD = WORKLOADS["A"]
LLAMA_FLAGS = (
    "--parallel 64 --ctx-size 32768 --no-kv-unified --cache-ram 0 --log-disable "
    "--cache-type-k f32 --cache-type-v f32 --flash-attn off"  # its flash attention rounds keys and values to float16
)


def generate(engine: dict[str, Any], data: Path, *, warms_up: bool = True) -> tuple[float, int]:
    """Return the seconds and the tokens of the workload's second step. The first is the warm-up."""
    rows = WORKLOAD.rows(data, 2)
    with tempfile.TemporaryDirectory() as out:
        step = rollwright.train(
            out=out,
            steps=1 + warms_up,
            model={"name": MODEL, "device": "cpu", "dtype": "float32"},
            data={"path": rows if warms_up else rows[WORKLOAD.prompts_per_step :], "shuffle": False},
            reward=reward,
            engine=engine,
            rollout=WORKLOAD.rollout,
            batches={"sample_only": True},
            log={"quiet": True},
        ).metrics[-1]
    return step["time/rollout"], step["tokens/generated"]


def builtin(args: argparse.Namespace) -> tuple[float, int]:
    return generate({"kind": "builtin"}, args.data)


def vllm(args: argparse.Namespace) -> tuple[float, int]:
    """It is compiled, and has tcmalloc and Intel's OpenMP with bound threads. A run's own server has none of these."""
    libraries = args.peers / "lib/libtcmalloc_minimal.so", Path(args.python).absolute().parents[1] / "lib/libiomp5.so"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    tuned, launches = {"LD_PRELOAD": ":".join(map(str, libraries)), "VLLM_CPU_OMP_THREADS_BIND": cores}, Vllm.launches

    def tuned_launches(*given: Any) -> list[Launch]:
        return [replace(each, environment={**each.environment, **tuned}) for each in launches(*given)]

    options = {"enforce_eager": False, "max_model_len": 1024}
    with patch.object(Vllm, "launches", tuned_launches):
        return generate({"kind": "vllm", "python": args.python, "cache_gb": 3, "options": options}, args.data)


def llama(args: argparse.Namespace) -> tuple[float, int]:
    """The server warms itself up as it starts."""
    blas = patch.dict(os.environ, LD_PRELOAD=str(args.peers / "lib/libopenblas.so.0"))
    with tempfile.TemporaryDirectory() as folder, blas:
        write_gguf(MODEL, file := Path(folder, "model.gguf"))
        flags = ["--model", str(file), "--threads", os.environ["OMP_NUM_THREADS"], *LLAMA_FLAGS.split()]
        options = {"command": [str(args.peers / "bin/llama-server"), *flags], "samples": WORKLOAD.samples_per_prompt}
        with closing(LlamaServer(MODEL, **options)) as server:
            gap = largest_gap(MODEL, server, WORKLOAD.rows(args.data, 1)[0]["prompt"])
        print(f"llama: its logprobs are within {gap:.0e} of transformers'", flush=True)
        return generate({"kind": LlamaServer, "options": options}, args.data, warms_up=False)


def main() -> None:
    engines = {each.__name__: each for each in (builtin, vllm, llama)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("peers", type=Path, help="a conda environment with llama.cpp, libopenblas and gperftools")
    parser.add_argument("--python", default=".venv/servers/bin/python", help="where `make vllm` has put vLLM")
    parser.add_argument("--engines", nargs="+", choices=engines, default=list(engines))
    args = parser.parse_args()
    args.peers = args.peers.resolve()
    if missing := [
        name for name in ("libtcmalloc_minimal.so", "libopenblas.so.0") if not (args.peers / "lib" / name).exists()
    ]:
        parser.error(f"{args.peers} has no {missing[0]}. Install gperftools and libopenblas there.")
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    costs = {}
    for name in args.engines:
        seconds, tokens = engines[name](args)
        costs[name] = seconds / tokens
        print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {1000 * costs[name]:.2f} ms a token", flush=True)
    if own := costs.pop("builtin", None):
        for name, cost in costs.items():
            print(f"Per token, the built-in engine is {cost / own:.2f}x as fast as {name}.")


if __name__ == "__main__":
    main()
