"""Make and score groups, for training and for evaluation."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rollwright.errors import RunError
from rollwright.protocols import Agent, Progress, Scorer
from rollwright.types import Group, Prompt, Rollout, Sampling, derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class GroupMaker:
    agent: Agent
    scorer: Scorer
    sampling: Sampling
    size: int
    seed: int
    progress: Progress

    async def make(self, prompts: Sequence[tuple[int, Prompt]], phase: str) -> list[Group]:
        """One group for each (group id, prompt). A rollout is scored as soon as it ends, while others go on."""
        self.progress.begin(phase, len(prompts) * self.size, "rollouts")
        rollouts = await _all(self._rollout(*each, sample) for each in prompts for sample in range(self.size))
        return [
            Group(group_id, prompt, tuple(rollouts[index * self.size : (index + 1) * self.size]))
            for index, (group_id, prompt) in enumerate(prompts)
        ]

    async def _rollout(self, group_id: int, prompt: Prompt, sample: int) -> Rollout:
        seed = derive_seed(self.seed, group_id, sample)
        rollout = await self.agent(prompt, self.sampling, f"{group_id}.{sample}", seed)
        if rollout.finish_reason == "abort":
            rollout = replace(rollout, error="The engine aborted the rollout.")
        else:
            rollout = await self.scorer(prompt, rollout)
        self.progress.advance()
        return rollout


async def evaluate(maker: GroupMaker, prompts: Sequence[Prompt]) -> list[Group]:
    groups = await maker.make(list(enumerate(prompts)), "evaluating")
    if all(rollout.reward is None for group in groups for rollout in group.rollouts):
        raise RunError(f"No held-out rollout could be scored. On {groups[0].prompt.id}:\n{first_error(groups[0])}")
    return groups


def first_error(group: Group) -> str:
    return next(rollout.error for rollout in group.rollouts if rollout.error is not None)


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but the first error cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]
