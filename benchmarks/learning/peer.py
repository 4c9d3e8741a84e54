"""Train on a task with TRL's GRPOTrainer, alone or under Unsloth, and write logs as a run folder has them.

It imports nothing of Rollwright, since Unsloth needs an environment of its own.
"""

import argparse
import inspect
import json
import runpy
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

# SmolLM2's template knows no tools. This one shows them in the words that Rollwright uses for such a model.
TOOL_TEMPLATE = r"""
{%- if tools -%}
<|im_start|>system
You can call these tools:
{"name": "calculate", "description": "Work out an expression.", "parameters": {"type": "object", "properties":
{{- ' ' }}{"expression": {"type": "string"}}, "required": ["expression"]}}

To call one, write:
<tool_call>{"name": "the tool's name", "arguments": {"its argument": "the value"}}</tool_call><|im_end|>{{ '\n' }}
{%- endif -%}
{%- for message in messages -%}
{{ '<|im_start|>' + ('user\nResult: ' if message.role == 'tool' else message.role + '\n') + (message.content or '') }}
{%- for call in message.tool_calls or [] -%}
<tool_call>{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}</tool_call>
{%- endfor -%}
{{ '<|im_end|>\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""
TOOL_RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}

_RESULT_TOKENS = 24
"""TRL's limit counts a tool's result and the markers around it, which Rollwright's does not."""


class Logs:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._began, self.tokens = args, 0.0, 0

    def begin_step(self, _: Any, state: Any, __: Any, **kwargs: Any) -> None:
        self._append("trace.json", {"step": state.global_step, "ts": time.time() * 1e6})
        self._began = time.perf_counter()

    def end_step(self, _: Any, state: Any, __: Any, model: Any, **kwargs: Any) -> None:
        seconds, args = time.perf_counter() - self._began, self._args
        row = {"step": state.global_step, "time/step": seconds, "tokens/generated": self.tokens}
        self._append("metrics.jsonl", row)
        args.seconds -= seconds
        if state.global_step % args.every == 0 or args.seconds <= 0:
            self._evaluate(state.global_step, model)

    def _evaluate(self, step: int, model: Any) -> None:
        """Every trainer's models are scored by the same program, with their original tokenizer."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)
            assert self._scorer.stdin and self._scorer.stdout
            print(folder, file=self._scorer.stdin, flush=True)
            row = json.loads(self._scorer.stdout.readline())
        self._append("eval.jsonl", row | {"step": step})

    @cached_property
    def _scorer(self) -> subprocess.Popen[str]:
        command = [self._args.python, Path(__file__).with_name("scorer.py"), self._args.config]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _append(self, log: str, row: dict[str, Any]) -> None:
        with (self._args.out / log).open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)


def reward_of(project: Path, logs: Logs) -> Callable[..., list[float]]:
    score = runpy.run_path(str(project / "reward.py"))["score"]

    def one(completion: Any, label: Any) -> float:
        response = completion if isinstance(completion, str) else completion[-1].get("content", "")
        more = {"conversation": completion} if "conversation" in inspect.signature(score).parameters else {}
        result = score(response=response, label=label, **more)
        return float(result["score"] if isinstance(result, dict) else result)

    def reward(completions: list[Any], completion_ids: list[list[int]], label: list[Any], **_: Any) -> list[float]:
        logs.tokens = sum(map(len, completion_ids))
        return list(map(one, completions, label))

    return reward


def calculator_of(project: Path) -> Callable[[str], float]:
    work_out = runpy.run_path(str(project / "tools.py"))["calculate"]

    def calculate(expression: str) -> float:
        """Work out an expression.

        Args:
            expression: The expression.
        """
        return work_out(expression)

    return calculate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--python", required=True, help="one that has Rollwright, for the evaluations")
    parser.add_argument("--settings", type=json.loads, required=True, help="arguments of GRPOConfig")
    parser.add_argument("--every", type=int, required=True, help="steps between evaluations")
    parser.add_argument("--seconds", type=float, required=True, help="also evaluate once its steps have taken so long")
    parser.add_argument("--unsloth", action="store_true")
    args = parser.parse_args()
    if args.unsloth:
        from unsloth import FastLanguageModel  # first, since it patches the others
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    project, task, logs = args.config.parent, tomllib.loads(args.config.read_text("utf-8")), Logs(args)
    name, tools = task["model"], [calculator_of(project)] if "agent" in task else None
    if args.unsloth:
        options = {"load_in_4bit": False, "full_finetuning": True, "use_gradient_checkpointing": False}
        model, tokenizer = FastLanguageModel.from_pretrained(name, dtype=torch.float32, **options)
    else:
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
            AutoTokenizer.from_pretrained(name),
        )
    if tools:
        tokenizer.chat_template, tokenizer.response_template = TOOL_TEMPLATE, TOOL_RESPONSES
    rows = list(map(json.loads, (project / "train.jsonl").read_text("utf-8").splitlines()))
    for row in rows:
        if isinstance(row["prompt"], str) and not task["data"]["raw"]:
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]

    config = GRPOConfig(
        output_dir=str(args.out),
        max_completion_length=task["rollout"]["max_new_tokens"] + (_RESULT_TOKENS if tools else 0),
        max_tool_calling_iterations=task["agent"]["max_turns"] - 1 if tools else None,
        generation_kwargs={"max_new_tokens": task["agent"]["max_turn_tokens"]} if tools else None,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"max_steps": 100 * task["steps"]} | args.settings,
    )
    callback = TrainerCallback()
    callback.on_step_begin, callback.on_step_end = logs.begin_step, logs.end_step
    data, reward = Dataset.from_list(rows), reward_of(project, logs)
    GRPOTrainer(model, reward, config, data, processing_class=tokenizer, tools=tools, callbacks=[callback]).train()


if __name__ == "__main__":
    main()
