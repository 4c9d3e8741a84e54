"""The producer keeps groups in flight until a step's batch is complete, and holds the rest over for the next step."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from rollwright.core.errors import CallFailed, RolloutError
from rollwright.core.protocols import Progress
from rollwright.core.types import Fate, Group, RolloutBatch
from rollwright.data.order import PromptOrder
from rollwright.rollout.buffer import Buffer, PendingGroup
from rollwright.rollout.config import RolloutConfig
from rollwright.rollout.filters import describe_rejected
from rollwright.rollout.history import PromptHistory, gives_no_gradient
from rollwright.rollout.ledger import Stage
from rollwright.rollout.storage import BulkLoader, read_buffer, write_batch, write_buffer
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.advice import NEARLY_ALL, WARM_START
from rollwright.runs.collapse import AFTER_A_COLLAPSE
from rollwright.runtime.executor import Executor

log = logging.getLogger(__name__)

_MIN_FAILED_GROUPS = 4
_MIN_FAILED_ROLLOUTS = 16
"""Fewer failures than these may be chance, and do not stop a run."""
_WAVE = 256
"""So many rollouts are launched in one turn of the event loop."""


class Producer:
    """In each step the loop calls `fill`, `pause_engine`, `take` and, once the batch is learned, `commit`.

    Without over-sampling or overlap, and in a run's first `synchronous_steps`, it is synchronous: after `take`, nothing
    is in flight and nothing is left over.
    """

    def __init__(
        self,
        config: RolloutConfig,
        order: PromptOrder,
        tasks: RolloutTasks,
        keep: Executor,
        progress: Progress,
        min_scored: int = 2,
        *,
        overlaps: bool = False,
        synchronous_steps: int = 0,
        in_waves: bool = False,
        batch_file: Callable[[int], Path] | None = None,
        bulk: BulkLoader | None = None,
    ) -> None:
        """A group with fewer than `min_scored` rewards fails. `batch_file` says where to save a step's batch.

        With `in_waves`, the engine and the rewards work on a step's first groups while later ones are being launched.
        What the engine computes together then depends on timing.
        """
        self._config, self._order, self._tasks = config, order, tasks
        self._keep, self._progress, self._min_scored = keep, progress, min_scored
        self._batch_file, self._bulk = batch_file, bulk or BulkLoader()
        self._synchronous_steps = synchronous_steps if config.oversample or overlaps else math.inf
        self._in_waves = in_waves
        self._buffer = Buffer()
        self._before_step: Buffer | None = None
        self._handed_out: dict[PendingGroup, Fate] = {}
        self._rejected_before_resume: set[PendingGroup] = set()
        self._failure_rate = _FailureRate()
        self._watches_cut_off = config.max_new_tokens > 1

    async def fill(self, version: int) -> None:
        """Generate and score until the buffer holds a batch for the weights of `version`."""
        self._before_step = self._buffer.snapshot() if version < self._synchronous_steps else None
        self._progress.begin("generating", self._config.prompts_per_step, "groups")
        self._progress.advance(len(self._buffer.with_status("completed")))
        await self.prefetch(version)

    async def prefetch(self, version: int) -> None:
        """The work of `fill`, begun while the step before is learned. It can be cancelled with no loss."""
        self._tasks.raise_if_failed()
        self._expire_stale(version)
        self._classify(self._buffer.groups)
        self._draw_tail_batch()
        if not self._is_ready():
            self._tasks.gate.open()
        held_over = sorted(self._buffer.with_status("pending"), key=lambda group: group.priority(version))
        while not self._is_ready():
            self._warn_if_cut_off()
            self._check_budgets()
            await self._top_up(held_over, is_synchronous=version < self._synchronous_steps)
            await self._wait_for_change()

    async def pause_engine(self) -> None:
        """Unfinished rollouts go back to the buffer or wait in their agents. Rewards keep running."""
        await self._tasks.pause_engine()

    def take(self, version: int) -> RolloutBatch:
        """Remove the batch from the filled buffer, along with the groups that were dropped on the way."""
        buffer, tasks = self._buffer, self._tasks
        self._classify(buffer.groups)
        self._failure_rate.check()
        self._watches_cut_off = False  # from here on, the steps' metrics show it
        completed = buffer.with_status("completed")
        if len(completed) > self._config.prompts_per_step:
            completed.sort(key=lambda group: group.priority(version))
        left_over = set(completed[self._config.prompts_per_step :])
        self._handed_out = {}
        for group in buffer.groups:
            if group.status == "pending" or group in left_over:
                continue
            end = "trained" if group.status == "completed" else group.status
            fate = buffer.ledger.end(group.to_group(), end, group.reason)
            if self._config.skip_epochs:
                visit = self._order.visit(group.position)
                fate = replace(fate, weight=buffer.history.inverse_probability(visit, self._config.skip_epochs))
            self._handed_out[group] = fate
        buffer.groups = [group for group in buffer.groups if group not in self._handed_out]
        batch = RolloutBatch(
            fates=list(self._handed_out.values()),
            ledger=buffer.ledger.balance(Counter(map(self._stage, buffer.groups))),
            generated=tasks.generated,
            retries=tasks.retries,
            skipped=buffer.skipped,
            generating_seconds=tasks.generating_seconds,
            screen_samples=self._config.screen_samples,
        )
        tasks.generated, tasks.retries, tasks.generating_seconds = 0, 0, 0.0
        if self._batch_file is not None:
            write_batch(self._batch_file(version + 1), batch)
        return batch

    def commit(self) -> None:
        """The last batch has been learned. Until then, `halt` puts it back."""
        for group, fate in self._handed_out.items():
            if self._config.selects_prompts and fate.name in ("trained", "filtered") and not group.is_skipped:
                self._buffer.history.record(self._order.visit(group.position), fate.group, self._config.filter)
        self._before_step, self._handed_out = None, {}

    async def halt(self) -> None:
        """Stop all work, keeping what it has made. A synchronous step is dropped, so that a resume repeats its bits."""
        await self._tasks.pause_engine()
        await self._tasks.close()
        for fate in self._handed_out.values():
            self._buffer.ledger.reopen(fate)
        self._buffer.groups = sorted([*self._handed_out, *self._buffer.groups], key=lambda group: group.id)
        self._buffer = self._before_step or self._buffer
        self._before_step, self._handed_out = None, {}

    def save(self, folder: Path) -> None:
        """A group in flight is stored as it stands, and so counts as aborted."""
        write_buffer(folder, self._buffer)

    def load(self, folder: Path, *, same_settings: bool) -> None:
        # Under other settings, the image processor may not take the stored prompts.
        bulk = self._bulk if same_settings else BulkLoader(self._bulk.store)
        self._buffer = read_buffer(folder, self._order, bulk)
        self._rejected_before_resume = set(self._buffer.with_status("failed", "filtered"))
        if not same_settings:
            self._buffer.history = PromptHistory()  # the rows or their reward may be others
            for group in self._buffer.with_status("pending", "completed"):
                self._buffer.expire(group, "the run was resumed with other settings")
                group.rollouts = []  # they may answer a prompt that is no longer in the data

    def _expire_stale(self, version: int) -> None:
        limit, token_limit = self._config.staleness_limit, self._config.max_token_staleness
        for group in self._buffer.with_status("pending", "completed"):
            if group.tail:
                continue
            staleness = group.staleness(version)
            newest = group.to_group().versions.max(initial=-1) if group.is_generated else version
            if staleness > limit:
                self._buffer.expire(group, f"its staleness is {staleness}, and rollout.max_staleness {limit}")
            elif token_limit is not None and version - newest > token_limit:
                self._buffer.expire(group, "all its tokens are past rollout.max_token_staleness")
            if group.status == "expired":
                self._tasks.cancel(group)

    def _classify(self, groups: Sequence[PendingGroup]) -> None:
        """Mark each of these groups whose rollouts have all ended as completed, filtered or failed.

        One that has passed its screening gets room for the rest of its rollouts, and stays pending.
        """
        for pending in groups:
            if pending.status != "pending" or pending in self._tasks or pending.unfinished:
                continue
            group, missing = pending.to_group(), self._config.samples_per_prompt - len(pending.rollouts)
            if missing > 0 and not gives_no_gradient(group, self._config.filter):
                pending.rollouts += [None] * missing
                continue
            self._failure_rate.count(group)
            if len(group.scores) < self._min_scored:
                pending.status, pending.reason = "failed", group.first_error
            elif self._passes_filter(group):
                pending.status = "completed"
                self._progress.advance()
            else:
                pending.status, pending.reason = "filtered", f"rollout.filter rejected the scores {group.scores}"

    def _passes_filter(self, group: Group) -> bool:
        try:
            return bool(self._keep.call_blocking(group))
        except (CallFailed, ValueError, RuntimeError) as error:  # the last two are an array's answer to bool()
            raise RolloutError(f"rollout.filter failed on {group.prompt.id}. {error}") from error

    def _draw_tail_batch(self) -> None:
        config, buffer = self._config, self._buffer
        if len(buffer.expired) >= config.tail_trigger and not self._tail_batch():
            for _ in range(min(len(buffer.expired), config.prompts_per_step)):
                buffer.draw(self._order, config.samples_per_prompt, tail=True)

    def _tail_batch(self) -> list[PendingGroup]:
        return [group for group in self._buffer.with_status("pending", "completed") if group.tail]

    def _is_ready(self) -> bool:
        enough = len(self._buffer.with_status("completed")) >= self._config.prompts_per_step
        return enough and all(group.status == "completed" for group in self._tail_batch())

    async def _top_up(self, held_over: list[PendingGroup], *, is_synchronous: bool) -> None:
        """Launch groups until enough are active: first those in `held_over`, which they leave, and then new ones."""
        # A synchronous run replaces groups in rounds, so that what shares a batch does not depend on timing.
        if is_synchronous and len(self._tasks):
            return
        held_over[:] = [group for group in held_over if group.status == "pending"]
        waiting = set(held_over)
        for group in self._buffer.with_status("pending") if self._config.screen_samples else ():
            if group not in self._tasks and group not in waiting:  # it has passed its screening
                self._tasks.launch(group)
        oversamples = not (is_synchronous or self._tail_batch())
        wanted = self._config.groups_in_flight if oversamples else self._config.prompts_per_step
        active = len(self._buffer.with_status("pending", "completed")) - len(held_over)
        wave = max(1, _WAVE // self._config.samples_per_prompt)
        for launched in range(max(wanted - active, sum(group.tail for group in held_over))):
            if self._in_waves and launched and launched % wave == 0:
                await asyncio.sleep(0)
            self._tasks.launch(held_over.pop(0) if held_over else self._draw())

    def _draw(self) -> PendingGroup:
        """Draw the next prompt that is not skipped. It is screened (Zhang et al. 2025, arXiv:2506.09016), unless it
        gave a gradient last time or its reward compares a whole group.
        """
        config, history = self._config, self._buffer.history
        while True:
            group = self._buffer.draw(self._order, config.samples_per_prompt)
            if not config.selects_prompts:
                return group
            visit = self._order.visit(group.position)
            if visit.seed % history.inverse_probability(visit, config.skip_epochs) == 0:
                if not (history.gave_gradient(visit) or self._tasks.scores_whole_group(group)):
                    group.rollouts = group.rollouts[: config.screen_samples]
                return group
            group.skip(pass_rate=history.results[visit.row].pass_rate)

    async def _wait_for_change(self) -> None:
        """Classify groups as they finish, until the batch may be full or a group needs replacing."""
        missing = self._config.prompts_per_step - len(self._buffer.with_status("completed"))
        while True:
            finished = await self._tasks.wait_finished()
            self._classify(finished)
            missing -= len(finished)
            if missing <= 0 or not len(self._tasks) or any(group.status != "completed" for group in finished):
                return

    def _warn_if_cut_off(self) -> None:
        """A filter can replace many batches of rollouts that are cut off before the first step ends."""
        if not self._watches_cut_off or len(self._rejected()) < self._config.prompts_per_step:
            return
        ended = [each for group in self._buffer.with_status("filtered", "completed") for each in group.rollouts if each]
        if (share := fmean(each.finish_reason == "length" for each in ended)) > NEARLY_ALL:
            self._watches_cut_off = False
            log.warning(
                "rollout.filter has rejected a whole batch, and %.0f%% of the rollouts so far are cut off before they "
                "end. Raise rollout.max_new_tokens, or have the model think less.",
                100 * share,
            )

    def _check_budgets(self) -> None:
        failed = [group for group in self._buffer.with_status("failed") if group not in self._rejected_before_resume]
        if len(failed) >= max(self._config.groups_in_flight, _MIN_FAILED_GROUPS):
            raise RolloutError(
                f"{len(failed)} of the {len(self._buffer.groups)} groups drawn for this step had too few scored "
                f"rollouts. On {failed[0].prompt.id}:\n{failed[0].reason}"
            )
        filtered = [each for each in self._rejected() if each not in self._rejected_before_resume]
        if len(filtered) > self._config.filter_budget:
            rejected = [group.to_group() for group in filtered]
            accuracies = [group.accuracies for group in rejected if group.has_accuracy]
            is_never_right = len(accuracies) == len(rejected) and not any(map(any, accuracies))
            is_solved = len(accuracies) == len(rejected) and all(map(all, accuracies))
            message = (
                f"rollout.filter rejected {len(filtered)} groups in one step and kept "
                f"{len(self._buffer.with_status('completed'))}. Of the rejected, "
                f"{describe_rejected(rejected)}. Check the reward and "
                "rollout.max_new_tokens, choose prompts that the model sometimes solves, or raise rollout.max_filtered."
            )
            if self._buffer.ledger.totals["trained"] and not is_solved:
                message += f" Earlier steps found their groups, so the run may have collapsed. {AFTER_A_COLLAPSE}"
            elif is_never_right:
                message += f" {WARM_START}"
            raise RolloutError(message)

    def _rejected(self) -> list[PendingGroup]:
        return [group for group in self._buffer.with_status("filtered") if not group.is_skipped]

    def _stage(self, group: PendingGroup) -> Stage:
        if group.status == "completed":
            return "completed"
        return "running" if group in self._tasks else "aborted"


class _FailureRate:
    """Stops a run in which most rollouts fail, though enough are left to fill each batch."""

    def __init__(self) -> None:
        self._rollouts = self._failed = 0
        self._example = ""

    def count(self, group: Group) -> None:
        self._rollouts += len(group.rollouts)
        self._failed += len(group.rollouts) - len(group.scores)
        if group.first_error is not None:
            self._example = f"On {group.prompt.id}:\n{group.first_error}"

    def check(self) -> None:
        """At the end of a step. The counts start again whenever most rollouts have a reward."""
        if 2 * self._failed <= self._rollouts:
            self._rollouts = self._failed = 0
        elif self._failed >= _MIN_FAILED_ROLLOUTS:
            raise RolloutError(
                f"{self._failed} of the last {self._rollouts} rollouts have no reward. If an exception means that the "
                f"response is wrong, give it a score in reward.on_error. {self._example}"
            )
