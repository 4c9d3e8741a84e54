"""The two workloads, defined once so that both trainers get the same prompts, reward and sizes."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from rollwright.models.host_memory import peak_resident_bytes
from rollwright.rewards.graders.gsm8k import gsm8k

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    samples_per_prompt: int
    max_new_tokens: int
    examples_in_system_message: slice | None = None

    @property
    def rollout(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("prompts_per_step", "samples_per_prompt", "max_new_tokens")}

    def rows(self, gsm8k_file: Path, steps: int) -> list[dict[str, Any]]:
        problems = [json.loads(line) for line in gsm8k_file.read_text(encoding="utf-8").splitlines()]
        system = []
        if self.examples_in_system_message:
            examples = [
                f"{problem['question']}\n{problem['answer'].splitlines()[-1]}"
                for problem in problems[self.examples_in_system_message]
            ]
            system = [{"role": "system", "content": "\n\n".join(examples)}]
        return [
            {"prompt": [*system, {"role": "user", "content": problem["question"]}], "label": problem["answer"]}
            for problem in problems[: steps * self.prompts_per_step]
        ]


WORKLOADS = {
    "A": Workload(prompts_per_step=8, samples_per_prompt=8, max_new_tokens=128),
    "B": Workload(
        prompts_per_step=4, samples_per_prompt=8, max_new_tokens=32, examples_in_system_message=slice(58, 64)
    ),
}


def reward(response: str, label: str) -> float:
    """Correctness less a small length cost, so that every group has a gradient and no trainer can skip one."""
    return gsm8k(response, label)["score"] - len(response) / 10_000


@dataclass(frozen=True)
class Measurement:
    """One trainer's run of one workload, with a list entry for each step."""

    starts: list[float]
    """By `time.perf_counter`."""
    step_seconds: list[float]
    generate_seconds: list[float]
    generated_tokens: list[int]
    peak_bytes: int
    matmul_flops: float | None = None

    def counting(self, seconds_run: Callable[[float, float], float]) -> Self:
        """Without the times in which the trainer was stopped."""
        steps, generating = (
            [seconds_run(start, start + seconds) for start, seconds in zip(self.starts, each, strict=True)]
            for each in (self.step_seconds, self.generate_seconds)
        )
        return replace(self, step_seconds=steps, generate_seconds=generating)

    @property
    def seconds_per_token(self) -> float:
        return sum(self.step_seconds) / sum(self.generated_tokens)


@dataclass(frozen=True)
class Task:
    """What both trainers are given."""

    workload: str
    data: str
    steps: int
    model: str
    device: str
    """On `cuda` both compute in bfloat16 and keep float32 weights."""

    def rows(self) -> list[dict[str, Any]]:
        return WORKLOADS[self.workload].rows(Path(self.data), self.steps)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else peak_resident_bytes()


def measure_from_command_line(measure: Callable[[Task, dict[str, Any]], Measurement]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("task", type=json.loads)
    parser.add_argument("result", type=Path)
    parser.add_argument("settings", type=json.loads, help="the trainer's own settings, as JSON")
    args = parser.parse_args()
    args.result.write_text(json.dumps(asdict(measure(Task(**args.task), args.settings))))
