"""Two OpenEnv servers: `games.py walk PORT` takes moves, one session at a time, and `games.py bell PORT` has a tool."""

import sys
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    move: Literal["x", "y"]


class Place(Observation):
    left: int


class Walk(Environment):
    state = State()

    def reset(self, distance=2):
        self.left = distance
        return Place(left=self.left)

    def step(self, action):
        self.left += -1 if action.move == "x" else 1
        return Place(left=self.left, done=not self.left, reward=-0.25 if self.left else 1.0)


class Bell(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("bell")

        @tools.tool
        def ring(times: int) -> str:
            """Ring the bell."""
            return "ding" * times

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise ValueError("only tools are taken")

    async def step_async(self, action, **more):
        observation = await super().step_async(action, **more)
        observation.reward = 0.5 * isinstance(action, CallToolAction)
        return observation


if __name__ == "__main__":
    parts = {"walk": (Walk, Move, Place), "bell": (Bell, CallToolAction, CallToolObservation)}[sys.argv[1]]
    uvicorn.run(create_app(*parts), host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
