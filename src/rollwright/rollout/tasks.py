"""The rollouts in flight: a task for each, which generates it, scores it and retries it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

from rollwright.agents.retention import as_kept
from rollwright.core.errors import RunError, describe_failure
from rollwright.core.protocols import Agent, Engine, Progress, Scorer
from rollwright.core.types import ABORTED, Attempt, Generation, Request, Rollout, Sampling, derive_seed
from rollwright.rollout.buffer import PendingGroup
from rollwright.rollout.config import RolloutConfig
from rollwright.runtime.pause_gate import PauseGate
from rollwright.runtime.trace import on_track, record, span

_GRACE_SECONDS = 1.0
"""How long a pause waits for aborted requests to hand in their tokens. One that takes longer stays in flight."""
_CUT_OFF = "The engine aborted the rollout."


@dataclass(frozen=True)
class Recipe:
    """How a rollout is made."""

    agent: Agent
    engine: Engine
    scorer: Scorer
    sampling: Sampling
    seed: int
    caps: Sequence[asyncio.Semaphore] = ()
    """An attempt holds each of these. Waiting for them does not count towards its deadline."""
    track: Callable[[str], str] = "rollout {}".format
    """From a rollout's id to its row in the trace."""


class RolloutTasks:
    """Each result goes into its draft as soon as it exists, so cancelling a task loses only the work in hand."""

    def __init__(self, recipe: Recipe, config: RolloutConfig) -> None:
        self._recipe, self._config = recipe, config
        self._tasks: dict[PendingGroup, dict[int, asyncio.Task[None]]] = {}
        self._generating: set[asyncio.Future[None]] = set()
        self._scoring: set[PendingGroup] = set()
        self._landed: list[PendingGroup] = []
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self.gate = PauseGate()
        """While this is shut, a rollout that the engine aborts waits, in its draft or its agent. Scoring goes on."""
        self._waiting_since: WeakKeyDictionary[PendingGroup, dict[int, float]] = WeakKeyDictionary()
        self._busy_since = self.generating_seconds = 0.0
        self.generated = self.retries = 0

    def __contains__(self, draft: PendingGroup) -> bool:
        return draft in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def launch(self, draft: PendingGroup) -> None:
        """Start or take up again each of the group's rollouts that is not settled and not in flight."""
        for sample in draft.unsettled:
            if sample not in (tasks := self._tasks.setdefault(draft, {})):
                with on_track(self._recipe.track(f"{draft.id}.{sample}")):
                    if (since := self._waiting_since.get(draft, {}).pop(sample, None)) is not None:
                        record("paused", since, time.time())
                    tasks[sample] = asyncio.create_task(self._fly(draft, sample))

    async def complete(self, drafts: Sequence[PendingGroup], progress: Progress) -> None:
        """Launch these groups, and wait until nothing is in flight."""
        try:
            for draft in drafts:
                self.launch(draft)
            while len(self):
                progress.advance(len(await self.landing()))
        finally:
            await self.close()

    async def landing(self) -> list[PendingGroup]:
        """Wait for some groups to have nothing in flight any more."""
        await self._changed.wait()
        self._changed.clear()
        self.check()
        landed, self._landed = self._landed, []
        return landed

    def check(self) -> None:
        """Raise what no retry could mend, such as the engine's end."""
        if self._error is not None:
            raise self._error

    async def collect(self) -> None:
        """After the engine has been paused: let the aborted rollouts come back."""
        if self._generating:
            await asyncio.wait(self._generating, timeout=_GRACE_SECONDS)
        self._landed = []

    def cancel(self, draft: PendingGroup) -> list[asyncio.Task[None]]:
        tasks = list(self._tasks.pop(draft, {}).values())
        for task in tasks:
            task.cancel()
        return tasks

    async def close(self) -> None:
        if tasks := [task for draft in list(self._tasks) for task in self.cancel(draft)]:
            await asyncio.wait(tasks, timeout=10)

    async def _fly(self, draft: PendingGroup, sample: int) -> None:
        try:
            await self._make(draft, sample)
            if not self._recipe.scorer.takes_group(draft.prompt):
                if (made := draft.rollouts[sample]) is not None and made.finish_reason != "abort":
                    await self._score(draft, [sample])
            elif draft.is_generated and draft not in self._scoring:  # the last to finish scores them all
                self._scoring.add(draft)
                try:
                    await self._score(draft, draft.unsettled)
                finally:
                    self._scoring.remove(draft)
        except Exception as fatal:
            self._fail(fatal)
        if (tasks := self._tasks.get(draft)) is not None:
            del tasks[sample]
            if not tasks:
                del self._tasks[draft]
                self._landed.append(draft)
                self._changed.set()

    async def _make(self, draft: PendingGroup, sample: int) -> None:
        for retries_left in reversed(range(self._config.retries + 1)):
            if (failed := await self._attempt(draft, sample)) is None:
                return
            self.retries += retries_left > 0
        draft.rollouts[sample] = failed

    async def _score(self, draft: PendingGroup, samples: Sequence[int]) -> None:
        rollouts = [rollout for sample in samples if (rollout := draft.rollouts[sample]) is not None]
        for retries_left in reversed(range(self._config.retries + 1)):
            with span("reward"):
                scored = await self._recipe.scorer(draft.prompt, rollouts) if rollouts else []
            if all(each.error is None for each in scored):
                break
            self.retries += retries_left > 0
        for sample, rollout in zip(samples, scored, strict=True):
            draft.rollouts[sample] = as_kept(rollout)

    async def _attempt(self, draft: PendingGroup, sample: int) -> Rollout | None:
        """Generate a rollout as far as it can go. If that fails, returns what there is of it, with the error."""
        while (rollout := draft.rollouts[sample]) is None or rollout.finish_reason == "abort":
            if not self.gate.is_open:
                self._waiting_since.setdefault(draft, {})[sample] = time.time()
                return None
            recipe, name = self._recipe, f"{draft.id}.{sample}"
            attempt = Attempt(name, draft.prompt, recipe.sampling, derive_seed(recipe.seed, draft.id, sample), rollout)
            grown = await self._run_agent(draft, attempt)
            if grown.error is not None:
                return grown
            if grown.finish_reason != "abort" or (self._config.partial and grown.length > _length(rollout)):
                draft.rollouts[sample] = grown
            elif self.gate.is_open:
                return _failed(attempt, _CUT_OFF)
        return None

    async def _run_agent(self, draft: PendingGroup, attempt: Attempt) -> Rollout:
        agent = self._recipe.agent
        generate = partial(self._generate if agent.can_be_interrupted else self._generate_whole, draft)
        try:
            async with AsyncExitStack() as held:
                for cap in self._recipe.caps:
                    with span("queued") if cap.locked() else nullcontext():
                        await held.enter_async_context(cap)
                async with self.gate.deadline(self._config.timeout):
                    return await agent(attempt, generate)
        except RunError:
            raise
        except TimeoutError:
            return _failed(attempt, f"The rollout took more than {self._config.timeout:g} s (rollout.timeout).")
        except Exception as error:
            return _failed(attempt, describe_failure(error))

    async def _generate(self, draft: PendingGroup, request: Request) -> Generation:
        began = time.time()
        self._busy_since = self._busy_since if self._generating else began
        self._generating.add(returned := asyncio.get_running_loop().create_future())
        try:
            generation = await self._recipe.engine.generate(request)
        except RunError as fatal:  # an agent might catch it
            self._fail(fatal)
            raise
        finally:
            self._generating.remove(returned)
            returned.set_result(None)
            self.generating_seconds += 0 if self._generating else time.time() - self._busy_since
        _record_phases(began, request, generation)
        self.generated += len(generation.ids)
        if draft.began_at is None:
            draft.began_at = min(generation.versions, default=None)
        return generation

    async def _generate_whole(self, draft: PendingGroup, request: Request) -> Generation:
        """Across pauses, and so perhaps with tokens of several versions."""
        whole = ABORTED
        while whole.finish_reason == "abort":
            with nullcontext() if self.gate.is_open else span("paused"):
                await self.gate.opened()
            more = await self._generate(draft, request.after(whole))
            if more.finish_reason == "abort" and not more.ids and self.gate.is_open:
                raise ConnectionAbortedError(_CUT_OFF)
            whole = whole.then(more)
        return whole

    def _fail(self, fatal: Exception) -> None:
        self._error = self._error or fatal
        self._changed.set()


def _record_phases(began: float, request: Request, generation: Generation) -> None:
    admitted, first, ended = began + generation.queued, began + generation.queued + generation.prefill, time.time()
    if generation.queued > 1e-3:
        record("queued", began, admitted)
    if generation.prefill:
        record("prefill", admitted, first, context=len(request.ids))
    if generation.ids:
        record("decode", first, ended, tokens=len(generation.ids), end=generation.finish_reason)


def _length(rollout: Rollout | None) -> int:
    return 0 if rollout is None else rollout.length


def _failed(attempt: Attempt, error: str) -> Rollout:
    return replace(attempt.so_far or Rollout(attempt.id, (), "", "abort"), error=error)
