"""What an environment says of a rollout, in one form for both of the library's interfaces."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outcome:
    score: float | None = None
    parts: dict[str, float | None] = field(default_factory=dict)
    """The rubric's rewards before their weights, and its metrics."""
    error: str | None = None
    in_rubric: bool = False
    """Whether the error is that of a reward function."""
    needs_restart: bool = False
    """Whether the error has left the environment unable to score."""


Play = Callable[[Any, str], Awaitable[Outcome]]
"""A function that plays one task, given the task and the model's base URL."""
