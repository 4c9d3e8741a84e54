"""A tool that a server describes with a JSON schema, and runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

from rollwright.core.errors import CallFailed


class ToolFailed(Exception):
    """The server says that the call went wrong. The model gets the message as the result."""


@dataclass(frozen=True)
class ServerTool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[object]]
    """It raises `ToolFailed`, `TimeoutError` after `agent.tool_timeout`, or `CallFailed` if the server is at fault."""

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def arguments(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Check what the model wrote against the schema, or raise ValueError with a text for the model."""
        if problems := problems_with(written, self.parameters):
            raise ValueError(f"wrong arguments for {self.name}. {problems}")
        return dict(written)


def problems_with(value: object, schema: Mapping[str, Any]) -> str:
    """Say why a value does not fit a server's schema. The empty registry keeps a `$ref` from being downloaded."""
    try:
        errors = list(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
    except Exception as error:  # a faulty schema can raise any kind
        raise CallFailed(f"The server's schema cannot be applied. {type(error).__name__}: {error!s:.200}") from None
    return "; ".join(": ".join([*map(str, each.absolute_path), each.message]) for each in errors)
