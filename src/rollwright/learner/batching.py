"""Cut a batch into optimizer updates, those into micro-batches, and deal those out to the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from rollwright.algorithms.normalization import denominators
from rollwright.core.types import Batch, Example, Generation, Segment
from rollwright.learner.config import LearnerSettings
from rollwright.models.language_model import LanguageModel, PackedModel
from rollwright.models.packing import Keys, keys_to_score, shared_length, tree_order


@dataclass(frozen=True)
class TokenBudget:
    budget: int
    """Of one micro-batch, in tokens."""
    borrowing: float | None
    """The memory of a token that is borrowed from a shared prefix, as a share of a new one's. None: none can be."""
    parity: float = math.inf
    """The length of context at which a token's attention costs as many FLOPs as its matrix products."""

    @classmethod
    def of(cls, policy: LanguageModel, budget: int) -> Self:
        borrowing = None
        if isinstance(policy, PackedModel):
            # A recurrent layer reads a borrowed token again. Attention needs at most a copy of its keys and values.
            borrowing = 1 / 2 if policy.hybrid else 1 / 32 if policy.copies_prefixes else 1 / 256
        # A usual layer's products take 24 x width² FLOPs for a token, and its attention 4 x width for each pair.
        return cls(budget, borrowing, 6 * policy.model.get_output_embeddings().weight.shape[1])


@dataclass(eq=False)
class MicroBatch:
    examples: list[Example] = field(default_factory=list)
    tokens: int = 0
    """How many tokens pass through the model. Prefixes shared by chance between groups can make it fewer."""
    cost: float = 0.0
    """Its memory, in tokens."""
    flops: float = 0.0
    """In those of a token with no context."""
    denominators: Sequence[int] = ()
    """Of each example's loss."""
    update_tokens: int = 0
    """All the trained tokens of the update, counted before any is skipped or split off."""
    is_filler: bool = False
    """It counts for nothing, and is there so that a rank joins the others' collectives."""

    @property
    def segments(self) -> list[Segment]:
        return [example.segment for example in self.examples]

    @property
    def lengths(self) -> list[int]:
        return [example.segment.trained_tokens for example in self.examples]


UpdatePlan = Sequence[MicroBatch]


@dataclass(frozen=True)
class Work:
    """One share of a step. Every share has as many updates as the others, with as many micro-batches in each."""

    step: int
    plans: Sequence[UpdatePlan]
    """Without the updates that have nothing to compute."""
    trained: int
    """Tokens of the whole step, as are those computed."""
    computed: int


def plan_work(batch: Batch, settings: LearnerSettings, layout: TokenBudget, shares: int) -> list[Work]:
    groups, count = batch.groups, settings.optim.updates_per_step
    parts = (groups[index * len(groups) // count : (index + 1) * len(groups) // count] for index in range(count))
    plans = [plan for part in parts if (plan := _plan(part, settings, layout, shares))]
    trained = sum(example.segment.trained_tokens for group in groups for example in group)
    computed = sum(micro.tokens for plan in plans for micro in plan)
    dealt = [_deal(plan, shares) if shares > 1 else [plan] for plan in plans]
    return [Work(batch.step, [each[share] for each in dealt], trained, computed) for share in range(shares)]


def _plan(
    groups: Sequence[Sequence[Example]], settings: LearnerSettings, layout: TokenBudget, shares: int
) -> UpdatePlan:
    algorithm, examples = settings.algorithm, [example for group in groups for example in group]
    of = dict(zip(examples, denominators(examples, algorithm.normalize, settings.max_new_tokens), strict=True))
    total = sum(example.segment.trained_tokens for example in examples)
    useful = [
        [each for each in group if each.segment.trained_tokens and (each.advantage or not algorithm.needs_advantage)]
        for group in groups
    ]
    batches = fill_micro_batches(useful, layout)
    if len(batches) % shares:  # smaller ones, so that the last round leaves fewer ranks idle
        wanted = shares * math.ceil(len(batches) / shares)
        budget = math.ceil(1.1 * sum(micro.cost for micro in batches) / wanted)
        smaller = fill_micro_batches(useful, replace(layout, budget=min(layout.budget, budget)))
        batches = min(batches, smaller, key=lambda each: _duration(each, shares))
    return [
        replace(micro, denominators=[of[each] for each in micro.examples], update_tokens=total) for micro in batches
    ]


def _duration(batches: Sequence[MicroBatch], shares: int) -> float:
    """Ranks wait for each other in every layer, so a round takes as long as its heaviest micro-batch."""
    return sum(sorted((micro.flops for micro in batches), reverse=True)[::shares])


def _deal(plan: UpdatePlan, shares: int) -> list[UpdatePlan]:
    """Micro-batches of like weight run together. The heaviest of a round goes to the rank that has had least."""
    hands: list[list[MicroBatch]] = [[] for _ in range(shares)]
    waiting = sorted(plan, key=lambda micro: micro.flops)
    while waiting:
        for hand in sorted(hands, key=lambda hand: sum(micro.flops for micro in hand)):
            hand.append(waiting.pop() if waiting else _filler())
    return list(hands)


def _filler() -> MicroBatch:
    segment = Segment.of_context(np.zeros(1, np.int32)).extended(Generation([0], [0.0], [0], "length"))
    return MicroBatch([Example(segment, 0.0)], denominators=[1], update_tokens=1, is_filler=True)


def fill_micro_batches(groups: Sequence[Sequence[Example]], layout: TokenBudget) -> list[MicroBatch]:
    """Fill micro-batches in turn. A group is split only if it alone is over the budget."""
    batches, budget, borrowing = [MicroBatch()], layout.budget, layout.borrowing

    def cost(previous: Keys | None, ids: Keys) -> tuple[int, float]:
        borrowed = shared_length(previous, ids) if borrowing is not None and previous is not None else 0
        return len(ids) - borrowed, len(ids) - borrowed + borrowed * (borrowing or 0)

    last: Keys | None = None
    for group in groups:
        sequences = [keys_to_score(example.segment) for example in group]
        order = tree_order(sequences)
        ordered = [sequences[index] for index in order]
        if batches[-1].cost + sum(cost(*pair)[1] for pair in zip([last, *ordered], ordered, strict=False)) > budget:
            batches.append(MicroBatch())
            last = None
        for index, ids in zip(order, ordered, strict=True):
            if batches[-1].cost + cost(last, ids)[1] > budget:
                batches.append(MicroBatch())
                last = None
            tokens, added = cost(last, ids)
            batches[-1].examples.append(group[index])
            batches[-1].tokens += tokens
            batches[-1].cost += added
            batches[-1].flops += tokens * (1 + (len(ids) - tokens / 2) / layout.parity)
            last = ids
    return [batch for batch in batches if batch.examples]
