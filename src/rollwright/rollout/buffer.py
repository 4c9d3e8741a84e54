"""The buffer: the groups that have been drawn and have not ended yet, and the position in the data."""

import copy
from dataclasses import dataclass, field
from typing import Literal

from rollwright.core.prompts import Prompt
from rollwright.core.types import Group, Rollout
from rollwright.data.order import PromptOrder
from rollwright.rollout.history import PromptHistory
from rollwright.rollout.ledger import Ledger

Status = Literal["pending", "completed", "filtered", "failed", "expired"]


@dataclass(eq=False)
class PendingGroup:
    """A group in the buffer. Its rollouts are filled in as they are generated and scored."""

    id: int
    position: int
    """Where its prompt stands in the order of the data."""
    prompt: Prompt
    rollouts: list[Rollout | None]
    tail: bool = False
    """Its prompt has expired once. The step waits for it, so it cannot expire again."""
    status: Status = "pending"
    reason: str | None = None
    """Why it was filtered, failed or expired."""
    first_version: int | None = None
    """The version of its first token. That may have been thrown away, or still be in an agent's hands."""

    def to_group(self) -> Group:
        return Group(self.id, self.prompt, tuple(rollout for rollout in self.rollouts if rollout is not None))

    @property
    def unfinished(self) -> list[int]:
        """The indices of the rollouts that have neither a reward nor an error."""
        return [
            sample
            for sample, rollout in enumerate(self.rollouts)
            if rollout is None or (rollout.reward is None and rollout.error is None)
        ]

    def skip(self, pass_rate: float) -> None:
        """End the group unsampled, since its prompt gave no gradient when it last had this pass rate."""
        self.status, self.rollouts = "filtered", []
        self.reason = f"skipped, as its last rewards were all equal, with {pass_rate:.0%} right (rollout.skip_epochs)"

    @property
    def is_skipped(self) -> bool:
        return self.status == "filtered" and not self.rollouts

    @property
    def is_generated(self) -> bool:
        return all(each is not None and (each.finish_reason != "abort" or each.error) for each in self.rollouts)

    def staleness(self, version: int) -> int:
        oldest = version if self.first_version is None else self.first_version
        return version - int(self.to_group().versions.min(initial=oldest))

    def priority(self, version: int) -> tuple[bool, int, int]:
        """A sort key that puts the tail batch first, then the stalest group, then the first drawn."""
        return not self.tail, -self.staleness(version), self.id


@dataclass
class Buffer:
    """All that a producer must find again after a resume. It is consistent at every `await`."""

    ledger: Ledger = field(default_factory=Ledger.empty)
    cursor: int = 0
    """The position of the next prompt to draw."""
    groups: list[PendingGroup] = field(default_factory=list)
    expired: list[int] = field(default_factory=list)
    """The positions of the prompts that wait for a tail batch."""
    skipped: int = 0
    """How many prompts were passed over because the model cannot take them."""
    history: PromptHistory = field(default_factory=PromptHistory)

    def snapshot(self) -> "Buffer":
        """The copy shares the history, which is large and changes only once a step has been learned."""
        return copy.deepcopy(self, {id(self.history): self.history})

    def draw(self, order: PromptOrder, size: int, *, tail: bool = False) -> PendingGroup:
        """Add a group of `size` rollouts for the next prompt, or for the oldest expired one if `tail` is set."""
        if tail:
            position = self.expired.pop(0)
            prompt = order[position]
        else:
            position, prompt = order.draw(self.cursor)
            self.skipped += position - self.cursor
            self.cursor = position + 1
        group = PendingGroup(self.ledger.draw(), position, prompt, [None] * size, tail)
        self.groups.append(group)
        return group

    def expire(self, group: PendingGroup, reason: str) -> None:
        group.status, group.reason = "expired", reason
        self.expired.append(group.position)

    def with_status(self, *statuses: Status) -> list[PendingGroup]:
        return [group for group in self.groups if group.status in statuses]
