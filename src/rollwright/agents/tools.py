"""Plain functions as tools: their schemas, and the loop in which the model calls them."""

import copy
import functools
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import docstring_parser
from PIL import Image
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from rollwright.agents.messages import Ask, Reply, ToolCall, read_content
from rollwright.agents.server_tools import ServerTool, ToolFailed
from rollwright.agents.session import Session
from rollwright.core.errors import CallFailed, InputError
from rollwright.core.prompts import Content, Message
from rollwright.core.redaction import scrubbed
from rollwright.runtime.executor import Executor, PlainThread
from rollwright.runtime.plugins import Parameters, name_of
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)


class Tool:
    """A user's function as a tool. Its schema comes from the function's signature and docstring."""

    def __init__(self, function: Callable[..., Any], thread: PlainThread | None = None) -> None:
        """A method of an environment runs on its instance's `thread`."""
        self.run, self.name, self.thread = function, name_of(function), thread
        if inspect.isgeneratorfunction(function):
            self.run = functools.wraps(function)(lambda **arguments: list(function(**arguments)))
        if not re.fullmatch(r"[\w.-]+", self.name) or self.name == "lambda":
            raise InputError("A tool needs a name that the model can call it by. Define it with def.")
        parameters = Parameters(function)
        parameters.require_keywords(f"tool {self.name}")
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
        """Check what the model wrote against the signature, or raise ValueError with a text for the model."""
        try:
            checked = self._arguments.model_validate(copy.deepcopy(written))  # or a tool could change the history
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ValueError(f"wrong arguments for {self.name}. {'; '.join(problems)}") from None
        return {name: getattr(checked, field) for field, name in self._names.items()} | (checked.model_extra or {})


def by_name(given: Iterable[Tool | ServerTool]) -> dict[str, Tool | ServerTool]:
    tools: dict[str, Tool | ServerTool] = {}
    for tool in given:
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are called {tool.name}.")
    return tools


async def use_tools(session: Session, messages: list[Any], tools: Mapping[str, Tool | ServerTool]) -> Reply:
    """Run the model's calls until a reply has none, and append all to `messages`.

    A reply's calls run in order, since one may depend on the state that another left.
    """
    schemas = [tool.schema for tool in tools.values()]
    while True:
        reply = await session.chat(Ask(messages, schemas))
        messages.append(reply.message)
        if reply.malformed is not None:
            messages.append({"role": "tool", "content": f"Error: the call cannot be read: {reply.malformed}"})
        elif not reply.tool_calls:
            return reply
        for call in reply.tool_calls:
            if (tool := tools.get(call.name)) is None:  # the session has counted it
                content: Content = f"Error: there is no tool {call.name!r:.80}, only {', '.join(tools)}"
            else:
                content = await _result(session, call, tool)
            messages.append({"role": "tool", "content": content, "tool_call_id": call.id, "name": call.name})


async def _result(session: Session, call: ToolCall, tool: Tool | ServerTool) -> Content:
    config = session.config
    late = f"{tool.name} gave no result within {config.tool_timeout:g} s"

    def failed(count: str, problem: str, warning: str | None = None) -> str:
        session.counts[count] += 1
        if warning is not None and (warning := f"The tool {tool.name} {warning}") not in session.warned:
            session.warned.add(warning)
            log.warning("%s, which the model gets as its result: %.200s", warning, scrubbed(problem))
        return shortened(f"Error: {scrubbed(problem)}", config.max_result_chars)

    try:
        arguments = tool.arguments(call.arguments)
    except ValueError as error:
        return failed("malformed_calls", str(error))
    try:
        with span("tool", tool=tool.name):
            if isinstance(tool, ServerTool):
                result = await tool.call(arguments)
            else:
                executor = Executor(tool.run, "tool", session.tool_limits, own_thread=tool.thread)
                result = await executor.call(**arguments)
        return _as_content(result, config.max_result_chars)
    except ToolFailed as failure:
        return failed("tool_errors", str(failure), "gave an error")
    except TimeoutError:
        return failed("tool_timeouts", late, "was late")
    except CallFailed as failure:
        if isinstance(tool, ServerTool):  # the server is at fault, so the rollout fails
            raise
        if failure.is_overrun:
            return failed("tool_timeouts", late, "was late")
        return failed("tool_errors", f"{failure.kinds[0]}: {failure.__cause__}", f"raised {failure.kinds[0]}")
    except ValueError as error:  # such as a damaged image, or a number with too many digits to print
        return failed("tool_errors", f"the result cannot be shown: {error}", "gave something unfit")


def _as_content(result: object, max_chars: int) -> str | list[Message]:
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
    if value.get("type") == "text":
        return isinstance(value.get("text"), str)
    return value.get("type") == "image" and "image" in value


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    about = Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    return Annotated[kind, about], ... if parameter.default is parameter.empty else parameter.default


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and every token of a schema is read in every rollout."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
