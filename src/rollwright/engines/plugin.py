"""A user's engine, which need only generate and load weights, made a member of a pool."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollwright.core.errors import CallFailed, EngineDown, InputError, RunError
from rollwright.core.protocols import LogprobKind, Replica
from rollwright.core.requests import ABORTED, Generation, Request
from rollwright.runtime.event_loop import start_task
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import is_async, load_plugin, name_of, require_signature

_METHODS = {"generate": "async def generate(self, request)", "load": "async def load(self, folder)"}


def load_engine(choice: str | Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    factory = load_plugin(choice, "engine", ()) if isinstance(choice, str) else choice
    require_signature(factory, "engine", "Engine(model, **engine.options)", "model", **options)
    if inspect.isclass(factory):
        _require_methods(factory, unbound=True)
    return factory


class PluginReplica(Replica):
    """A pause cancels the calls that are running, so their tokens are lost and are sampled again."""

    logprob_kind: LogprobKind = "tempered"

    def __init__(self, factory: Callable[..., Any], model: str, options: Mapping[str, Any]) -> None:
        self._factory, self._model, self._options, self.name = factory, model, options, name_of(factory)
        self._engine: Any = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._paused = True

    async def start(self, weights: Path | None = None) -> None:
        await self.kill()
        try:
            engine = await _execute(self._factory, str(weights or self._model), **self._options)
        except CallFailed as error:
            raise InputError(f"The engine {self.name} cannot be made. {error}") from error
        _require_methods(engine, unbound=False)
        self._engine = engine

    async def generate(self, request: Request) -> Generation:
        if self._paused:
            return ABORTED
        call = start_task(self._calls, self._call("generate", request))
        try:
            await asyncio.wait([call])
        finally:
            call.cancel()
        return ABORTED if call.cancelled() else self._checked(request, call.result())

    async def load(self, weights: Path) -> None:
        await self._call("load", weights)

    async def pause(self) -> None:
        self._paused = True
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)

    async def resume(self) -> None:
        self._paused = False

    async def sleep(self) -> None:
        """It has devices of its own, if any, so it never sleeps."""

    wake = sleep

    async def health(self) -> bool:
        return self._engine is not None

    async def kill(self) -> None:
        await self.pause()
        engine, self._engine = self._engine, None
        if hasattr(engine, "close"):
            await _execute(engine.close)

    async def _call(self, method: str, argument: object) -> Any:
        try:
            return await _execute(getattr(self._engine, method), argument)
        except CallFailed as error:
            raise EngineDown(str(error)) from error

    def _checked(self, request: Request, given: object) -> Generation:
        sampling, wrong = request.sampling, f"The engine {self.name} must return"
        if not isinstance(given, Generation):
            raise RunError(f"{wrong} a Generation, but it gave {given!r:.80}.")
        ids, logprobs = tuple(map(int, given.ids)), tuple(map(float, given.logprobs))
        if not 0 < len(ids) == len(logprobs) <= sampling.max_new_tokens or not all(map(math.isfinite, logprobs)):
            raise RunError(
                f"{wrong} from 1 to {sampling.max_new_tokens} new ids with a finite logprob each, but it gave "
                f"{len(ids)} ids and the logprobs {logprobs!r:.80}."
            )
        if not sampling.stop_ids.isdisjoint(ids[:-1]):
            raise RunError(f"{wrong} no token after one of the request's stop ids.")
        if given.finish_reason not in ("stop", "length"):
            raise RunError(f"{wrong} the finish reason 'stop' or 'length', but it gave {given.finish_reason!r:.80}.")
        return replace(given, ids=ids, logprobs=logprobs, versions=(0,) * len(ids))  # the pool knows the true ones


async def _execute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's code with no timeout, since the pool keeps the deadlines and cancels a late call."""
    return await Executor(function, "engine's", Limits(None)).call(*args, **kwargs)


def _require_methods(engine: Any, *, unbound: bool) -> None:
    for name, expected in _METHODS.items():
        if not callable(method := getattr(engine, name, None)) or not is_async(method):
            raise InputError(f"The engine {name_of(engine)} needs a method `{expected}`.")
        require_signature(method, "engine's method", expected, *["self"] * unbound, "argument")
