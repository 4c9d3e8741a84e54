"""The groups that have been drawn and have not met their end, and the place in the data."""

from dataclasses import dataclass, field
from typing import Literal

from rollwright.core.types import Group, Prompt, Rollout
from rollwright.data.order import PromptOrder
from rollwright.rollout.ledger import Ledger

Verdict = Literal["completed", "filtered", "failed", "expired"]


@dataclass(eq=False)
class PendingGroup:
    """A group in the making."""

    id: int
    place: int
    """Of its prompt, in the order of the data."""
    prompt: Prompt
    rollouts: list[Rollout | None]
    tail: bool = False
    """Its prompt has expired once. The step waits for it, so it cannot expire again."""
    verdict: Verdict | None = None
    reason: str | None = None
    began_at: int | None = None
    """The version of its first token. That may have been thrown away, or still be in an agent's hands."""

    @property
    def group(self) -> Group:
        return Group(self.id, self.prompt, tuple(rollout for rollout in self.rollouts if rollout is not None))

    @property
    def unsettled(self) -> list[int]:
        """The samples that have neither a reward nor an error."""
        return [
            sample
            for sample, rollout in enumerate(self.rollouts)
            if rollout is None or (rollout.reward is None and rollout.error is None)
        ]

    @property
    def is_generated(self) -> bool:
        return all(each is not None and (each.finish_reason != "abort" or each.error) for each in self.rollouts)

    def staleness(self, version: int) -> int:
        oldest = version if self.began_at is None else self.began_at
        return version - int(self.group.versions.min(initial=oldest))

    def priority(self, version: int) -> tuple[bool, int, int]:
        """Sorts the tail batch first, then the stalest, then the first drawn."""
        return not self.tail, -self.staleness(version), self.id


@dataclass
class Buffer:
    """All that a producer must find again after a resume. It is consistent at every `await`."""

    ledger: Ledger = field(default_factory=Ledger.empty)
    cursor: int = 0
    drafts: list[PendingGroup] = field(default_factory=list)
    expired: list[int] = field(default_factory=list)
    """The places of the prompts that wait for a tail batch."""
    skipped: int = 0
    """Prompts that were passed over because the model cannot take them."""

    def draw(self, order: PromptOrder, size: int, *, tail: bool = False) -> PendingGroup:
        if tail:
            place = self.expired.pop(0)
        else:
            place = order.next_usable(self.cursor)
            self.skipped, self.cursor = self.skipped + place - self.cursor, place + 1
        self.drafts.append(PendingGroup(self.ledger.draw(), place, order[place], [None] * size, tail))
        return self.drafts[-1]

    def expire(self, draft: PendingGroup, reason: str) -> None:
        draft.verdict, draft.reason = "expired", reason
        self.expired.append(draft.place)

    def having(self, *verdicts: Verdict | None) -> list[PendingGroup]:
        return [draft for draft in self.drafts if draft.verdict in verdicts]
