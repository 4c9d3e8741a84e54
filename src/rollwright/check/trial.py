"""Sample and score a few groups, for as long as there is time."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from rollwright.build import start_pipeline
from rollwright.core.types import Group, Rollout
from rollwright.deployment import deploy_engines
from rollwright.inputs.reading import Inputs
from rollwright.rollout.buffer import Buffer
from rollwright.rollout.tasks import RolloutTasks
from rollwright.runs.terminal import Terminal

_ROUNDS = (4, 12, 16)
_MALFORMED = ("", 'I am not sure: {"a": \\boxed{')
_GRACE_SECONDS = 15.0


@dataclass(frozen=True)
class Trial:
    groups: list[Group]
    """The groups of which at least half was finished, with only the finished rollouts."""
    unfinished: list[Group]
    """The groups of all the other rollouts."""
    malformed: list[Rollout]
    """Useless responses that were made up, and scored."""


async def try_out(inputs: Inputs, terminal: Terminal, seconds: float) -> Trial:
    """Sample and score the first groups that training would draw."""
    config, chat = inputs.config.in_one_process(), inputs.chat
    order, buffer = inputs.order(), Buffer()
    async with aclosing(inputs.scorer), AsyncExitStack() as cleanup:
        deployed = await deploy_engines(
            config, chat, inputs.scorer, Path(), terminal, cleanup, images=inputs.has_images
        )
        pipeline = await start_pipeline(config, inputs.program, chat, deployed, cleanup, Path())
        tasks = RolloutTasks(pipeline, config.rollout.model_copy(update={"partial": True, "retries": 0}))
        began = time.monotonic()
        for most in _ROUNDS:
            spent, done = time.monotonic() - began, len(buffer.groups)
            # A larger round is cheaper for each group, by about half.
            affordable = int(2 * done * (seconds / spent - 1)) if done else most
            size = min(most, affordable, sum(map(len, inputs.train)) - done)
            if size < 1:
                break
            drawn = [buffer.draw(order, config.rollout.samples_per_prompt) for _ in range(size)]
            terminal.begin("sampling", size, "groups")
            work = asyncio.create_task(tasks.complete(drawn, terminal))
            if not (await asyncio.wait([work], timeout=seconds - spent))[0]:
                await tasks.pause_engine()
                await asyncio.wait([work], timeout=_GRACE_SECONDS)
                work.cancel()
                await asyncio.wait([work])
                break
            work.result()
        groups = [each.to_group() for each in buffer.groups]
        trial = Trial([], [], await _try_malformed(inputs, groups))
    for pending, group in zip(buffer.groups, groups, strict=True):
        is_half_done = 2 * len(pending.unfinished) <= len(pending.rollouts)
        ended = tuple(each for each in group.rollouts if is_half_done and (each.reward or each.error))
        rest = tuple(each for each in group.rollouts if not (is_half_done and (each.reward or each.error)))
        if ended:
            trial.groups.append(replace(group, rollouts=ended))
        if rest:
            trial.unfinished.append(replace(group, rollouts=rest))
    return trial


async def _try_malformed(inputs: Inputs, groups: Sequence[Group]) -> list[Rollout]:
    """Score useless responses. Sooner or later a model writes one, though none of the few samples may be one."""
    examples = {group.prompt.source: group for group in groups if group.rollouts and group.rollouts[0].segments}
    scored = []
    for group in examples.values():
        graders = inputs.scorer.graders_of(group.prompt)
        if graders and not any(each.is_remote for each in graders):
            made_up = [replace(group.rollouts[0], response=text, reward=None, error=None) for text in _MALFORMED]
            scored += await inputs.scorer(group.prompt, made_up)
    return scored
