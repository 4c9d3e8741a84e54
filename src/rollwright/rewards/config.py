"""The [reward] section."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from rollwright.section import MayChange, Section


def _read_reward(value: object) -> str | Callable[..., Any]:
    if isinstance(value, str) or callable(value):
        return value
    raise ValueError("should be a built-in's name, 'file.py:function' or 'package.module:function'")


def name_of(reward: str | Callable[..., Any]) -> str:
    return reward if isinstance(reward, str) else f"<function {getattr(reward, '__name__', type(reward).__name__)}>"


Function = Annotated[str | Callable[..., Any], PlainValidator(_read_reward), PlainSerializer(name_of, when_used="json")]


class RewardConfig(Section):
    """How a response is scored."""

    name: Function
    """`math`, `gsm8k`, `file.py:function` or `package.module:function`. From Python, also the function itself."""
    strict: bool = False
    r"""For the built-ins: only an answer in `\boxed{}` or after `####` counts."""
    timeout: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Seconds for one call, not counting its wait for a worker. Unset: 10 for a built-in, 120 for your own."""
    workers: Annotated[int, MayChange] = Field(default=2, ge=1)
    """Calls at once, for a function that is not async."""
