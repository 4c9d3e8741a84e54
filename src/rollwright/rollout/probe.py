"""A short test of whether the engine serves the learner's weights."""

import asyncio
import math
from dataclasses import replace

from rollwright.errors import InputError
from rollwright.protocols import Agent, Learner, LogprobKind
from rollwright.types import Mismatch, Prompt, Sampling

_TOKENS = 8


async def probe(agent: Agent, learner: Learner, prompt: Prompt, sampling: Sampling, engines: int = 1) -> Mismatch:
    """The worst of so many rollouts, which a pool sends to as many engines."""
    short = replace(sampling, max_new_tokens=min(_TOKENS, sampling.max_new_tokens), stop_ids=frozenset(), stop=())
    rollouts = await asyncio.gather(*(agent(prompt, short, f"probe-{index}", index) for index in range(engines)))
    mismatches = [await learner.compare(rollout.segments) for rollout in rollouts]
    return max(mismatches, key=lambda each: math.inf if math.isnan(each.k3_kl) else each.k3_kl)


def require_full_logprobs(kind: LogprobKind, sampling: Sampling) -> None:
    """Refuse settings under which an engine's logprobs are not those of the whole tempered vocabulary."""
    if kind == "raw" and sampling.logprob_temperature != 1:
        raise InputError("This engine gives logprobs from before the temperature, so rollout.temperature must be 1.")
    if kind == "processed" and (sampling.top_k or sampling.top_p < 1):
        raise InputError("This engine gives logprobs from after top-p and top-k, so neither can be used with it.")
