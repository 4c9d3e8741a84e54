"""Time supervised training here and in TRL, in turns on the same rows. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from turns import Player, take_turns
from workloads import MODEL

ROWS_PER_STEP, LEARNING_RATE, TURN_SECONDS = 8, 2e-5, 4.0

Steps = list[tuple[float, float]]
"""When each step ended, by `time.perf_counter`, and its loss."""


def rollwright_steps(rows: list[dict[str, Any]], out: str) -> Steps:
    import rollwright

    steps: Steps = []
    rollwright.sft(
        model={"name": MODEL, "device": "cpu", "dtype": "float32"},
        data={"path": rows, "shuffle": False},
        out=out,
        rollout={"prompts_per_step": ROWS_PER_STEP},
        optim={"lr": LEARNING_RATE, "schedule": "constant"},
        checkpoint={"every": 0},
        callbacks={"on_step": lambda metrics: steps.append((time.perf_counter(), metrics["loss"]))},
    )
    return steps


def trl_steps(rows: list[dict[str, Any]], out: str, micro_batch: int) -> Steps:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    steps: Steps = []

    class Stopwatch(TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            if "loss" in logs:
                steps.append((time.perf_counter(), float(logs["loss"])))

    config = SFTConfig(
        output_dir=out,
        num_train_epochs=1,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROWS_PER_STEP // micro_batch,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(MODEL, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Stopwatch()]).train()
    return steps


def read_rows(path: Path, count: int) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        problems = list(map(json.loads, islice(file, count)))
    return [
        {
            "prompt": [{"role": "user", "content": each["question"]}],
            "completion": [{"role": "assistant", "content": each["answer"]}],
        }
        for each in problems
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL runs once with each")
    parser.add_argument("--one", nargs=2, metavar=("MICRO_BATCH", "RESULT"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.one:
            rows, size = read_rows(args.data, args.steps * ROWS_PER_STEP), int(args.one[0])
            steps = trl_steps(rows, folder, size) if size else rollwright_steps(rows, folder)
            Path(args.one[1]).write_text(json.dumps(steps))
            return
        command, sizes = (
            [sys.executable, __file__, str(args.data), "--steps", str(args.steps)],
            [0, *args.micro_batches],
        )
        players = [Player([*command, "--one", str(size), f"{folder}/{size}"], TURN_SECONDS) for size in sizes]
        take_turns(players)
        print(f"\n{'':<22}s/step  first and last loss")
        for size, player in zip(sizes, players, strict=True):
            steps = json.loads(Path(folder, str(size)).read_text())
            seconds = player.seconds_run(steps[0][0], steps[-1][0]) / (len(steps) - 1)
            name = f"TRL, micro-batch {size}" if size else "Rollwright"
            print(f"{name:<22}{seconds:6.2f}  {steps[0][1]:.3f} {steps[-1][1]:.3f}")


if __name__ == "__main__":
    main()
