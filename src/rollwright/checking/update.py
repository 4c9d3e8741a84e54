"""Take a real update on made-up rollouts that are as long as the config allows."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.prompts import Prompt
from rollwright.core.requests import Generation
from rollwright.core.routes import route_type
from rollwright.core.types import NOT_SAMPLED, Batch, Group, Mismatch, Rollout, Segment
from rollwright.deployment import Deployment
from rollwright.inputs.reading import Inputs
from rollwright.memory.estimate import middle_and_largest

_WORDS = "Each of these 12 words stands for a token, as in 3 + 45 = 48."


@dataclass(frozen=True)
class UpdateTrial:
    rollouts: int
    full_rollouts: int
    """Of a whole update. Time may have allowed fewer, which fill its micro-batches all the same."""
    prompt_tokens: int
    response_tokens: int
    seconds: float
    peak_bytes: int
    is_finite: bool
    mismatch: Mismatch | None
    """Between the engine and the learner, once the new weights have been published."""


async def try_update(inputs: Inputs, deployed: Deployment, seconds: float) -> UpdateTrial:
    """A short update comes first, since memory is at its peak only once the optimizer has its state."""
    config, learner, engine = inputs.config, deployed.learner, deployed.engine
    batches = _LongestBatches(inputs, deployed)

    async def timed(rollouts: int) -> tuple[bool, float]:
        batch, began = batches.of(rollouts), time.monotonic()
        return (await learner.update(batch)).finite, time.monotonic() - began

    await engine.pause()
    await engine.sleep()
    await learner.wake()
    full = (
        math.ceil(config.rollout.prompts_per_step / config.optim.updates_per_step) * config.rollout.samples_per_prompt
    )
    few = min(full, batches.rollouts_per_round)
    _, first_seconds = await timed(few)
    rollouts = min(full, max(2 * few, int(few * (seconds / first_seconds - 1))))
    is_finite, taken = await timed(rollouts)

    # Engines that are the user's own outlive the check, and are not given weights that were trained on nonsense.
    mismatch = None if config.engine.is_external else await publish_and_probe(deployed, 1)
    peak = int((await deployed.gauges())["memory/peak_bytes"])
    return UpdateTrial(rollouts, full, batches.prompt_tokens, batches.response_tokens, taken, peak, is_finite, mismatch)


async def publish_and_probe(deployed: Deployment, version: int) -> Mismatch | None:
    await deployed.engine.pause()
    await deployed.learner.sleep()
    await deployed.engine.wake()
    await deployed.transport.publish(version)
    await deployed.engine.resume()
    return await deployed.probe()


class _LongestBatches:
    """Their tokens are of no version, so the guard has none to compare."""

    def __init__(self, inputs: Inputs, deployed: Deployment) -> None:
        plan, config = deployed.plan, inputs.config
        self._routers, self._samples = deployed.routers, config.rollout.samples_per_prompt
        self._words, self._rng = np.append(inputs.chat.encode(_WORDS), np.int32(0)), np.random.default_rng(config.seed)
        self.prompt_tokens = plan.estimate.prompt_tokens
        room = (inputs.chat.context or math.inf) - self.prompt_tokens
        self.response_tokens = int(max(1, min(plan.estimate.response_tokens(), room)))
        self._prompt, self._context = _longest_prompt(inputs, self.prompt_tokens)
        if config.is_supervised:  # the plan counts a row's responses among its prompt's tokens
            whole, self.prompt_tokens = self.prompt_tokens, len(self._context.ids)
            self.response_tokens = max(1, whole - self.prompt_tokens)
        each = self.response_tokens + self.prompt_tokens / self._samples
        sizes = config.cluster.sizes
        self.rollouts_per_round = sizes.shares * math.ceil(plan.micro_batch_tokens * sizes.cp / each)
        """So many give each rank a full micro-batch."""

    def of(self, count: int) -> Batch:
        """They are in one group, so that `optim.updates_per_step` does not divide them."""
        prompts = [self._padded_prompt() for _ in range(math.ceil(count / self._samples))]
        rollouts = [Rollout(str(n), (self._answered(prompts[n // self._samples]),), "", "length") for n in range(count)]
        return Batch(1, [Group(0, self._prompt, tuple(rollouts))], [[(-1.0) ** n for n in range(count)]])

    def _padded_prompt(self) -> Segment:
        """Each begins in its own way, or they would share their tokens."""
        ids = np.append(self._context.ids, self._draw(self.prompt_tokens - len(self._context.ids)))
        pixels = self._context.pixels
        free = min(4, len(ids)) if pixels is None else min(4, max(0, int(pixels.places[0]) - 1))
        ids[:free] = self._draw(free)
        return Segment.of_context(ids, pixels)

    def _answered(self, prompt: Segment) -> Segment:
        size = self.response_tokens
        segment = prompt.extended(Generation(self._draw(size).tolist(), [-5.0] * size, [NOT_SAMPLED] * size, "length"))
        if (shape := self._routers) is None:
            return segment
        # A token's experts follow from its id, so that a group's rollouts share their prompt's routes.
        first = segment.ids[:-1, None, None] * shape.top_k + np.arange(shape.routers)[:, None]
        routes = np.sort((first + np.arange(shape.top_k)) % shape.experts)
        return replace(segment, routes=routes.astype(route_type(shape.experts)))

    def _draw(self, count: int) -> np.ndarray:
        return self._rng.choice(self._words, count)


def _longest_prompt(inputs: Inputs, limit: int) -> tuple[Prompt, Segment]:
    """Return a training prompt of at most `limit` tokens: the longest that is found, with images if any has them."""
    order = inputs.order()
    candidates = [
        order[order.next_usable(0)],
        *(each for prompts in inputs.train for each in middle_and_largest(prompts)),
    ]
    read = []
    for prompt in candidates:
        try:
            read.append((prompt, inputs.chat.read(prompt)))
        except InputError:  # such a row is skipped when it is drawn
            continue
    fitting = [each for each in read if len(each[1].ids) <= limit] or read[:1]
    return max(fitting, key=lambda each: (bool(each[0].images), len(each[1].ids)))
