"""The `reasoning_gym` reward: each task's own grader."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from rollwright.data.readers import gym_task
from rollwright.rewards.graders.answers import last_marks, shown, tagged_answer
from rollwright.rewards.graders.markup import without_turn_end


def reasoning_gym(
    answer: str, question: str, metadata: Mapping[str, Any], label: object = None, task_options: object = None
) -> dict[str, Any]:
    text = without_turn_end(answer)
    found = shown(tagged_answer(text) or _marked(text)) or text.strip()
    task = _task(metadata["source_dataset"], json.dumps(task_options or {}))
    entry = {"question": question, "answer": label, "metadata": metadata}
    try:
        score = task.score_answer(found, entry)
    except Exception as error:  # some graders raise on an answer of the wrong form
        task.score_answer(label, entry)  # if the task's own answer fails too, the fault is not the model's
        return {"score": 0.0, "accuracy": 0.0, "extracted": found, "raised": type(error).__name__}
    return {"score": score, "accuracy": float(score >= 1), "extracted": found}


def _marked(text: str) -> list[str]:
    """All of the line after #### counts, since a task's answer may be words that begin with a number."""
    marks = last_marks(text)
    if marks and text.startswith("####", marks[-1].start):
        return [text[marks[-1].start :].lstrip("# \n").partition("\n")[0].strip()]
    return [mark.text for mark in marks]


@functools.cache
def _task(name: str, options: str) -> Any:
    return gym_task(name, json.loads(options))
