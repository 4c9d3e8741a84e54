"""The base class of every config section, and the kinds of field that several have."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationInfo, field_validator
from pydantic_core import ErrorDetails


class Section(BaseModel):
    """Immutable settings that refuse unknown keys. A field's docstring is its help text and its reference entry."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would read `steps = true` as 1."""
        if isinstance(value, bool) and not is_switch(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("should not be true or false")
        return value


def is_switch(annotation: Any) -> bool:
    """Whether a field of this type takes true and false."""
    return bool in (annotation, *get_args(annotation))


def given(settings: Section | Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without the defaults that a section filled in, since some depend on others."""
    if isinstance(settings, Section):
        return {name: value for name, value in settings if name in settings.model_fields_set}
    return dict(settings)


def problem_in(error: ErrorDetails) -> str:
    """Say what is wrong with a value, in words that can follow its name: those of our validator, or of pydantic."""
    return str(error["ctx"]["error"]) if error["type"] == "value_error" else error["msg"].removeprefix("Input ")


class MayChange:
    """In a field's `Annotated` type: the setting may differ when a run is resumed."""


def _read_function(value: object) -> str | Callable[..., Any]:
    if isinstance(value, str) or callable(value):
        return value
    raise ValueError("should be a built-in's name, 'file.py:function' or 'package.module:function'")


def _name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"


Function = Annotated[
    str | Callable[..., Any], PlainValidator(_read_function), PlainSerializer(_name_of, when_used="json")
]
