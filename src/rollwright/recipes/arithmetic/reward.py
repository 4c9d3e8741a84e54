"""A reward names the arguments that it wants: response, answer, reasoning, label, prompt, rollout, or any column."""

import re


def score(response: str, label: int) -> float:
    """1 if the last number in the response is the right one."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return float(bool(numbers) and float(numbers[-1]) == label)
