"""Users' functions that hear of each step and each evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.core.errors import CallFailed, StopTraining, safe_excerpt
from rollwright.core.types import Group
from rollwright.runs.config import CallbacksConfig
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import load_plugin

ARGUMENTS = ("step", "metrics", "groups", "out")


class Callbacks:
    def __init__(self, config: CallbacksConfig, out: Path) -> None:
        self._out = out
        self.stop_reason: str | None = None
        """It is set once one of them has asked to end the run."""
        limits = Limits(config.timeout, "callbacks.timeout", holds_up_stop=True)
        modules: dict[str, Any] = {}

        def load(choice: Any) -> Executor:
            function = load_plugin(choice, "callback", modules=modules)
            return Executor(function, "callback", limits, offers=ARGUMENTS)

        self._executors = {"step": list(map(load, config.on_step)), "evaluation": list(map(load, config.on_evaluation))}

    async def tell(self, event: str, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        """Call those for the event. One that fails ends the run, which saves a checkpoint first."""
        for executor in self._executors[event]:
            light = [group.without_bulk() for group in groups]
            try:
                await executor.call(step=metrics["step"], metrics=dict(metrics), groups=light, out=self._out)
            except CallFailed as failure:
                if not isinstance(stop := failure.__cause__, StopTraining):
                    raise
                self.stop_reason = f"a callback asked for it{f': {safe_excerpt(str(stop), 500)}' if str(stop) else ''}"
