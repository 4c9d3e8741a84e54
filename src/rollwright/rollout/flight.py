"""The rollouts in flight: a task for each, which generates it, scores it and retries it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollwright.errors import RunError, describe_failure
from rollwright.protocols import Agent, Progress, Scorer
from rollwright.rollout.buffer import Draft
from rollwright.rollout.config import RolloutConfig
from rollwright.types import Group, Rollout, Sampling, derive_seed

_GRACE_SECONDS = 1.0
"""How long a pause waits for agents to hand in their tokens. One that takes longer stays in flight."""


@dataclass(frozen=True)
class Recipe:
    """How a rollout is made."""

    agent: Agent
    scorer: Scorer
    sampling: Sampling
    seed: int


class Flight:
    """Each result goes into its draft as soon as it exists, so cancelling a task loses only the work in hand."""

    def __init__(self, recipe: Recipe, config: RolloutConfig) -> None:
        self._recipe, self._config = recipe, config
        self._tasks: dict[Draft, dict[int, asyncio.Task[None]]] = {}
        self._generating: set[asyncio.Future[None]] = set()
        self._scoring: set[Draft] = set()
        self._landed = asyncio.Event()
        self._error: Exception | None = None
        self.paused = False
        """While this is set, a rollout that the engine aborts waits in its draft. Scoring goes on."""
        self.generated = self.retries = 0

    def __contains__(self, draft: Draft) -> bool:
        return draft in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def launch(self, draft: Draft) -> None:
        """Start or take up again each of the group's rollouts that is not settled and not in flight."""
        for sample in draft.unsettled:
            if sample not in (tasks := self._tasks.setdefault(draft, {})):
                tasks[sample] = asyncio.create_task(self._fly(draft, sample))

    async def complete(self, drafts: Sequence[Draft], progress: Progress) -> None:
        """Launch these groups, and wait until nothing is in flight."""
        try:
            for draft in drafts:
                self.launch(draft)
            while flying := len(self):
                await self.landing()
                progress.advance(flying - len(self))
        finally:
            await self.close()

    async def landing(self) -> None:
        """Wait until some group has nothing in flight any more."""
        await self._landed.wait()
        self._landed.clear()
        self.check()

    def check(self) -> None:
        """Raise what no retry could mend, such as the engine's end."""
        if self._error is not None:
            raise self._error

    async def collect(self) -> None:
        """After the engine has been paused: let the aborted rollouts come back."""
        if self._generating:
            await asyncio.wait(self._generating, timeout=_GRACE_SECONDS)

    def cancel(self, draft: Draft) -> list[asyncio.Task[None]]:
        tasks = list(self._tasks.pop(draft, {}).values())
        for task in tasks:
            task.cancel()
        return tasks

    async def close(self) -> None:
        if tasks := [task for draft in list(self._tasks) for task in self.cancel(draft)]:
            await asyncio.wait(tasks, timeout=10)

    async def _fly(self, draft: Draft, sample: int) -> None:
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
            self._error = self._error or fatal
            self._landed.set()
        if (tasks := self._tasks.get(draft)) is not None:
            del tasks[sample]
            if not tasks:
                del self._tasks[draft]
                self._landed.set()

    async def _make(self, draft: Draft, sample: int) -> None:
        for retries_left in reversed(range(self._config.retries + 1)):
            if (error := await self._attempt(draft, sample)) is None:
                return
            self.retries += retries_left > 0
        so_far = draft.rollouts[sample] or Rollout(f"{draft.id}.{sample}", (), "", "abort")
        draft.rollouts[sample] = replace(so_far, error=error)

    async def _score(self, draft: Draft, samples: Sequence[int]) -> None:
        rollouts = [rollout for sample in samples if (rollout := draft.rollouts[sample]) is not None]
        for retries_left in reversed(range(self._config.retries + 1)):
            scored = await self._recipe.scorer(draft.prompt, rollouts) if rollouts else []
            if all(each.error is None for each in scored):
                break
            self.retries += retries_left > 0
        for sample, rollout in zip(samples, scored, strict=True):
            draft.rollouts[sample] = rollout

    async def _attempt(self, draft: Draft, sample: int) -> str | None:
        """Generate a rollout as far as it can go. Returns what went wrong, if anything did."""
        while (rollout := draft.rollouts[sample]) is None or rollout.finish_reason == "abort":
            if self.paused:
                return None
            try:
                grown = await self._generate(draft, sample)
            except RunError:
                raise
            except TimeoutError:
                return f"The rollout took more than {self._config.timeout:g} s (rollout.timeout)."
            except Exception as error:
                return describe_failure(error)
            gained = grown.length - (rollout.length if rollout else 0)
            self.generated += gained
            if grown.finish_reason != "abort" or (self._config.partial and gained):
                draft.rollouts[sample] = grown
            elif not self.paused:
                return "The engine aborted the rollout."
            elif gained and draft.restarted_since is None:
                draft.restarted_since = int(Group(draft.id, draft.prompt, (grown,)).versions.min())
        return None

    async def _generate(self, draft: Draft, sample: int) -> Rollout:
        recipe, returned = self._recipe, asyncio.get_running_loop().create_future()
        seed = derive_seed(recipe.seed, draft.id, sample)
        self._generating.add(returned)
        try:
            async with asyncio.timeout(self._config.timeout):
                so_far = draft.rollouts[sample]
                return await recipe.agent(draft.prompt, recipe.sampling, f"{draft.id}.{sample}", seed, so_far)
        finally:
            self._generating.remove(returned)
            returned.set_result(None)
