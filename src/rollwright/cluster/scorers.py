"""Run the reward in actors that are spread over the cluster."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rollwright.cluster.actors import Actor
from rollwright.errors import RunError
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.scorer import RewardScorer
from rollwright.types import Prompt, Rollout


class _ScorerDown(RunError):
    pass


class SpreadScorer:
    """One that dies fails the calls that it had, which are then tried again like any failed reward, and is replaced."""

    def __init__(self, config: RewardConfig, local: RewardScorer, count: int, logs: Path) -> None:
        self._config, self._local, self._logs = config, local, logs
        self._actors: list[asyncio.Task[Actor] | None] = [None] * count
        self._loads = [0] * count

    def takes_group(self, prompt: Prompt) -> bool:
        return self._local.takes_group(prompt)

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> list[Rollout]:
        index = self._loads.index(min(self._loads))
        starting = self._actors[index] = self._actors[index] or asyncio.create_task(self._start(index))
        self._loads[index] += 1
        try:
            actor = await asyncio.shield(starting)
            scored = await actor.call("__call__", prompt, [rollout.lightened() for rollout in rollouts])
        except _ScorerDown as error:
            if self._actors[index] is starting:
                self._actors[index] = None
            return [replace(rollout, error=str(error)) for rollout in rollouts]
        finally:
            self._loads[index] -= 1
        return [replace(own, reward=each.reward, error=each.error) for own, each in zip(rollouts, scored, strict=True)]

    async def _start(self, index: int) -> Actor:
        actor = Actor(f"scorer-{index}", None, self._logs, _ScorerDown)
        await actor.build(_scorer, self._config, self._local.total_steps, sys.path)
        return actor


def _scorer(config: RewardConfig, total_steps: int, search_path: list[str]) -> RewardScorer:
    sys.path += [folder for folder in search_path if folder not in sys.path]
    scorer = RewardScorer(config)
    scorer.total_steps = total_steps
    return scorer
