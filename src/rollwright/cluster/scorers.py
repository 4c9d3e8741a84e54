"""Run the reward in actors that are spread over the cluster."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rollwright.cluster.actor_pool import ActorDown, ActorPool
from rollwright.cluster.actors import Actor
from rollwright.core.prompts import Prompt
from rollwright.core.types import Rollout
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.scorer import RewardScorer


class SpreadScorer:
    """An actor that dies is replaced. The calls that it had fail, and are tried again like any failed reward."""

    def __init__(self, config: RewardConfig, local: RewardScorer, count: int, logs: Path) -> None:
        self._config, self._local, self._actors = config, local, ActorPool("scorer", count, logs, self._build)

    def takes_group(self, prompt: Prompt) -> bool:
        return self._local.takes_group(prompt)

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> list[Rollout]:
        try:
            async with self._actors.least_busy() as actor:
                scored = await actor.call("__call__", prompt, [rollout.without_bulk() for rollout in rollouts])
        except ActorDown as error:
            return [replace(rollout, error=str(error)) for rollout in rollouts]
        return [replace(own, reward=each.reward, error=each.error) for own, each in zip(rollouts, scored, strict=True)]

    async def _build(self, actor: Actor) -> None:
        await actor.build(_scorer, self._config, self._local.total_steps, sys.path)


def _scorer(config: RewardConfig, total_steps: int, search_path: list[str]) -> RewardScorer:
    sys.path += [folder for folder in search_path if folder not in sys.path]
    scorer = RewardScorer(config)
    scorer.total_steps = total_steps
    scorer.use_workers()
    return scorer
