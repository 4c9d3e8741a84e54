"""The [reward] section."""

from typing import Annotated

from pydantic import Field

from rollwright.section import Function, MayChange, Section


class RewardConfig(Section):
    """How a response is scored."""

    name: Function
    """`math`, `gsm8k`, `geo3k`, `file.py:function` or `package.module:function`. From Python, also a callable."""
    strict: bool = False
    r"""For the built-ins: only an answer in `\boxed{}` or after `####` counts."""
    timeout: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Seconds for one call, not counting its wait for a worker. Unset: 10 for a built-in, 120 for your own."""
    workers: Annotated[int, MayChange] = Field(default=2, ge=1)
    """Calls at once, for a function that is not async."""
