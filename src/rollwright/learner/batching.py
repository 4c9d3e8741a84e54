"""Cut a batch into optimizer updates, and those into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rollwright.models.context import Context
from rollwright.models.packing import Keys, shared_length, tree_order
from rollwright.models.policy import PackedPolicy, Policy
from rollwright.types import Example


def borrowing_cost(policy: Policy) -> float | None:
    """The memory of a token that is borrowed from a shared prefix, as a share of a new one's. None: none can be.

    Attention needs only a copy of its keys and values, but a recurrent layer reads it again.
    """
    return (1 / 2 if policy.hybrid else 1 / 32) if isinstance(policy, PackedPolicy) else None


@dataclass
class MicroBatch:
    examples: list[Example] = field(default_factory=list)
    tokens: int = 0
    """How many tokens pass through the model. Prefixes shared by chance between groups can make it fewer."""
    cost: float = 0.0


@dataclass(frozen=True)
class UpdatePlan:
    micro_batches: Sequence[MicroBatch]
    denominator: int
    """All the trained tokens of the update, counted before any is skipped or split off."""


def plan_updates(
    groups: Sequence[Sequence[Example]],
    *,
    updates: int,
    budget: int,
    borrowing: float | None,
    skip_zero_advantage: bool,
) -> list[UpdatePlan]:
    plans = []
    for update in range(updates):
        part = groups[update * len(groups) // updates : (update + 1) * len(groups) // updates]
        denominator = sum(example.segment.trained_tokens for group in part for example in group)
        useful = [
            [each for each in group if each.segment.trained_tokens and (each.advantage or not skip_zero_advantage)]
            for group in part
        ]
        plans.append(UpdatePlan(fill_micro_batches(useful, budget, borrowing), denominator))
    return plans


def fill_micro_batches(groups: Sequence[Sequence[Example]], budget: int, borrowing: float | None) -> list[MicroBatch]:
    """Fill micro-batches in turn. A group is split only if it alone is over the budget."""
    batches = [MicroBatch()]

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
