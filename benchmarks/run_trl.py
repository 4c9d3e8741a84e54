"""Time TRL's GRPOTrainer on one workload. compare.py runs this in a process of its own."""

import tempfile
import time
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, WORKLOADS, Measurement, Task, measure_from_command_line, reward


class Stopwatch(TrainerCallback):
    """Times each step, and its generation, which ends when the reward is called."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.step_seconds: list[float] = []
        self.generate_seconds: list[float] = []
        self.generated_tokens: list[int] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.starts.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.step_seconds.append(time.perf_counter() - self.starts[-1])

    def score(self, completions: list[Any], completion_ids: list[list[int]], label: list[str], **_: Any) -> list[float]:
        self.generate_seconds.append(time.perf_counter() - self.starts[-1])
        self.generated_tokens.append(sum(map(len, completion_ids)))
        return [reward(messages[-1]["content"], answer) for messages, answer in zip(completions, label, strict=True)]


def measure(task: Task, settings: dict[str, Any]) -> Measurement:
    workload, watch = WORKLOADS[task.workload], Stopwatch()
    rollouts = workload.prompts_per_step * workload.samples_per_prompt
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            output_dir=out,
            max_steps=task.steps,
            num_generations=workload.samples_per_prompt,
            max_completion_length=workload.max_new_tokens,
            gradient_accumulation_steps=rollouts // settings["per_device_train_batch_size"],
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            temperature=1.0,
            beta=0.0,
            shuffle_dataset=False,
            use_cpu=task.device == "cpu",
            bf16=task.device == "cuda",
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        rows = Dataset.from_list(task.rows())
        GRPOTrainer(task.model, reward_funcs=watch.score, args=config, train_dataset=rows, callbacks=[watch]).train()
    return Measurement(
        watch.starts, watch.step_seconds, watch.generate_seconds, watch.generated_tokens, task.peak_bytes()
    )


if __name__ == "__main__":
    measure_from_command_line(measure)
