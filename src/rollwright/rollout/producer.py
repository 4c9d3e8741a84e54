"""Keep groups in flight until a step's batch is complete, and hold the rest over for the next step."""

import asyncio
import copy
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from rollwright.core.errors import RolloutError, describe_failure
from rollwright.core.protocols import Engine, Progress
from rollwright.core.routes import RouteStore
from rollwright.core.types import Fate, RolloutBatch
from rollwright.data.order import PromptOrder
from rollwright.rollout.batches import write_batch
from rollwright.rollout.buffer import Buffer, PendingGroup, Verdict
from rollwright.rollout.config import RolloutConfig
from rollwright.rollout.failures import FailureWatch
from rollwright.rollout.filters import Filter, describe_rejected
from rollwright.rollout.ledger import Stage
from rollwright.rollout.storage import Restore, read_buffer, write_buffer
from rollwright.rollout.tasks import RolloutTasks

_MIN_FAILURE_BUDGET = 4
_REJECTIONS: tuple[Verdict, Verdict] = ("failed", "filtered")


class Producer:
    """Without over-sampling it is synchronous: when `take` returns, nothing is in flight and nothing is left over."""

    def __init__(
        self,
        config: RolloutConfig,
        order: PromptOrder,
        flight: RolloutTasks,
        engine: Engine,
        keep: Filter,
        progress: Progress,
        min_scored: int = 2,
        *,
        overlaps: bool = False,
        batch_file: Callable[[int], Path] | None = None,
    ) -> None:
        """`batch_file` says where to save a step's batch."""
        self._config, self._order, self._flight, self._engine = config, order, flight, engine
        self._keep, self._progress, self._min_scored = keep, progress, min_scored
        self._failures, self._batch_file = FailureWatch(), batch_file
        self._overlaps, self._is_synchronous = overlaps, not (config.oversample or overlaps)
        self._buffer = Buffer()
        self._before_step: Buffer | None = None
        self._handed_out: dict[PendingGroup, Fate] = {}
        self._judged_before_resume: set[PendingGroup] = set()

    async def take(self, version: int) -> RolloutBatch:
        """A batch for the weights of `version`. On return the engine is paused; rewards may still be running."""
        self.commit()
        self._before_step = copy.deepcopy(self._buffer) if self._is_synchronous else None
        self._progress.begin("generating", self._config.prompts_per_step, "groups")
        self._progress.advance(len(self._buffer.having("completed")))
        await self._fill(version)
        await self._pause()
        self._judge(self._buffer.drafts)
        self._failures.end_step()
        harvest = self._harvest(version)
        if self._batch_file is not None:
            write_batch(self._batch_file(version + 1), harvest)
        return harvest

    def commit(self) -> None:
        """The last batch has been learned. Until then, `halt` takes it back."""
        self._before_step, self._handed_out = None, {}

    @asynccontextmanager
    async def meanwhile(self, version: int | None) -> AsyncIterator[None]:
        """While the learner makes `version`, work on the batch for it. If there is to be none, or the engine shares
        the learner's devices, let that sleep. Afterwards it is paused."""
        if version is None or not self._overlaps:
            await self._engine.sleep()
            yield
            return
        await self._engine.resume()
        filling = asyncio.create_task(self._fill(version))
        try:
            yield
        finally:
            filling.cancel()
            await asyncio.gather(filling, return_exceptions=True)  # whatever it met, the next `take` meets again
        await self._pause()

    async def halt(self) -> None:
        """Stop all work, keeping what it has made. A synchronous step is dropped, so that a resume repeats its bits."""
        await self._pause()
        await self._flight.close()
        for fate in self._handed_out.values():
            self._buffer.ledger.reopen(fate)
        self._buffer.drafts = sorted([*self._handed_out, *self._buffer.drafts], key=lambda draft: draft.id)
        self._buffer = self._before_step or self._buffer
        self.commit()

    def save(self, folder: Path) -> None:
        """A group in flight is stored as it stands, and so counts as aborted."""
        write_buffer(folder, self._buffer)

    def load(
        self, folder: Path, *, same_settings: bool, store: RouteStore | None = None, restore: Restore | None = None
    ) -> None:
        self._buffer = read_buffer(folder, self._order, store, restore)
        self._judged_before_resume = set(self._buffer.having(*_REJECTIONS))
        for draft in [] if same_settings else self._buffer.having(None, "completed"):
            self._buffer.expire(draft, "the run was resumed with other settings")
            draft.rollouts = []  # they may answer a prompt that is no longer in the data

    async def _fill(self, version: int) -> None:
        self._flight.check()
        self._expire(version)
        self._judge(self._buffer.drafts)
        self._draw_tail()
        if not self._is_ready():
            self._flight.gate.open()
        held = sorted(self._buffer.having(None), key=lambda draft: draft.priority(version))
        while not self._is_ready():
            self._check_budgets()
            self._top_up(held)
            await self._until_decision()

    async def _until_decision(self) -> None:
        """Judge groups as they land. One that is merely complete changes nothing until it may have filled the batch."""
        missing = self._config.prompts_per_step - len(self._buffer.having("completed"))
        while True:
            self._judge(landed := await self._flight.landing())
            missing -= len(landed)
            if missing <= 0 or not len(self._flight) or any(draft.verdict != "completed" for draft in landed):
                return

    async def _pause(self) -> None:
        self._flight.gate.shut()
        await self._engine.pause()
        await self._flight.collect()

    def _expire(self, version: int) -> None:
        limit, token_limit = self._config.staleness_limit, self._config.max_token_staleness
        for draft in self._buffer.having(None, "completed"):
            if draft.tail:
                continue
            newest = draft.group.versions.max(initial=-1) if draft.is_generated else version
            if (staleness := draft.staleness(version)) > limit:
                self._buffer.expire(draft, f"its staleness is {staleness}, and rollout.max_staleness {limit}")
            elif token_limit is not None and version - newest > token_limit:
                self._buffer.expire(draft, "all its tokens are past rollout.max_token_staleness")
            if draft.verdict == "expired":
                self._flight.cancel(draft)

    def _judge(self, drafts: Sequence[PendingGroup]) -> None:
        for draft in drafts:
            if draft.verdict or draft in self._flight or draft.unsettled:
                continue
            self._failures.count(group := draft.group)
            if len(group.scores) < self._min_scored:
                draft.verdict, draft.reason = "failed", group.first_error
                continue
            try:
                draft.verdict = "completed" if self._keep(group) else "filtered"
            except Exception as error:
                raise RolloutError(f"rollout.filter failed on {draft.prompt.id}:\n{describe_failure(error)}") from error
            if draft.verdict == "filtered":
                draft.reason = f"rollout.filter rejected the scores {group.scores}"
            self._progress.advance(draft.verdict == "completed")

    def _draw_tail(self) -> None:
        config, buffer = self._config, self._buffer
        if len(buffer.expired) >= config.tail_trigger and not self._tail():
            for _ in range(min(len(buffer.expired), config.prompts_per_step)):
                buffer.draw(self._order, config.samples_per_prompt, tail=True)

    def _tail(self) -> list[PendingGroup]:
        return [draft for draft in self._buffer.having(None, "completed") if draft.tail]

    def _is_ready(self) -> bool:
        enough = len(self._buffer.having("completed")) >= self._config.prompts_per_step
        return enough and all(draft.verdict for draft in self._tail())

    def _top_up(self, held: list[PendingGroup]) -> None:
        """Take groups from `held`, which were drawn earlier and have not been launched in this step, then new ones."""
        # A synchronous run replaces groups in rounds, so that what shares a batch does not depend on timing.
        if self._is_synchronous and len(self._flight):
            return
        held[:] = [draft for draft in held if draft.verdict is None]
        wanted = self._config.prompts_per_step if self._tail() else self._config.groups_in_flight
        active = len(self._buffer.having(None, "completed")) - len(held)
        for _ in range(max(wanted - active, sum(draft.tail for draft in held))):
            self._flight.launch(
                held.pop(0) if held else self._buffer.draw(self._order, self._config.samples_per_prompt)
            )

    def _check_budgets(self) -> None:
        failed, filtered = (
            [draft for draft in self._buffer.having(verdict) if draft not in self._judged_before_resume]
            for verdict in _REJECTIONS
        )
        if len(failed) >= max(self._config.groups_in_flight, _MIN_FAILURE_BUDGET):
            raise RolloutError(
                f"{len(failed)} of the {len(self._buffer.drafts)} groups drawn for this step had too few scored "
                f"rollouts. On {failed[0].prompt.id}:\n{failed[0].reason}"
            )
        if len(filtered) > self._config.filter_budget:
            raise RolloutError(
                f"rollout.filter rejected {len(filtered)} groups in one step and kept "
                f"{len(self._buffer.having('completed'))}. Of the rejected, "
                f"{describe_rejected([draft.group for draft in filtered])}. Check the reward and "
                "rollout.max_new_tokens, choose prompts that the model sometimes solves, or raise rollout.max_filtered."
            )

    def _harvest(self, version: int) -> RolloutBatch:
        buffer, flight = self._buffer, self._flight
        completed = sorted(buffer.having("completed"), key=lambda draft: draft.priority(version))
        ended = {*completed[: self._config.prompts_per_step], *buffer.having("filtered", "failed", "expired")}
        self._handed_out = {
            draft: buffer.ledger.end(draft.group, "trained" if verdict == "completed" else verdict, draft.reason)
            for draft in buffer.drafts
            if draft in ended and (verdict := draft.verdict) is not None
        }
        buffer.drafts = [draft for draft in buffer.drafts if draft not in ended]
        held = Counter(map(self._stage, buffer.drafts))
        harvest = RolloutBatch(
            list(self._handed_out.values()),
            buffer.ledger.balance(held),
            flight.generated,
            flight.retries,
            buffer.skipped,
            flight.generating_seconds,
        )
        flight.generated, flight.retries, flight.generating_seconds = 0, 0, 0.0
        return harvest

    def _stage(self, draft: PendingGroup) -> Stage:
        return "completed" if draft.verdict else "running" if draft in self._flight else "aborted"
