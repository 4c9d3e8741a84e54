"""A reward function: where it comes from, which arguments it wants, and what it may return."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollwright.errors import InputError, suggest
from rollwright.plugins import load_plugin
from rollwright.rewards.answers import label_text, split_reasoning
from rollwright.rewards.gsm8k import label_number
from rollwright.types import Prompt, Reward, Rollout

ARGUMENTS = ("response", "answer", "reasoning", "label", "prompt", "rollout")
"""These come before any column of the same name."""


@dataclass(frozen=True)
class Builtin:
    location: str
    read_label: Callable[[object], object]
    """Raises ValueError for a label that no response could match."""


BUILTINS = {
    "geo3k": Builtin("rollwright.rewards.geo3k:geo3k", label_text),
    "gsm8k": Builtin("rollwright.rewards.gsm8k:gsm8k", label_number),
    "math": Builtin("rollwright.rewards.symbolic:math", label_text),
}


def load_function(name: str, *, strict: bool) -> Callable[..., Any]:
    if name in BUILTINS:
        return functools.partial(load_plugin(BUILTINS[name].location, "reward", ()), strict=strict)
    return load_plugin(name, "reward", BUILTINS)


class Signature:
    """The arguments that a function names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        if unnamed := [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]:
            raise InputError(f"A reward's arguments are passed by name, and {unnamed[0]!r} is positional-only.")
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._names = {each.name for each in named}
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if isinstance(function, functools.partial):
            self._names -= set(function.keywords)

    def check(self, prompt: Prompt) -> None:
        for name in self._required:
            if name == "label" and prompt.label is None:
                raise InputError(
                    f"The reward needs a label, and {prompt.id} has none. Its columns are "
                    f"{', '.join(map(repr, prompt.columns))}. Fill it in, or name its column with data.label_key."
                )
            if name not in ARGUMENTS and name not in prompt.columns:
                known = list(dict.fromkeys([*ARGUMENTS, *map(str, prompt.columns)]))
                raise InputError(
                    f"The reward has an argument {name!r}, and {prompt.id} has no such column. "
                    f"It can ask for: {', '.join(known)}.{suggest(name, known)}"
                )

    def arguments(self, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        reasoning, answer = split_reasoning(rollout.response, opened=rollout.starts_in_reasoning)
        values = (rollout.response, answer, reasoning, prompt.label, prompt.content, rollout.lightened())
        offered = {**prompt.columns, **dict(zip(ARGUMENTS, values, strict=True))}
        return {name: value for name, value in offered.items() if self._takes_all or name in self._names}


def to_reward(result: object) -> Reward:
    """Check what a reward function returned. Its parts are reduced to what JSON can hold."""
    parts = dict(result) if isinstance(result, Mapping) else {"score": result}
    score = _plain(parts.pop("score", None))
    if not isinstance(score, int | float) or not math.isfinite(score):
        raise ValueError(f"a reward must be a finite number, or a dict with one as 'score', but it is {result!r:.200}")
    parts = {str(name): _plain(value) for name, value in parts.items()}
    if not isinstance(accuracy := parts.get("accuracy", 0), int | float) or not 0 <= accuracy <= 1:
        raise ValueError(f"a reward's 'accuracy' must be a number from 0 to 1, but it is {accuracy!r:.200}")
    return Reward(float(score), parts)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's scalars and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return float(value) if hasattr(value, "__float__") else repr(value)
