"""The account of every group that was drawn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from rollwright.core.errors import RunError
from rollwright.core.types import Fate, Group

Stage = Literal["completed", "aborted", "running"]
End = Literal["trained", "filtered", "failed", "expired"]


@dataclass
class Ledger:
    """Totals since the run began. Where the other groups are is counted by whoever holds them."""

    totals: dict[str, int]

    @classmethod
    def empty(cls) -> "Ledger":
        return cls(dict.fromkeys(("drawn", *get_args(End)), 0))

    def draw(self) -> int:
        """Count a new group, and return its id."""
        self.totals["drawn"] += 1
        return self.totals["drawn"] - 1

    def end(self, group: Group, fate: End, reason: str | None = None) -> Fate:
        self.totals[fate] += 1
        return Fate(group, fate, reason)

    def reopen(self, fate: Fate) -> None:
        """Take back an end that was never recorded."""
        self.totals[fate.name] -= 1

    def balance(self, held: Mapping[Stage, int]) -> dict[str, int]:
        """Every term of drawn = trained + filtered + failed + expired + completed + aborted + running, checked."""
        terms = self.totals | {stage: held.get(stage, 0) for stage in get_args(Stage)}
        if terms["drawn"] != sum(count for name, count in terms.items() if name != "drawn"):
            raise RunError(f"A group has been lost, which is a bug in Rollwright: {terms}")
        return terms
