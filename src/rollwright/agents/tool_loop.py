"""Let the model call tools until it answers without one."""

import logging
from collections.abc import Mapping
from typing import Any

from rollwright.agents.messages import Ask, Reply, ToolCall
from rollwright.agents.session import Session
from rollwright.agents.tools import Tool, as_content, shortened
from rollwright.core.errors import CallFailed
from rollwright.core.redaction import scrubbed
from rollwright.core.types import Content
from rollwright.runtime.executor import Executor
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)


async def use_tools(session: Session, messages: list[Any], tools: Mapping[str, Tool]) -> Reply:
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
            if (tool := tools.get(call.name)) is None:  # the session has counted it
                content: Content = f"Error: there is no tool {call.name!r:.80}, only {', '.join(tools)}"
            else:
                content = await _result(session, call, tool)
            messages.append({"role": "tool", "content": content, "tool_call_id": call.id, "name": call.name})


async def _result(session: Session, call: ToolCall, tool: Tool) -> Content:
    config = session.config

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
            result = await Executor(tool.run, "tool", session.tool_limits, affinity=tool.affinity).call(**arguments)
        return as_content(result, config.max_result_chars)
    except CallFailed as failure:
        if failure.is_overrun:
            return failed("tool_timeouts", f"{tool.name} gave no result within {config.tool_timeout:g} s", "was late")
        return failed("tool_errors", f"{failure.kinds[0]}: {failure.__cause__}", f"raised {failure.kinds[0]}")
    except ValueError as error:  # such as a damaged image, or a number with too many digits to print
        return failed("tool_errors", f"the result cannot be shown: {error}", "gave something unfit")
    finally:
        if tool.affinity is not None:  # a tool that has run is never called again
            tool.affinity.may_restart = False
