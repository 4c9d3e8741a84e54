"""Sample and score a few groups, for as long as there is time."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rollwright.build import start_pipeline
from rollwright.config import Config
from rollwright.contracts.functions import MALFORMED_RESPONSES
from rollwright.core.types import Group, Rollout
from rollwright.deployment import deploy_engines
from rollwright.inputs.reading import Inputs
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import plan_memory
from rollwright.memory.target import Target
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.buffer import Buffer, PendingGroup
from rollwright.rollout.config import BatchesConfig
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.terminal import Terminal

_ROUND_SIZES = (4, 12, 16)
_GRACE_SECONDS = 15.0
"""How long the rewards may still take once the time for sampling is up."""


@dataclass(frozen=True)
class Trial:
    groups: list[Group]
    """The groups of which at least half was finished, with only the finished rollouts."""
    unfinished: list[Group]
    """The groups of all the other rollouts."""
    malformed: list[Rollout]
    """Useless responses that were made up, and scored."""


def can_sample_here(config: Config, workload: Workload) -> bool:
    config = config.in_one_process().model_copy(update={"batches": BatchesConfig(sample_only=True)})
    return plan_memory(config, workload, Target.to_check(config)).fits


async def try_out(inputs: Inputs, workload: Workload, terminal: Terminal, seconds: float) -> Trial:
    """Sample and score the first groups that training would draw."""
    config, chat, scorer = inputs.config.in_one_process(), inputs.chat, inputs.scorer
    async with aclosing(scorer), AsyncExitStack() as cleanup:
        deployed = await deploy_engines(config, chat, scorer, Path(), terminal, cleanup, workload)
        pipeline = await start_pipeline(config, inputs.program, chat, deployed, cleanup, Path())
        tasks = RolloutTasks(pipeline, config.rollout.model_copy(update={"partial": True, "retries": 0}))
        drawn = await _sample(inputs, tasks, terminal, seconds)
        trial = Trial([], [], await _score_malformed(scorer, [each.to_group() for each in drawn]))
    for pending in drawn:
        group, is_half_done = pending.to_group(), 2 * len(pending.unfinished) <= len(pending.rollouts)
        counted = {each.id: each for each in group.rollouts if is_half_done and (each.reward or each.error)}
        rest = [each for each in group.rollouts if each.id not in counted]
        for groups, rollouts in ((trial.groups, counted.values()), (trial.unfinished, rest)):
            if rollouts:
                groups.append(replace(group, rollouts=tuple(rollouts)))
    return trial


async def _sample(inputs: Inputs, tasks: RolloutTasks, terminal: Terminal, seconds: float) -> list[PendingGroup]:
    """Sample in growing rounds, each of which is no larger than the time that is left seems to allow."""
    order, buffer, began = inputs.order(), Buffer(), time.monotonic()
    for largest in _ROUND_SIZES:
        spent, done = time.monotonic() - began, len(buffer.groups)
        # A larger round is cheaper for each group, by about half.
        affordable = int(2 * done * (seconds / spent - 1)) if done else largest
        size = min(largest, affordable, sum(map(len, inputs.train)) - done)
        if size < 1:
            break
        drawn = [buffer.draw(order, inputs.config.rollout.samples_per_prompt) for _ in range(size)]
        terminal.begin("sampling", size, "groups")
        work = asyncio.create_task(tasks.complete(drawn, terminal))
        await asyncio.wait([work], timeout=seconds - spent)
        if not work.done():
            await tasks.pause_engine()
            with suppress(TimeoutError):
                await asyncio.wait_for(work, _GRACE_SECONDS)
            break
        work.result()
    return list(buffer.groups)


async def _score_malformed(scorer: RewardScorer, groups: list[Group]) -> list[Rollout]:
    """Score useless responses. Sooner or later a model writes one, though none of the few samples may be one."""
    examples = {group.prompt.source: group for group in groups if group.rollouts and group.rollouts[0].segments}
    scored = []
    for group in examples.values():
        graders = scorer.graders_of(group.prompt)
        if graders and not any(each.is_remote for each in graders):
            blank = replace(group.rollouts[0], reward=None, error=None)
            scored += await scorer(group.prompt, [replace(blank, response=text) for text in MALFORMED_RESPONSES])
    return scored
