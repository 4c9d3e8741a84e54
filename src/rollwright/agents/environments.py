"""A stateful environment: made and reset for one rollout, asked for its reward, and always closed."""

import asyncio
import contextlib
import inspect
import json
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.runtime.executor import Lane, Raised, to_its_end
from rollwright.runtime.plugins import Parameters, name_of, require_signature
from rollwright.runtime.trace import span

log = logging.getLogger(__name__)

_TEARDOWNS = ("aclose", "close")
_NO_TOOLS = ("reset", "get_reward", *_TEARDOWNS)


class Misbehaved(Exception):
    pass


@dataclass(frozen=True)
class Opened:
    instance: Any
    lane: Lane
    timeout: float

    @property
    def tools(self) -> list[Callable[..., Any]]:
        """Looked for on the class, so that no property is evaluated."""
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        return [getattr(self.instance, name) for name, _ in methods if not (name.startswith("_") or name in _NO_TOOLS)]

    async def reset(self, prompt: Prompt) -> Any:
        seen = await self.call(self.instance.reset, Parameters(self.instance.reset).pick(offered_to_reset(prompt)))
        if not isinstance(seen, str | list | None):
            raise Misbehaved(f"An environment's reset must return None, text or content parts, not {seen!r:.80}.")
        return seen

    async def reward(self) -> Any:
        return await self.call(self.instance.get_reward, {}) if hasattr(self.instance, "get_reward") else None

    async def state(self) -> dict[str, Any]:
        """Its public attributes and properties that JSON can hold, for rewards to see after it is closed."""

        def read() -> dict[str, Any]:
            state = {}
            for name in (each for each in dir(self.instance) if not each.startswith("_")):
                with contextlib.suppress(Exception):
                    state[name] = json.loads(json.dumps(getattr(self.instance, name), default=_as_list))
            return state

        return dict(await self.call(read, {}))

    async def call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        try:
            with span("environment", method=name_of(function)):
                return await self.lane.call(function, arguments, lambda: asyncio.timeout(self.timeout))
        except TimeoutError:
            late = f"took more than {self.timeout:g} s (agent.environment_timeout)"
            raise Misbehaved(f"The environment's {name_of(function)} {late}.") from None


class Environment:
    def __init__(self, factory: Callable[..., Any], options: Mapping[str, Any], timeout: float) -> None:
        require_signature(factory, "environment", "Environment(**agent.options)", **options)
        self.factory, self._options, self._timeout = factory, dict(options), timeout

    @contextlib.asynccontextmanager
    async def opened(self, lane: Lane) -> AsyncIterator[Opened]:
        """A cancellation waits for the constructor, or what that has begun would never be closed."""
        making = asyncio.create_task(Opened(None, lane, self._timeout).call(self.factory, self._options))
        try:
            yield Opened(await asyncio.shield(making), lane, self._timeout)
        finally:
            await to_its_end(self._close(making, lane))

    async def _close(self, making: asyncio.Task[Any], lane: Lane) -> None:
        await asyncio.wait([making])
        if making.cancelled() or making.exception() is not None:
            return
        opened = Opened(making.result(), lane, self._timeout)
        if teardown := next(
            (getattr(opened.instance, name) for name in _TEARDOWNS if hasattr(opened.instance, name)), None
        ):
            try:
                await opened.call(teardown, {})
            except (Raised, Misbehaved) as error:
                log.warning("An environment could not be closed: %.200s", str(error).rpartition("\n")[2])


def require_shape(opened: Opened, name: str) -> None:
    if not callable(getattr(opened.instance, "reset", None)):
        raise InputError(f"The environment {name} has no method reset. It must have `def reset(self, **row)`.")
    Parameters(opened.instance.reset).require_keywords("environment's reset")
    for method in ("get_reward", *_TEARDOWNS):
        if hasattr(opened.instance, method):
            require_signature(getattr(opened.instance, method), f"environment's {method}", f"{method}(self)")


def offered_to_reset(prompt: Prompt) -> dict[str, Any]:
    return {"prompt": prompt.content, "label": prompt.label, **prompt.columns}


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, set | frozenset) else value.tolist()
