"""The [reward] section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollwright.core.section import Function, MayChange, Section

ConventionName = Literal["auto", "rollwright", "group", "trl", "verl", "verl_batch", "slime", "slime_group"]


class Grading(Section):
    """One reward function. A bare name stands for a table with only that."""

    name: Function | None = None
    """A built-in such as `math`, or `file.py:function`, or `package.module:function`, or a reward model's folder or
    its name on the hub. From Python, also a callable."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A built-in's or a reward model's settings, or further keyword arguments for your own function."""
    strict: bool = False
    r"""For `math` and its kin: only an answer in `\boxed{}` or after `####` counts."""
    convention: ConventionName = "auto"
    """How your function is called. `auto` tells by its arguments."""
    completions: Literal["auto", "messages", "text"] = "auto"
    """What a TRL function or a reward model gets as prompts and completions. `auto` is TRL's rule: messages if the
    prompt is messages."""
    on_error: dict[str, float] = Field(default_factory=dict)
    """Scores for exceptions, by their class's name, such as `{JSONDecodeError = 0}`. Any other is a failure."""
    timeout: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Seconds for one call, not counting its wait for a turn. Unset: 10 for a built-in, 900 for `remote`,
    `judge`, `rank` and a reward model, 120 for your own."""
    memory_gb: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """A worker process that holds more is killed. Unset: 2 for a built-in, 8 for your own, and no limit for a
    reward model."""
    workers: Annotated[int | None, MayChange] = Field(default=None, ge=1)
    """Calls at once. Unset: 2, or 64 for an async function. A reward model always takes one at a time."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: object) -> object:
        return value if isinstance(value, Mapping | Section) else {"name": value}


class Part(Grading):
    name: Function
    weight: float = 1.0
    log_as: str | None = Field(default=None, min_length=1)
    is_accuracy: bool = False


class Sum(Grading):
    parts: tuple[Part, ...] = ()
    """Instead of `name`: a weighted sum. Each is a table of the keys above, and perhaps `weight`, `log_as` and
    `is_accuracy`."""

    @model_validator(mode="after")
    def _one_or_several(self) -> Self:
        if self.parts and self.name is not None:
            raise ValueError("set a reward's name or its parts, not both")
        if self.parts and (self.options or self.convention != "auto"):
            raise ValueError("options and convention belong in one of a reward's parts, and not beside them")
        return self

    @property
    def is_set(self) -> bool:
        return self.name is not None or bool(self.parts)


class RewardConfig(Sum):
    """How a response is scored."""

    by_source: dict[str, Sum] = Field(default_factory=dict)
    """Another reward for some rows, by the name of their source or by their `data_source` column. Each is a name, or
    a table of the keys above."""

    @model_validator(mode="after")
    def _each_source_has_one(self) -> Self:
        if empty := [source for source, each in self.by_source.items() if not each.is_set]:
            raise ValueError(f"reward.by_source gives {empty[0]!r} neither a name nor parts")
        return self
