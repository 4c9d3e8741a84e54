"""Write each result to the run folder, show it, and pass it on to trackers and callbacks."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.core.errors import safe_excerpt
from rollwright.core.types import Group, RolloutBatch
from rollwright.runs.advice import FEWEST, WINDOW, ConstantParts, advise
from rollwright.runs.callbacks import Callbacks
from rollwright.runs.config import LogConfig
from rollwright.runs.folder import RunFolder
from rollwright.runs.metrics import Metrics, Stopwatch, evaluation_metrics
from rollwright.runs.terminal import Terminal, counted
from rollwright.runs.tracefile import TraceWriter
from rollwright.runs.trackers import Trackers
from rollwright.runtime.trace import Recording

log = logging.getLogger(__name__)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Recorder:
    """Takes each step's and each evaluation's results. It writes nothing before `open`."""

    def __init__(
        self,
        config: LogConfig,
        folder: RunFolder,
        terminal: Terminal,
        total_steps: int,
        callbacks: Callbacks,
        parts: Collection[str],
    ) -> None:
        """`parts` are the names of those that the reward is a sum of."""
        self._config, self._folder, self._terminal, self._callbacks = config, folder, terminal, callbacks
        self.total_steps = total_steps
        self.spans = Recording("driver") if config.trace else None
        self.profile: Callable[[Path | None], Awaitable[None]] | None = None
        self._trace = TraceWriter(folder.path)
        self._trackers: Trackers | None = None
        self._stored: Mapping[str, Any] = {}
        self._recent: deque[Metrics] = deque(maxlen=WINDOW)
        self._advised: set[str] = set()
        self._constant_parts = ConstantParts(parts)
        self._step: int | None = None
        self.last_step: int | None = None
        """The last step that this process recorded whole. No later one may be saved, or the logs would have a gap."""

    def open(self, stored: Mapping[str, Any], after: int | None) -> None:
        """`stored` is the config as run.json has it, and `after` the step of the checkpoint that is resumed."""
        folder, self._stored, self._step = self._folder, stored, after or 0
        if self.spans is not None or self._trace.exists():
            self._trace.roll_back(-1 if after is None else after)
        self._trackers = Trackers(
            self._config, folder.path, 0 if after is None else after + 1, str(folder.began), stored
        )

    def close(self) -> None:
        if self._trackers is not None:
            self._trackers.close()
        self._write_spans()

    async def begin(self, step: int) -> Stopwatch:
        self._write_spans()
        self._step = step
        if self.profile is not None and step in self._config.profile_steps:
            await self.profile(self._folder.path / "profiles" / f"step-{step}")
        return Stopwatch()

    async def step(self, step: int, batch: RolloutBatch, metrics: Metrics) -> None:
        logs = self._folder.logs
        if is_due(step, self._config.rollouts_every):
            logs.record_rollouts("train", step, ((group, {}) for group in batch.groups))
            if dropped := [fate for fate in batch.fates if fate.name != "trained"]:
                logs.record_rollouts(
                    "dropped", step, ((each.group, {"fate": each.name, "reason": each.reason}) for each in dropped)
                )
        logs.record_fates(step, batch.fates)
        self._write_spans()
        logs.append("metrics", [metrics])
        self.last_step = step
        self._terminal.step(metrics, self.total_steps)
        groups = [fate.group for fate in batch.fates]
        warn_of_failures(groups)
        self._advise(metrics, groups)
        self._track(metrics)
        if self.profile is not None and step in self._config.profile_steps:
            await self.profile(None)
        await self._callbacks.tell("step", metrics, batch.groups)

    def has_evaluation(self, step: int) -> bool:
        return any(row["step"] == step for row in self._folder.logs.read("eval"))

    async def evaluation(self, step: int, results: Mapping[str, Sequence[Group]]) -> None:
        """`results` has each held-out set's groups, by its name."""
        if self._config.rollouts_every:
            named = ((group, {"dataset": name}) for name, groups in results.items() for group in groups)
            self._folder.logs.record_rollouts("eval", step, named)
        rows = [{"step": step, "dataset": name, **evaluation_metrics(groups)} for name, groups in results.items()]
        self._folder.logs.append("eval", rows)
        for row, groups in zip(rows, results.values(), strict=True):
            self._terminal.evaluation(row)
            warn_of_failures(groups)
            self._track(row, f"eval/{row['dataset']}/")
            await self._callbacks.tell("evaluation", row, groups)

    def _advise(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Warn of what the latest steps show to be wrong, once for each topic."""
        self._recent.append(metrics)
        for topic, text in advise(list(self._recent), self._stored).items():
            if topic not in self._advised:
                self._advised.add(topic)
                log.warning("%s", text)
        self._constant_parts.add(groups)
        if self.last_step == self.total_steps or len(self._recent) >= FEWEST:
            for text in self._constant_parts.report():
                log.warning("%s", text)

    def _track(self, row: Mapping[str, Any], prefix: str = "") -> None:
        if self._trackers is not None:
            self._trackers.write(row, prefix)

    def _write_spans(self) -> None:
        if self.spans is not None and self._step is not None:
            self._trace.write(self._step, self.spans.drain())


def warn_of_failures(groups: Sequence[Group]) -> None:
    failures = [(group.prompt.id, each.error) for group in groups for each in group.rollouts if each.error]
    if failures:
        where, error = failures[0]
        last_line = safe_excerpt(error.split("\n")[-1], 500)
        log.warning("Left out %s with no reward. On %s: %s", counted(len(failures), "rollout"), where, last_line)
