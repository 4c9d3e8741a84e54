"""Draw prompts until a step's batch is full."""

from collections.abc import Mapping

from rollwright.algorithms.advantages import MIN_SCORED
from rollwright.data.order import PromptOrder
from rollwright.errors import RunError
from rollwright.rollout.groups import GroupMaker, first_error
from rollwright.rollout.ledger import Ledger
from rollwright.types import Fate, Harvest

_MIN_FAILURE_BUDGET = 4


class Producer:
    """Synchronous: when `take` returns, nothing is in flight and nothing is left over."""

    def __init__(self, maker: GroupMaker, order: PromptOrder, groups_per_step: int) -> None:
        self._maker, self._order, self._groups_per_step = maker, order, groups_per_step
        self._ledger = Ledger.empty()

    async def take(self) -> Harvest:
        fates: list[Fate] = []
        missing = self._groups_per_step
        # Failed groups are replaced in rounds, so that what is drawn does not depend on which finished first.
        while missing:
            draws = [self._ledger.draw() for _ in range(missing)]
            for group in await self._maker.make([(draw, self._order[draw]) for draw in draws], "generating"):
                if sum(rollout.reward is not None for rollout in group.rollouts) >= MIN_SCORED:
                    fates.append(self._ledger.end(group, "trained"))
                    missing -= 1
                else:
                    fates.append(self._ledger.end(group, "failed", first_error(group)))
            failed = [fate for fate in fates if fate.name == "failed"]
            if len(failed) >= max(self._groups_per_step, _MIN_FAILURE_BUDGET):
                raise RunError(
                    f"{len(failed)} of the {len(fates)} groups drawn for this step had too few scored rollouts. "
                    f"On {failed[0].group.prompt.id}:\n{failed[0].reason}"
                )
        return Harvest(fates, self._ledger.balance(held={}))

    def state(self) -> dict[str, int]:
        """The count of draws is also the place in the data."""
        return dict(self._ledger.totals)

    def restore(self, state: Mapping[str, int]) -> None:
        self._ledger = Ledger(dict(state))
