"""The `reasoning_gym` reward: each task's own grader."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from rollwright.data.readers.gym import make_task
from rollwright.rewards.graders.answers import marked_answer, tagged_answer


def reasoning_gym(
    answer: str, question: str, metadata: Mapping[str, Any], label: object = None, task_options: object = None
) -> dict[str, Any]:
    found = tagged_answer(answer) or marked_answer(answer) or answer.strip()
    task = _task(metadata["source_dataset"], json.dumps(task_options or {}))
    entry = {"question": question, "answer": label, "metadata": metadata}
    try:
        score = task.score_answer(found, entry)
    except Exception as error:  # some graders raise on an answer of the wrong form
        task.score_answer(label, entry)  # if the task's own answer fails too, the fault is not the model's
        return {"score": 0.0, "accuracy": 0.0, "extracted": found, "raised": type(error).__name__}
    return {"score": score, "accuracy": float(score >= 1), "extracted": found}


@functools.cache
def _task(name: str, options: str) -> Any:
    return make_task(name, json.loads(options))
