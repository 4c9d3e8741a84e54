"""Plain functions as tools: a schema from the signature and the docstring, and arguments checked against it."""

import copy
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import docstring_parser
from PIL import Image
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from rollwright.agents.messages import read_content
from rollwright.core.errors import InputError
from rollwright.core.types import Message
from rollwright.runtime.executor import ThreadAffinity
from rollwright.runtime.plugins import Parameters, name_of


class Tool:
    def __init__(self, function: Callable[..., Any], affinity: ThreadAffinity | None = None) -> None:
        """A method of an environment has its instance's `affinity`."""
        self.run, self.name, self.affinity = function, name_of(function), affinity
        if inspect.isgeneratorfunction(function):
            self.run = functools.wraps(function)(lambda **arguments: list(function(**arguments)))
        if not re.fullmatch(r"[\w.-]+", self.name) or self.name == "lambda":
            raise InputError("A tool needs a name that the model can call it by. Define it with def.")
        (parameters := Parameters(function)).require_keywords(f"tool {self.name}")
        doc = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
        described = {each.arg_name: each.description for each in doc.params if each.description}
        try:
            hints = inspect.signature(function, eval_str=True).parameters
            # By alias, because an argument may be named like an attribute of the model.
            fields: dict[str, Any] = {
                f"field_{index}": _field(hints[name], described.get(name))
                for index, name in enumerate(parameters.named)
            }
            settings = ConfigDict(extra="allow" if parameters.takes_all else "forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=settings, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (NameError, PydanticUserError) as error:
            raise InputError(
                f"The arguments of the tool {self.name} must have types that JSON can hold, such as str, int, "
                f"list[float] or a dataclass. {str(error).partition('. ')[0]}."
            ) from None
        self._names = dict(zip(fields, parameters.named, strict=True))
        schema = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
        summary = "\n\n".join(filter(None, (doc.short_description, doc.long_description)))
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": summary, "parameters": schema},
        }

    def arguments(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Raises ValueError, with a text for the model."""
        try:
            checked = self._arguments.model_validate(copy.deepcopy(written))  # or a tool could change the history
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ValueError(f"wrong arguments for {self.name}. {'; '.join(problems)}") from None
        return {name: getattr(checked, field) for field, name in self._names.items()} | (checked.model_extra or {})


def by_name(given: Iterable[Tool]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in given:
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are called {tool.name}.")
    return tools


def as_content(result: object, max_chars: int) -> str | list[Message]:
    """Text stays as it is, images and lists of content parts become parts, and all else becomes JSON."""
    if isinstance(result, Image.Image):
        result = [{"type": "image", "image": result}]
    if isinstance(result, list) and result and all(map(_is_part, result)):
        return _shortened_content(read_content(result), max_chars)
    try:
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        text = str(result)
    return shortened(text, max_chars)


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _shortened_content(content: str | list[Message], limit: int) -> str | list[Message]:
    """The limit is for all the text together. Where there is more, it is joined and follows the images."""
    if isinstance(content, str):
        return shortened(content, limit)
    texts = [part["text"] for part in content if "text" in part]
    if sum(map(len, texts)) <= limit:
        return content
    images = [part for part in content if "image" in part]
    return [*images, {"type": "text", "text": shortened("\n".join(texts), limit)}]


def _is_part(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return (
        isinstance(value.get("text"), str)
        if value.get("type") == "text"
        else value.get("type") == "image" and "image" in value
    )


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    about = Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    return Annotated[kind, about], ... if parameter.default is parameter.empty else parameter.default


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and every token of a schema is read in every rollout."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
