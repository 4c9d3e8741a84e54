"""Write each result to the run folder, show it, and pass it on to trackers and callbacks."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rollwright.core.errors import RunError, safe_excerpt
from rollwright.core.types import Group, Reward, RolloutBatch
from rollwright.runs.advice import MIN_STEPS, advise, constant_parts
from rollwright.runs.baseline import change_since_first
from rollwright.runs.callbacks import Callbacks
from rollwright.runs.collapse import WINDOW, collapse_columns, find_collapse
from rollwright.runs.config import LogConfig, is_due
from rollwright.runs.folder import RunFolder
from rollwright.runs.jsonl import numbers_in
from rollwright.runs.logs import Drafts, ledger_row
from rollwright.runs.metrics import EvalResult, Metrics, Stopwatch
from rollwright.runs.terminal import Terminal, counted
from rollwright.runs.tracefile import TraceWriter
from rollwright.runs.trackers import Tracker, send_to_tensorboard, send_to_wandb
from rollwright.runtime.threads import in_thread
from rollwright.runtime.trace import Recording

log = logging.getLogger(__name__)

_WRITE_SECONDS = 3600.0
_CLOSE_SECONDS = 20.0
"""A run that ends in the middle of a step waits so long for the writing, which it has no more use for."""


class Recorder:
    """Takes each step's and each evaluation's results. It writes nothing before `open`."""

    def __init__(
        self,
        config: LogConfig,
        folder: RunFolder,
        terminal: Terminal,
        total_steps: int,
        callbacks: Callbacks,
        reward_parts: Collection[str],
    ) -> None:
        self._config, self._folder, self._terminal, self._callbacks = config, folder, terminal, callbacks
        self.total_steps = total_steps
        self.spans = Recording("driver") if config.trace else None
        self.profile: Callable[[Path | None], Awaitable[None]] | None = None
        """Starts the profiler, given where it is to write, and stops it, given None."""
        self._trace = TraceWriter(folder.path)
        self._trackers: list[Tracker] = []
        self._stored_config: dict[str, Any] = {}
        self._thinking_advice = ""
        self._recent: deque[Metrics] = deque(maxlen=WINDOW)
        self.curve: list[Metrics] = []
        """A few columns of the metrics of every step under the present settings."""
        self._advised: set[str] = set()
        self._reward_parts = reward_parts
        self._evaluated: list[Mapping[str, Any]] = []
        self._first_rewards: list[Reward] = []
        self._step: int | None = None
        self._writing: Future[Drafts] | None = None
        self.last_step: int | None = None
        """The last step that this process recorded whole. No later one may be saved, or the logs would have a gap."""

    def open(self, stored_config: dict[str, Any], resumed_step: int | None, thinking_advice: str) -> None:
        """Roll the trace back, and start the trackers. `stored_config` is as run.json has it."""
        config, out = self._config, self._folder.path
        self._stored_config, self._step = stored_config, resumed_step or 0
        self._thinking_advice = thinking_advice
        self.curve = list(map(collapse_columns, self._folder.since_last_change(self._folder.logs.read("metrics"))))
        self._evaluated = self._folder.since_last_change(self._folder.logs.read("eval"))
        first_step = 0 if resumed_step is None else resumed_step + 1
        if config.trace or self._trace.path.exists():
            self._trace.roll_back(first_step - 1)
        if config.tensorboard:
            self._trackers.append(Tracker("tensorboard", send_to_tensorboard, out, first_step))
        if config.wandb is not None:
            began = str(self._folder.began)
            self._trackers.append(Tracker("wandb", send_to_wandb, out, config.wandb, began, stored_config))

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
        if self._writing is not None:
            try:
                for draft in self._writing.result(_CLOSE_SECONDS):
                    draft.unlink(missing_ok=True)
            except Exception as error:  # it must not hide why the run ends
                log.warning("The last rollouts could not be written: %r", error)
                return
        self._write_spans()

    async def begin(self, step: int) -> Stopwatch:
        self._write_spans()
        self._step = step
        if self.profile is not None and step in self._config.profile_steps:
            await self.profile(self._folder.path / "profiles" / f"step-{step}")
        return Stopwatch()

    def write_ahead(self, step: int, batch: RolloutBatch) -> None:
        """Write a batch's rollouts and spans on another thread while it is learned. `step` puts the files in place."""
        logs, spans = self._folder.logs, self.spans.drain() if self.spans else []

        def write() -> Drafts:
            drafts: Drafts = {}
            if is_due(step, self._config.rollouts_every):
                drafts |= logs.draft_rollouts("train", step, ((group, {}) for group in batch.groups))
                dropped = [fate for fate in batch.fates if fate.name != "trained" and fate.group.rollouts]
                if dropped:
                    with_fates = ((fate.group, {"fate": fate.name, "reason": fate.reason}) for fate in dropped)
                    drafts |= logs.draft_rollouts("dropped", step, with_fates)
            if spans:
                self._trace.write(step, spans)
            return drafts

        self._writing = in_thread(write)

    async def step(self, step: int, batch: RolloutBatch, metrics: Metrics) -> None:
        """Record a step whose batch was given to `write_ahead`."""
        logs = self._folder.logs
        await self._finish_writing()
        logs.append("ledger", (ledger_row(step, fate) for fate in batch.fates))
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

    @property
    def stop_reason(self) -> str | None:
        return self._callbacks.stop_reason

    def evaluations(self) -> list[Mapping[str, Any]]:
        return list(self._folder.logs.read("eval"))

    def evaluation_row(self, step: int, result: EvalResult) -> dict[str, Any]:
        change = change_since_first(self._folder.logs, step, result)
        return {"step": step, "dataset": result.name, **result.metrics, **change}

    async def evaluation(self, step: int, results: Sequence[EvalResult], rows: Sequence[Mapping[str, Any]]) -> None:
        if self._config.rollouts_every and any(each.groups for each in results):
            named = ((group, {"dataset": each.name}) for each in results for group in each.groups)
            self._writing = in_thread(lambda: self._folder.logs.draft_rollouts("eval", step, named))
            await self._finish_writing()
        self._folder.logs.append("eval", rows)
        self._evaluated += rows
        for row, result in zip(rows, results, strict=True):
            self._terminal.evaluation(row)
            warn_of_failures(result.groups)
            self._track(row, f"eval/{row['dataset']}/")
            await self._callbacks.tell("evaluation", row, result.groups)
        self._warn_once(self._collapse())

    async def _finish_writing(self) -> None:
        """Wait for the other thread, raise its error if it had one, and give its files their names."""
        assert self._writing is not None
        await asyncio.wait([written := asyncio.wrap_future(self._writing)], timeout=_WRITE_SECONDS)
        if not written.done():
            raise RunError(
                f"Writing the rollouts to {self._folder.path} took over {_WRITE_SECONDS:g} s. Check its disk."
            )
        self._writing = None
        for draft, path in written.result().items():
            draft.replace(path)

    def _advise(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Warn of what the latest steps show to be wrong, once for each topic."""
        self._recent.append(metrics)
        self.curve.append(collapse_columns(metrics))
        advice = self._collapse() | advise(list(self._recent), self._stored_config, self._thinking_advice)
        if len(self._recent) <= MIN_STEPS:  # the reward's parts are judged on the first steps
            self._first_rewards += [each.reward for group in groups for each in group.rollouts if each.reward]
            if len(self._recent) == MIN_STEPS or self.last_step == self.total_steps:
                advice |= constant_parts(self._first_rewards, self._reward_parts)
        self._warn_once(advice)

    def _collapse(self) -> dict[str, str]:
        notice = find_collapse(self.curve, self._evaluated, self._stored_config)
        return {"collapse": notice} if notice else {}

    def _warn_once(self, advice: Mapping[str, str]) -> None:
        for topic, text in advice.items():
            if topic not in self._advised:
                self._advised.add(topic)
                log.warning("%s", text)

    def _track(self, row: Mapping[str, Any], prefix: str = "") -> None:
        for tracker in self._trackers:
            tracker.write(row["step"], {prefix + name: value for name, value in numbers_in(row).items()})

    def _write_spans(self) -> None:
        if self.spans is not None and self._step is not None:
            self._trace.write(self._step, self.spans.drain())


def warn_of_failures(groups: Sequence[Group]) -> None:
    failures = [(group.prompt.id, each.error) for group in groups for each in group.rollouts if each.error]
    if failures:
        where, error = failures[0]
        last_line = safe_excerpt(error.split("\n")[-1], 500)
        log.warning("Left out %s with no reward. On %s: %s", counted(len(failures), "rollout"), where, last_line)
