"""Time Rollwright on one workload, at its defaults but for the type. compare.py runs this in a process of its own."""

import tempfile
import time
from typing import Any

from transformers import AutoConfig
from workloads import LEARNING_RATE, WORKLOADS, Measurement, Task, measure_from_command_line, reward

import rollwright


def matmul_flops(model: str, metrics: dict[str, Any]) -> float:
    """A step's products with weights, which is all that its matrix work would be if attention were free.

    A token that the learner computes was also computed once by the engine: one forward pass there, and a forward
    and a backward pass, worth three, here. The output head runs for generated tokens only.
    """
    config = AutoConfig.from_pretrained(model)
    attention = 2 * config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
    layers = config.num_hidden_layers * config.hidden_size * (attention + 3 * config.intermediate_size)
    head = config.hidden_size * config.vocab_size
    return float(4 * 2 * (layers * metrics["tokens/computed"] + head * metrics["tokens/generated"]))


def measure(task: Task, settings: dict[str, Any]) -> Measurement:
    workload, starts = WORKLOADS[task.workload], []
    with tempfile.TemporaryDirectory() as out:
        config = {
            "out": out,
            "steps": task.steps,
            "model": {
                "name": task.model,
                "device": task.device,
                "dtype": "float32" if task.device == "cpu" else "auto",
            },
            "data": {"path": task.rows(), "shuffle": False},
            "reward": reward,
            "rollout": workload.rollout,
            "optim": {"lr": LEARNING_RATE},
            "callbacks": {"on_step": lambda metrics: starts.append(time.perf_counter() - metrics["time/step"])},
        }
        rows = rollwright.train(config, **settings).metrics
    for row in rows:
        is_exact = row["mismatch/max_abs"] <= 5e-4 if task.device == "cpu" else row["mismatch/k3_kl"] < 0.005
        if row["reward/no_signal"] or row["optim/updates"] != 1 or not is_exact:
            raise SystemExit(f"Step {row['step']} skipped work or was not exact, so it cannot be compared: {row}")
    return Measurement(
        starts,
        [row["time/step"] for row in rows],
        [row["time/rollout"] for row in rows],
        [row["tokens/generated"] for row in rows],
        task.peak_bytes(),
        sum(matmul_flops(task.model, row) for row in rows),
    )


if __name__ == "__main__":
    measure_from_command_line(measure)
