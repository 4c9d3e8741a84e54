"""The Responses API's kinds of tool, each shown to the model as a plain function."""

import json
from collections.abc import Sequence

from rollwright.agents.endpoint.api import Json
from rollwright.agents.messages import Refused, ToolCall

_DEFAULT_NAMESPACE = "functions"
_TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponsesTools:
    """A custom tool takes its text as the argument `input`, and a namespace's tool is named `namespace.tool`."""

    def __init__(self, tools: Sequence[Json], items: Sequence[Json]) -> None:
        """Tools may also come among the input `items`, as Codex sends them for OpenAI's newer models."""
        self._by_name: dict[str, Json] = {}
        self.left_out: list[str] = []
        """The types of the tools that OpenAI would run, or that only its own models know."""
        added = [tool for item in items if item.get("type") == "additional_tools" for tool in _tools_in(item)]
        for tool in [*tools, *added]:
            if tool.get("type") == "namespace":
                for member in _tools_in(tool):
                    self._add(member | {"namespace": tool.get("name")})
            else:
                self._add(tool)

    @property
    def functions(self) -> list[Json]:
        return [
            (_as_function(tool) if _is_custom(tool) else tool) | {"name": name} for name, tool in self._by_name.items()
        ]

    def item_of(self, call: ToolCall) -> Json:
        """Return the output item for a call that the model has written."""
        tool = self._by_name.get(call.name, {"name": call.name})
        item = {"call_id": call.id, "status": "completed"} | {
            key: tool[key] for key in ("name", "namespace") if key in tool
        }
        if _is_custom(tool) and call.arguments.keys() == {"input"} and isinstance(call.arguments["input"], str):
            return {"type": "custom_tool_call", "id": f"ctc_{call.id}", **item, "input": call.arguments["input"]}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {"type": "function_call", "id": f"fc_{call.id}", **item, "arguments": arguments}

    def _add(self, tool: Json) -> None:
        if tool.get("type") not in ("function", "custom"):
            self.left_out.append(str(tool.get("type")))
        elif name := full_name(tool):
            self._by_name[name] = tool
        else:
            raise Refused(f"A tool must be a function with a name, which {tool!r:.80} is not.")


def call_of(item: Json) -> Json:
    """Turn an input item back into the call that the model wrote."""
    arguments = {"input": item.get("input")} if item["type"] == "custom_tool_call" else item.get("arguments")
    return {"id": item.get("call_id"), "function": {"name": full_name(item), "arguments": arguments}}


def full_name(named: Json) -> str | None:
    if not isinstance(name := named.get("name"), str):
        return None
    namespace = named.get("namespace") or _DEFAULT_NAMESPACE
    return name if namespace == _DEFAULT_NAMESPACE else f"{namespace}.{name}"


def _tools_in(holder: Json) -> list[Json]:
    tools = holder.get("tools")
    if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
        raise Refused(f"The {holder['type']} needs a list of tools, but has {tools!r:.80}.")
    return tools


def _is_custom(tool: Json) -> bool:
    return tool.get("type") == "custom"


def _as_function(custom: Json) -> Json:
    description, form = custom.get("description") or "", custom.get("format")
    if isinstance(form, dict) and form.get("definition"):
        description = f"{description}\nThe input follows this {form.get('syntax')} grammar:\n{form['definition']}"
    return {"description": description, "parameters": _TEXT_PARAMETERS}
