"""One call of a reward function: what goes in, and what may come out. It can be sent to another process."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import Any

from rollwright.core.errors import CallFailed, safe_excerpt
from rollwright.core.types import Reward

MAX_SCORE = 1e15
"""The square of a larger one, summed over a batch, would overflow the learner's float32."""
_MAX_PARTS = 100
_ROOM = 20_000
"""All the parts of one reward may have so many characters."""
_MAX_DEPTH = 16
_CUT = "[... cut ...]"


class Notes:
    """What a TRL reward logs through its callbacks becomes parts of the rewards."""

    def __init__(self, size: int) -> None:
        self.parts: list[dict[str, Any]] = [{} for _ in range(size)]

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        for parts, value in zip(self.parts, values, strict=False):
            parts[column] = value

    def log_metric(self, name: str, value: float) -> None:
        self.log_extra(name, [value] * len(self.parts))


@dataclass
class Call:
    kwargs: Mapping[str, Any]
    args: Sequence[Any] = ()
    size: int | None = None
    """How many results it must return. None: one, and not in a list."""
    score_key: str = "score"
    notes: Notes | None = None

    def read(self, result: Any) -> list[Reward | None]:
        """Return a reward for each rollout of the call. None says that the function does not apply to it."""
        try:
            if self.size is None:
                return [_to_reward(result, self.score_key)]
            results = result.tolist() if hasattr(result, "tolist") else result
            if not isinstance(results, list | tuple) or len(results) != self.size:
                raise ValueError(
                    f"a reward for {self.size} responses must be a list of as many, but is {_shown(result)}"
                )
            noted = self.notes.parts if self.notes else [{}] * self.size
            return [
                None if each is None else _to_reward(each, self.score_key, parts)
                for each, parts in zip(results, noted, strict=True)
            ]
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise CallFailed(f"The result is no reward: {error}.") from None

    def read_each(self, result: Any) -> list[Reward | CallFailed | None]:
        """As `read`, but a built-in may give a `CallFailed` for one rollout of a group, and still score the others."""
        listed = result if isinstance(result, list) and self.size is not None else []
        failures = {index: each for index, each in enumerate(listed) if isinstance(each, CallFailed)}
        if failures:
            result = [None if index in failures else each for index, each in enumerate(listed)]
        return [failures.get(index, reward) for index, reward in enumerate(self.read(result))]


def _to_reward(result: object, score_key: str, noted: Mapping[str, Any] | None = None) -> Reward:
    """Its parts are reduced to what JSON can hold, and to a size that a run can store for every rollout."""
    given = {**(noted or {}), **(result if isinstance(result, Mapping) else {score_key: result})}
    score = _Reducer().plain(given.pop(score_key, None))
    if not isinstance(score, int | float) or not math.isfinite(score):
        raise ValueError(
            f"it must be a finite number within ±{MAX_SCORE:g}, or a dict with one as {score_key!r}, "
            f"but it is {_shown(result)}"
        )
    given.pop("score", None)
    names = list(given)
    reducer = _Reducer()
    parts = {
        safe_excerpt(str(name), 200): reducer.plain(given[name])
        for at, name in enumerate(names)
        if at < _MAX_PARTS or name in ("accuracy", "acc")
    }
    if len(parts) < len(names):
        parts[_CUT] = f"{len(names) - len(parts):,} more entries"
    if "accuracy" not in parts and _is_share(parts.get("acc")):  # as verl, slime and XTuner name it
        parts["accuracy"] = parts.pop("acc")
    if not _is_share(accuracy := parts.get("accuracy", 0)):
        raise ValueError(f"its 'accuracy' must be a number from 0 to 1, but it is {accuracy!r:.200}")
    return Reward(float(score), parts)


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _shown(result: object) -> str:
    return f"{_Reducer().plain(result)!r:.200}"


class _Reducer:
    """Makes values plain. Text and lists share one room, and are cut with a mark when that is used up."""

    def __init__(self) -> None:
        self._room = _ROOM

    def plain(self, value: Any, depth: int = 0) -> Any:
        if hasattr(value, "tolist"):  # NumPy's and PyTorch's scalars and arrays
            value = value.tolist()
        if isinstance(value, Mapping | list | tuple):
            return _CUT if depth >= _MAX_DEPTH else self._collection(value, depth + 1)
        if not isinstance(value, int | float | str) and value is not None:
            value = float(value) if hasattr(value, "__float__") else repr(value)
        if isinstance(value, int | float) and MAX_SCORE < abs(value) < math.inf:
            value = f"{Decimal(value):.6g}"  # as text, it stays out of the means
        if isinstance(value, str):
            value = safe_excerpt(value, max(200, self._room // 2))
        self._room -= len(value) if isinstance(value, str) else 4
        return value

    def _collection(self, value: Mapping[Any, Any] | Sequence[Any], depth: int) -> Any:
        self._room -= 4
        if isinstance(value, Mapping):
            entries = takewhile(lambda _: self._room > 0, value.items())
            table = {self.plain(str(key)): self.plain(each, depth) for key, each in entries}
            return table | {_CUT: None} if self._room <= 0 else table
        items = [self.plain(each, depth) for each in takewhile(lambda _: self._room > 0, value)]
        return items + [_CUT] * (len(items) < len(value))
