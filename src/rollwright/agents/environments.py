"""A stateful environment: made and reset for one rollout, asked for its reward, and always closed."""

import contextlib
import inspect
import json
import logging
from collections.abc import Callable
from typing import Any, Self

from rollwright.agents.config import AgentConfig
from rollwright.agents.tools import Tool
from rollwright.core.errors import CallFailed, InputError
from rollwright.core.prompts import Prompt
from rollwright.runtime.event_loop import uncancellable
from rollwright.runtime.executor import Executor, Limits, PlainThread
from rollwright.runtime.plugins import Parameters, name_of, require_signature
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)

_TEARDOWNS = ("aclose", "close")
_NO_TOOLS = ("reset", "get_reward", *_TEARDOWNS)


class EnvironmentInstance:
    """One instance of a user's class, within an `async with` block. Its methods raise `CallFailed`."""

    def __init__(self, factory: Callable[..., Any], config: AgentConfig) -> None:
        self._factory, self._options = factory, config.options
        self._limits = Limits(config.environment_timeout, "agent.environment_timeout")
        self._thread = PlainThread()
        self.instance: Any = None

    async def __aenter__(self) -> Self:
        try:
            await uncancellable(self._make())  # or what the constructor has begun would never be closed
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        teardowns = [getattr(self.instance, name) for name in _TEARDOWNS if hasattr(self.instance, name)]
        try:
            if teardowns:
                await uncancellable(self._call(teardowns[0]))
        except CallFailed as error:
            log.warning("An environment could not be closed: %.200s", str(error).rpartition("\n")[2])
        finally:
            self._thread.close()

    @property
    def tools(self) -> list[Tool]:
        """Its public methods, as tools. They are looked up on the class, so that no property is evaluated."""
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        names = [name for name, _ in methods if not name.startswith("_") and name not in _NO_TOOLS]
        return [Tool(getattr(self.instance, name), self._thread) for name in names]

    def require_shape(self) -> None:
        if not callable(getattr(self.instance, "reset", None)):
            name = type(self.instance).__name__
            raise InputError(f"The environment {name} has no method reset. It must have `def reset(self, **row)`.")
        Parameters(self.instance.reset).require_keywords("environment's reset")
        for method in ("get_reward", *_TEARDOWNS):
            if hasattr(self.instance, method):
                require_signature(getattr(self.instance, method), f"environment's {method}", f"{method}(self)")

    async def reset(self, prompt: Prompt) -> Any:
        seen = await self._call(self.instance.reset, **Parameters(self.instance.reset).pick(offered_to_reset(prompt)))
        if not isinstance(seen, str | list | None):
            raise CallFailed(f"An environment's reset must return None, text or content parts, not {seen!r:.80}.")
        return seen

    async def reward(self) -> Any:
        return await self._call(self.instance.get_reward) if hasattr(self.instance, "get_reward") else None

    async def state(self) -> dict[str, Any]:
        """Return its public attributes and properties that JSON can hold, for rewards to see after it is closed."""

        def read() -> dict[str, Any]:
            state = {}
            for name in (each for each in dir(self.instance) if not each.startswith("_")):
                with contextlib.suppress(Exception):
                    state[name] = json.loads(json.dumps(getattr(self.instance, name), default=_as_list))
            return state

        return dict(await self._call(read))

    async def _make(self) -> None:
        self.instance = await self._call(self._factory, **self._options)

    async def _call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        with span("environment", method=name_of(function)):
            return await Executor(function, "environment's", self._limits, own_thread=self._thread).call(**arguments)


def offered_to_reset(prompt: Prompt) -> dict[str, Any]:
    return {"prompt": prompt.content, "label": prompt.label, **prompt.columns}


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, set | frozenset) else value.tolist()
