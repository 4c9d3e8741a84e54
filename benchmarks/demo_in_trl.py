"""Train the demo's task with TRL, and write its times and held-out accuracy as a run folder has them."""

import argparse
import json
import runpy
import tempfile
import time
import tomllib
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollwright.recipes import CONFIG_FILE, write_recipe


class Watch(TrainerCallback):
    def __init__(self, project: Path, out: Path, every: int, minutes: float, tokens: int) -> None:
        self._held_out, self.score = read_rows(project / "test.jsonl"), runpy.run_path(f"{project}/reward.py")["score"]
        self._out, self._every, self._left, self._tokens, self._began = out, every, 60 * minutes, tokens, 0.0
        self.rewards: list[float] = []

    def on_train_begin(self, *args: Any, model: Any, processing_class: Any, **kwargs: Any) -> None:
        self._evaluate(0, model, processing_class)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, processing_class: Any, **kwargs: Any) -> None:
        self._left -= (seconds := time.perf_counter() - self._began)
        self._write("metrics", {"step": state.global_step, "time/step": seconds, "reward/mean": fmean(self.rewards)})
        control.should_training_stop |= self._left <= 0
        if state.global_step % self._every == 0 or control.should_training_stop:
            self._evaluate(state.global_step, model, processing_class)

    @torch.no_grad()
    def _evaluate(self, step: int, model: Any, tokenizer: Any) -> None:
        chats = [row["prompt"] for row in self._held_out]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=self._tokens, use_cache=True)
        responses = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        scores = torch.tensor([self.score(*pair) for pair in zip(responses, self._held_out["label"], strict=True)])
        error = float(scores.std()) / len(scores) ** 0.5
        self._write("eval", {"step": step, "accuracy": float(scores.mean()), "accuracy_stderr": error})

    def _write(self, log: str, row: dict[str, float]) -> None:
        with (self._out / f"{log}.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)


def read_rows(path: Path) -> Dataset:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--every", type=int, default=4, help="steps between evaluations")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after so much training")
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        write_recipe("arithmetic", project := Path(folder, "project"))
        ours = tomllib.loads((project / CONFIG_FILE).read_text(encoding="utf-8"))
        rollout = ours["rollout"]
        watch = Watch(project, args.out, args.every, args.minutes, rollout["max_new_tokens"])

        def reward(completions: list[Any], label: list[int], **_: Any) -> list[float]:
            watch.rewards = [
                watch.score(chat[-1]["content"], each) for chat, each in zip(completions, label, strict=True)
            ]
            return watch.rewards

        config = GRPOConfig(
            output_dir=folder,
            max_steps=ours["steps"],
            num_generations=rollout["samples_per_prompt"],
            max_completion_length=rollout["max_new_tokens"],
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=rollout["prompts_per_step"] * rollout["samples_per_prompt"] // args.micro_batch,
            learning_rate=ours["optim"]["lr"],
            lr_scheduler_type=ours["optim"]["schedule"],
            beta=0.0,
            seed=args.seed,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            cache_implementation="static",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = read_rows(project / "train.jsonl")
        GRPOTrainer(ours["model"]["name"], reward, config, train_dataset=rows, callbacks=[watch]).train()


if __name__ == "__main__":
    main()
