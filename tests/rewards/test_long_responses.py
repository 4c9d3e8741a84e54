"""A model that is stuck repeats itself up to the length limit, and its response must still be graded quickly."""

import time

import pytest

from tests.rewards.grading import graded

REPEATS = ["#", r"\(1", r"\[", r"\boxed{", "1", "answer ", "<answer>", "```a\n", "<|a|>x", " ", "*"]
ROWS = {
    "gsm8k": (7, {}),
    "math": (7, {}),
    "dapo": (7, {}),
    "gpqa": ("B", {"choices": ["oxygen", "1"]}),
    "f1": ("seven", {}),
    "json": ({"a": 7}, {}),
    "countdown": (7, {"nums": [3, 4]}),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_repetitive_response_is_graded_in_linear_time(name):
    """Each takes some hundredths of a second, and would take from 10 seconds to minutes in quadratic time."""
    label, columns = ROWS[name]
    graded(name, r"\boxed{x}", label, **columns)  # which imports the grader
    for repeat in REPEATS:
        start = time.process_time()
        accuracy = graded(name, "So " + repeat * (30_000 // len(repeat)) + "x", label, **columns)["accuracy"]
        assert (accuracy, time.process_time() - start < 1) == (0, True), repeat
