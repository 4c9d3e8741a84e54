"""Cut a batch into optimizer updates, and those into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rollwright.algorithms.normalization import denominators
from rollwright.learner.config import LearnerSettings
from rollwright.models.context import Context
from rollwright.models.packing import Keys, shared_length, tree_order
from rollwright.models.policy import PackedPolicy, Policy
from rollwright.types import Example, Segment


def borrowing_cost(policy: Policy) -> float | None:
    """The memory of a token that is borrowed from a shared prefix, as a share of a new one's. None: none can be.

    Attention needs only a copy of its keys and values, but a recurrent layer reads it again.
    """
    return (1 / 2 if policy.hybrid else 1 / 32) if isinstance(policy, PackedPolicy) else None


@dataclass(frozen=True)
class Layout:
    budget: int
    """Of one micro-batch, in tokens."""
    borrowing: float | None


@dataclass(eq=False)
class MicroBatch:
    examples: list[Example] = field(default_factory=list)
    tokens: int = 0
    """How many tokens pass through the model. Prefixes shared by chance between groups can make it fewer."""
    cost: float = 0.0
    denominators: Sequence[int] = ()
    """Of each example's loss."""
    update_tokens: int = 0
    """All the trained tokens of the update, counted before any is skipped or split off."""

    @property
    def segments(self) -> list[Segment]:
        return [example.segment for example in self.examples]

    @property
    def lengths(self) -> list[int]:
        return [example.segment.trained_tokens for example in self.examples]


UpdatePlan = Sequence[MicroBatch]


def plan_updates(groups: Sequence[Sequence[Example]], settings: LearnerSettings, layout: Layout) -> list[UpdatePlan]:
    count = settings.optim.updates_per_step
    parts = (groups[index * len(groups) // count : (index + 1) * len(groups) // count] for index in range(count))
    return [_plan(part, settings, layout) for part in parts]


def _plan(groups: Sequence[Sequence[Example]], settings: LearnerSettings, layout: Layout) -> UpdatePlan:
    algorithm, examples = settings.algorithm, [example for group in groups for example in group]
    of = dict(zip(examples, denominators(examples, algorithm.normalize, settings.max_new_tokens), strict=True))
    total = sum(example.segment.trained_tokens for example in examples)
    useful = [
        [each for each in group if each.segment.trained_tokens and (each.advantage or not algorithm.needs_advantage)]
        for group in groups
    ]
    return [
        replace(micro, denominators=[of[example] for example in micro.examples], update_tokens=total)
        for micro in fill_micro_batches(useful, layout)
    ]


def fill_micro_batches(groups: Sequence[Sequence[Example]], layout: Layout) -> list[MicroBatch]:
    """Fill micro-batches in turn. A group is split only if it alone is over the budget."""
    batches, budget, borrowing = [MicroBatch()], layout.budget, layout.borrowing

    def cost(previous: Keys | None, ids: Keys) -> tuple[int, float]:
        borrowed = shared_length(previous, ids) if borrowing is not None and previous is not None else 0
        return len(ids) - borrowed, len(ids) - borrowed + borrowed * (borrowing or 0)

    last: Keys | None = None
    for group in groups:
        sequences = [Context.to_score(example.segment).keys for example in group]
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
            last = ids
    return [batch for batch in batches if batch.examples]
