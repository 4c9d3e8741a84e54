"""Cut a batch into optimizer updates, those into micro-batches, and deal those out to the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from rollwright.algorithms.losses import denominators
from rollwright.core.requests import Generation
from rollwright.core.types import Batch, Group, Segment
from rollwright.learner.config import LearnerSettings
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.logprobs import Scores
from rollwright.models.packing import Keys, keys_to_score, shared_length, tree_order


@dataclass(eq=False)
class MicroBatch:
    """The segments of one forward and backward pass. Each of its tensors has the shape [trained tokens]."""

    segments: list[Segment] = field(default_factory=list)
    advantages: Sequence[float] = ()
    denominators: Sequence[int] = ()
    """Each segment has one advantage, and one denominator for its loss."""
    update_tokens: int = 0
    """All the trained tokens of the update, counted before any is skipped or split off."""
    tokens: int = 0
    """How many tokens pass through the model. Prefixes shared by chance between groups can make it fewer."""
    memory: float = 0.0
    """In units of one token that shares nothing."""
    flops: float = 0.0
    """In units of one token with no context."""
    is_filler: bool = False
    """A filler counts for nothing, and is there so that a rank joins the others' collectives."""

    old: Scores | None = None
    """The policy's scores from before the step's first update, if they took a pass of their own."""
    kl_penalty: Tensor | None = None
    """The KL to the reference, where that is a penalty in the reward."""
    token_advantages: Tensor | None = None
    """Where advantages differ from token to token, these replace those of the segments."""
    returns: Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        return [segment.trained_tokens for segment in self.segments]


@dataclass(frozen=True)
class TokenBudget:
    """How much fits into a micro-batch of a given model."""

    tokens: int
    shared_cost: float | None
    """The memory of a token in a shared prefix, as a fraction of a new token's. None if no prefix can be shared."""
    parity: float = math.inf
    """The length of context at which a token's attention costs as many FLOPs as its matrix products."""
    rope_switch: int | None = None
    """A longer sequence is read twice, up to this length and whole."""

    @classmethod
    def of(cls, policy: LanguageModel, tokens: int) -> Self:
        # A usual layer's products take 24 x width² FLOPs for a token, and its attention 4 x width for each pair.
        parity = 6 * policy.width
        if not isinstance(policy, PackedModel):
            return cls(tokens, None, parity, policy.rope_switch)
        if policy.hybrid:  # a recurrent layer reads a shared token again
            return cls(tokens, 1 / 2, parity, policy.rope_switch)
        return cls(tokens, 1 / 32 if policy.copies_prefixes else 1 / 256, parity, policy.rope_switch)

    def cost(self, previous: Keys | None, keys: Keys) -> tuple[int, float]:
        """Return the tokens and the memory that a sequence adds when it is packed after `previous`."""
        if self.rope_switch is not None and len(keys) > self.rope_switch:
            return len(keys) + self.rope_switch, len(keys) + self.rope_switch
        if self.shared_cost is None or previous is None:
            return len(keys), len(keys)
        shared = shared_length(previous, keys)
        return len(keys) - shared, len(keys) - shared + shared * self.shared_cost


def split_batch(
    batch: Batch, settings: LearnerSettings, budget: TokenBudget, shares: int
) -> list[list[list[MicroBatch]]]:
    """Return the micro-batches by share of the ranks, and then by update. An update with no work is left out.

    Every share has as many updates as the others, with as many micro-batches in each.
    """
    size, count = len(batch.groups), settings.optim.updates_per_step
    updates = []
    for index in range(count):
        part = slice(index * size // count, (index + 1) * size // count)
        micro_batches = _split_update(batch.groups[part], batch.advantages[part], settings, budget, shares)
        if micro_batches:
            updates.append(_deal(micro_batches, shares) if shares > 1 else [micro_batches])
    return [[update[share] for update in updates] for share in range(shares)]


def fill_micro_batches(groups: Sequence[Sequence[Segment]], budget: TokenBudget) -> list[MicroBatch]:
    """Fill micro-batches in turn. A group is split only if it alone is over the budget."""
    batches = [MicroBatch()]
    previous: Keys | None = None
    for group in groups:
        sequences = [keys_to_score(segment) for segment in group]
        order = tree_order(sequences)
        ordered = [sequences[index] for index in order]
        of_group = sum(memory for _, memory in map(budget.cost, [previous, *ordered], ordered))
        for index, keys in zip(order, ordered, strict=True):
            needed = of_group if index == order[0] else budget.cost(previous, keys)[1]
            if batches[-1].memory + needed > budget.tokens:
                batches.append(MicroBatch())
                previous = None
            tokens, memory = budget.cost(previous, keys)
            batches[-1].segments.append(group[index])
            batches[-1].tokens += tokens
            batches[-1].memory += memory
            batches[-1].flops += tokens * (1 + (len(keys) - tokens / 2) / budget.parity)
            previous = keys
    return [micro for micro in batches if micro.segments]


def refill(micro: MicroBatch, budget: TokenBudget) -> list[MicroBatch]:
    """Cut a micro-batch to a lower budget. Each part takes its share of what is known of the segments and tokens."""
    if micro.memory <= budget.tokens or len(micro.segments) == 1:
        return [micro]
    parts = fill_micro_batches([[segment] for segment in micro.segments], budget)
    segments = tokens = slice(0, 0)

    def share(values: Any) -> Any:
        return None if values is None else values[tokens]

    for part in parts:
        segments = slice(segments.stop, segments.stop + len(part.segments))
        tokens = slice(tokens.stop, tokens.stop + sum(part.lengths))
        part.advantages, part.denominators = micro.advantages[segments], micro.denominators[segments]
        part.update_tokens, part.kl_penalty = micro.update_tokens, share(micro.kl_penalty)
        part.token_advantages, part.returns = share(micro.token_advantages), share(micro.returns)
        if (old := micro.old) is not None:
            part.old = Scores(*map(share, old._replace(rerouted=None)))
    return parts


def _split_update(
    groups: Sequence[Group],
    group_advantages: Sequence[Sequence[float]],
    settings: LearnerSettings,
    budget: TokenBudget,
    shares: int,
) -> list[MicroBatch]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    advantages = [advantage for each in group_advantages for advantage in each]
    lengths = [rollout.length for rollout in rollouts]
    divisors = denominators(lengths, advantages, settings.algorithm.normalize, settings.max_new_tokens)
    owner = {segment: index for index, rollout in enumerate(rollouts) for segment in rollout.segments}

    def has_gradient(segment: Segment) -> bool:
        has_signal = advantages[owner[segment]] != 0 or not settings.algorithm.needs_advantage
        return has_signal and segment.trained_tokens > 0

    useful = [
        [each for rollout in group.rollouts for each in rollout.segments if has_gradient(each)] for group in groups
    ]
    batches = fill_micro_batches(useful, budget)
    if len(batches) % shares:  # try smaller ones, so that the last round leaves fewer ranks idle
        wanted = shares * math.ceil(len(batches) / shares)
        tokens = math.ceil(1.1 * sum(micro.memory for micro in batches) / wanted)
        smaller = fill_micro_batches(useful, replace(budget, tokens=min(budget.tokens, tokens)))
        batches = min(batches, smaller, key=lambda each: _duration(each, shares))
    for micro in batches:
        micro.advantages = [advantages[owner[segment]] for segment in micro.segments]
        micro.denominators = [divisors[owner[segment]] for segment in micro.segments]
        micro.update_tokens = sum(lengths)
    return batches


def _duration(batches: Sequence[MicroBatch], shares: int) -> float:
    """Estimate how long the ranks take over these micro-batches, in the unit of `MicroBatch.flops`.

    Ranks wait for each other in every layer, so a round takes as long as its heaviest micro-batch.
    """
    return sum(sorted((micro.flops for micro in batches), reverse=True)[::shares])


def _deal(batches: Sequence[MicroBatch], shares: int) -> list[list[MicroBatch]]:
    """Give each data-parallel rank as many micro-batches, with fillers where there are too few.

    Micro-batches of like weight run together. The heaviest of a round goes to the share that has had least.
    """
    dealt: list[list[MicroBatch]] = [[] for _ in range(shares)]
    waiting = sorted(batches, key=lambda micro: micro.flops)
    while waiting:
        for share in sorted(dealt, key=lambda share: sum(micro.flops for micro in share)):
            share.append(waiting.pop() if waiting else _filler())
    return dealt


def _filler() -> MicroBatch:
    segment = Segment.of_context(np.zeros(1, np.int32)).extended(Generation([0], [0.0], [0], "length"))
    return MicroBatch([segment], advantages=[0.0], denominators=[1], update_tokens=1, is_filler=True)
