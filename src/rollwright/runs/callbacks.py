"""Users' functions that hear of each step and each evaluation."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.core.errors import RolloutError
from rollwright.core.types import Group
from rollwright.runs.config import CallbacksConfig
from rollwright.runtime.executor import Lane, Raised, SideLoop
from rollwright.runtime.plugins import ByName, load_plugin, name_of

ARGUMENTS = ("step", "metrics", "groups", "out")


class Callbacks:
    def __init__(self, config: CallbacksConfig, out: Path) -> None:
        modules: dict[str, Any] = {}
        self._functions = {
            event: [
                ByName(
                    load_plugin(each, "callback", (), modules) if isinstance(each, str) else each, "callback", ARGUMENTS
                )
                for each in chosen
            ]
            for event, chosen in (("step", config.on_step), ("evaluation", config.on_evaluation))
        }
        self._timeout, self._out, self._side = config.timeout, out, SideLoop()
        self._lane = Lane(self._side)

    async def tell(self, event: str, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        """One that fails ends the run, which saves a checkpoint first."""
        for each in self._functions[event]:
            offered = {"step": metrics["step"], "metrics": dict(metrics), "out": self._out}
            offered["groups"] = [group.without_bulk() for group in groups]
            try:
                async with asyncio.timeout(self._timeout):
                    await self._lane.call(each, offered)
            except Raised as error:
                raise RolloutError(f"The callback {name_of(each.function)} failed:\n{error}") from error.error
            except TimeoutError:
                late = f"took more than {self._timeout:g} s (callbacks.timeout)"
                raise RolloutError(f"The callback {name_of(each.function)} {late}.") from None

    def close(self) -> None:
        self._lane.close()
        self._side.close()
