"""An agent of the OpenAI Agents SDK with a shell and a typed result. It runs in the programs' environment."""

import asyncio
import subprocess
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel


class Report(BaseModel):
    done: bool


@function_tool
def shell(command: str) -> str:
    """Run a shell command."""
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=30, check=True).stdout


async def main():
    set_tracing_disabled(True)
    agent = Agent("worker", instructions="Do the task.", model="policy", tools=[shell], output_type=Report)
    result = Runner.run_streamed(agent, sys.stdin.read())
    async for _ in result.stream_events():
        pass
    print(repr(result.final_output))


asyncio.run(main())
