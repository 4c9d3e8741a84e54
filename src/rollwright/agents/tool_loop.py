"""Let the model call tools until it answers without one."""

import asyncio
from collections.abc import Mapping
from typing import Any

from rollwright.agents.config import AgentConfig
from rollwright.agents.messages import Reply, ToolCall
from rollwright.agents.session import Ask, Session
from rollwright.agents.tools import Tool, as_content, shortened
from rollwright.lanes import Lane, Raised
from rollwright.trace import span
from rollwright.types import Content


async def use_tools(
    session: Session, lane: Lane, config: AgentConfig, messages: list[Any], tools: Mapping[str, Tool]
) -> Reply:
    """Appends to `messages`. A reply's calls run in order, since one may depend on the state that another left."""
    schemas = [tool.schema for tool in tools.values()]
    while True:
        reply = await session.chat(Ask(messages, schemas))
        messages.append(reply.message)
        if reply.malformed is not None:
            messages.append({"role": "tool", "content": f"Error: the call cannot be read: {reply.malformed}"})
        elif not reply.tool_calls:
            return reply
        for call in reply.tool_calls:
            content = await _result(session, lane, config, call, tools)
            messages.append({"role": "tool", "content": content, "tool_call_id": call.id, "name": call.name})


async def _result(
    session: Session, lane: Lane, config: AgentConfig, call: ToolCall, tools: Mapping[str, Tool]
) -> Content:
    try:
        if (tool := tools.get(call.name)) is None:
            raise ValueError(f"there is no tool {call.name!r}, only {', '.join(tools)}")
        arguments = tool.arguments(call.arguments)
    except ValueError as error:
        count, problem = "malformed_calls", str(error)
    else:
        try:
            async with asyncio.timeout(config.tool_timeout):
                with span("tool", tool=tool.name):
                    return as_content(await lane.call(tool.function, arguments), config.max_result_chars)
        except TimeoutError:
            count, problem = "tool_timeouts", f"{call.name} gave no result within {config.tool_timeout:g} s"
        except Raised as raised:
            count, problem = "tool_errors", f"{type(raised.error).__name__}: {raised.error}"
        except ValueError as error:  # such as a number with too many digits to print
            count, problem = "tool_errors", f"the result cannot be shown: {error}"
    session.counts[count] += 1
    return shortened(f"Error: {problem}", config.max_result_chars)
