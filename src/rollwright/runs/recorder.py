"""Write each result to the run folder, and show it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollwright.runs.callbacks import Callbacks
from rollwright.runs.config import LogConfig
from rollwright.runs.logs import Logs
from rollwright.runs.metrics import Metrics, evaluation_metrics
from rollwright.runs.terminal import Terminal
from rollwright.types import Group, Harvest

log = logging.getLogger(__name__)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass(frozen=True)
class Recorder:
    config: LogConfig
    logs: Logs
    terminal: Terminal
    total_steps: int
    callbacks: Callbacks

    async def step(self, step: int, harvest: Harvest, metrics: Metrics) -> None:
        groups = [fate.group for fate in harvest.fates]
        if is_due(step, self.config.rollouts_every):
            self.logs.record_rollouts("train", step, {None: harvest.groups})
            if dropped := [fate.group for fate in harvest.fates if fate.name != "trained"]:
                self.logs.record_rollouts("dropped", step, {None: dropped})
        self.logs.record_fates(step, harvest.fates)
        self.logs.append("metrics", [metrics])
        self.terminal.step(metrics, self.total_steps)
        warn_of_failures(groups)
        await self.callbacks.tell("step", metrics, harvest.groups)

    def has_evaluation(self, step: int) -> bool:
        return any(row["step"] == step for row in self.logs.read("eval"))

    async def evaluation(self, step: int, results: Mapping[str | None, Sequence[Group]]) -> None:
        """`results` has each held-out set's groups, by its name."""
        if self.config.rollouts_every:
            self.logs.record_rollouts("eval", step, results)
        rows = [{"step": step, "dataset": name, **evaluation_metrics(groups)} for name, groups in results.items()]
        self.logs.append("eval", rows)
        for row, groups in zip(rows, results.values(), strict=True):
            self.terminal.evaluation(row)
            warn_of_failures(groups)
            await self.callbacks.tell("evaluation", row, groups)


def warn_of_failures(groups: Sequence[Group]) -> None:
    failures = [(group.prompt.id, each.error) for group in groups for each in group.rollouts if each.error]
    if failures:
        where, error = failures[0]
        log.warning(
            "%d rollouts have no reward and were left out. On %s: %s", len(failures), where, error.split("\n")[-1]
        )
