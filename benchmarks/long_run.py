"""What tracing costs, and whether the trainer's memory grows with the steps, on a model small enough to show it."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from workloads import MODEL

import rollwright
from rollwright.runs.tracefile import TraceWriter
from rollwright.runtime.trace import Recording, recording


def small_model(folder: Path) -> Path:
    """One narrow layer, and a tokenizer of little more than bytes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(["0123456789+"], 300)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def seconds_per_span() -> float:
    with recording(Recording("benchmark"), "row"):
        began = time.perf_counter()
        for _ in range(100_000):
            with rollwright.span("decode", tokens=1, end="stop"):
                pass
    return (time.perf_counter() - began) / 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--real", action="store_true", help=f"use {MODEL}")
    args = parser.parse_args()
    spent: dict[str, float] = {"writing": 0.0, "spans": 0}
    write: Callable[..., None] = TraceWriter.write

    def timed(writer: TraceWriter, step: int, spans: list[Any]) -> None:
        began = time.perf_counter()
        write(writer, step, spans)
        spent["writing"] += time.perf_counter() - began
        spent["spans"] += len(spans)

    with tempfile.TemporaryDirectory() as folder, patch.object(TraceWriter, "write", timed):
        result = rollwright.train(
            out=Path(folder, "run"),
            steps=args.steps,
            model={
                "name": MODEL if args.real else small_model(Path(folder, "model")),
                "device": "cpu",
                "dtype": "float32",
            },
            data={"path": [f"{n}+{n}" for n in range(1000)], "raw": True},
            reward=lambda rollout: int(rollout.id[-1]),
            rollout={"prompts_per_step": args.prompts, "samples_per_prompt": 8, "max_new_tokens": args.tokens},
            checkpoint={"every": 100},
            log={"quiet": True},
        )
        size = (result.out / "trace.json").stat().st_size
    total, tracing = (
        sum(row["time/step"] for row in result.metrics),
        spent["writing"] + spent["spans"] * seconds_per_span(),
    )
    print(f"{args.steps} steps of {8 * args.prompts} rollouts, {total / args.steps:.2f} s each")
    each = 1e6 * tracing / spent["spans"]
    print(f"tracing: {tracing / total:.2%} of the steps' time, {each:.0f} µs a span, {size / 1e6:.1f} MB")
    held, tenth = [row["memory/process/driver"] / 1e6 for row in result.metrics], max(1, args.steps // 10)
    print(
        "resident MB by tenths of the run:",
        *(f"{statistics.median(held[at : at + tenth]):.0f}" for at in range(0, args.steps, tenth)),
    )


if __name__ == "__main__":
    main()
