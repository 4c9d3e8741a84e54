"""Spans of time. Each process gathers its own, and they travel to the driver with its answers."""

import functools
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_SPANS = 500_000
"""So many are kept between two writes, so that a span in a tight loop cannot fill the memory."""
_MOST_CHARACTERS = 200


class Span(NamedTuple):
    name: str
    start: float
    """In seconds since the epoch, by its own machine's clock."""
    end: float
    track: str
    """Its row: `loop`, `learner`, `publisher`, or a rollout such as `rollout 12.3` or `evaluation 4.0`."""
    process: str
    args: Mapping[str, Any]


@dataclass(frozen=True)
class Recording:
    process: str
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_MOST_SPANS))

    def drain(self) -> list[Span]:
        """Take the spans out, while other threads may be adding more."""
        return [self.spans.popleft() for _ in range(len(self.spans))]


_scope: ContextVar[tuple[Recording, str] | None] = ContextVar("trace", default=None)


@contextmanager
def recording(into: Recording | None, track: str | None) -> Iterator[None]:
    """Record the spans of this task and of those that it starts. Without a track, they cost next to nothing."""
    token = _scope.set(None if into is None or track is None else (into, track))
    try:
        yield
    finally:
        _scope.reset(token)


def on_track(track: str) -> Any:
    return recording(scope[0] if (scope := _scope.get()) else None, track)


def current_track() -> str | None:
    return scope[1] if (scope := _scope.get()) else None


def record(name: str, start: float, end: float, /, **args: Any) -> None:
    if scope := _scope.get():
        plain = {key: _plain(value) for key, value in args.items()}
        scope[0].spans.append(
            Span(str(name)[:_MOST_CHARACTERS], start, max(start, end), scope[1], scope[0].process, plain)
        )


def absorb(spans: Iterable[Span]) -> None:
    """Add the spans of another process."""
    if scope := _scope.get():
        scope[0].spans.extend(spans)


class span:
    """Time a block, or each call of a function, on the row of the present rollout. Outside a run it does nothing."""

    def __init__(self, name: str, /, **args: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f'A span needs a name, as in span("search"), but was given {name!r:.80}.')
        self._name, self._args, self._start = name, args, 0.0

    def __enter__(self) -> None:
        self._start = time.time()

    def __exit__(self, *_: object) -> None:
        record(self._name, self._start, time.time(), **self._args)

    def __call__(self, function: F) -> F:
        name, args = self._name, self._args

        def timed(*positional: Any, **named: Any) -> Any:
            with span(name, **args):
                return function(*positional, **named)

        async def timed_async(*positional: Any, **named: Any) -> Any:
            with span(name, **args):
                return await function(*positional, **named)

        return cast(F, functools.wraps(function)(timed_async if inspect.iscoroutinefunction(function) else timed))


def _plain(value: object) -> object:
    """Return a value that JSON can hold, which NaN is not."""
    if value is None or (type(value) in (bool, int, float) and -1e300 < cast(float, value) < 1e300):
        return value
    return str(value)[:_MOST_CHARACTERS]
