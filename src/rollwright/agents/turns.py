"""A rollout's calls of the model, as a tree. Each path from a root to a leaf is one segment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollwright.models.dialogue import Passage
from rollwright.routes import AnyRoutes
from rollwright.types import Generation, Ids, Message, Pixels, Segment, join_routes


@dataclass(frozen=True, eq=False)
class Lead:
    """What the model has read when it begins to write: an earlier turn, if it goes on from one, and more."""

    parent: "Turn | None"
    passage: Passage
    messages: Sequence[Message]
    """Those that the passage holds."""

    @property
    def earlier(self) -> list["Turn"]:
        """From the root on."""
        turns, turn = [], self.parent
        while turn is not None:
            turns.append(turn)
            turn = turn.lead.parent
        return turns[::-1]

    @property
    def root(self) -> Segment:
        return (earlier[0].lead if (earlier := self.earlier) else self).passage.tokens

    @property
    def pixels(self) -> Pixels | None:
        return self.root.pixels

    @property
    def ids(self) -> Ids:
        return np.concatenate([*(turn.tokens.ids for turn in self.earlier), self.passage.tokens.ids])

    @property
    def routes(self) -> AnyRoutes | None:
        return join_routes(*(turn.generation.routes for turn in self.earlier))


@dataclass(frozen=True, eq=False)
class Turn:
    lead: Lead
    generation: Generation
    reply: Message

    @property
    def path(self) -> list["Turn"]:
        return [*self.lead.earlier, self]

    @property
    def tokens(self) -> Segment:
        """Its own, read and sampled, without pixels or routes."""
        sampled = self.generation
        plain = Generation(sampled.ids, sampled.logprobs, sampled.versions, sampled.finish_reason)
        return Segment.of_context(self.lead.passage.tokens.ids).extended(plain)

    @property
    def conversation(self) -> list[Message]:
        return [message for turn in self.path for message in (*turn.lead.messages, turn.reply)]


def leaves(turns: Sequence[Turn]) -> list[Turn]:
    parents = {turn.lead.parent for turn in turns}
    return [turn for turn in turns if turn not in parents]


def segments(ends: Sequence[Turn]) -> tuple[Segment, ...]:
    """One for each leaf. A turn that several share is trained in the last of them, and is context in the others."""
    return tuple(_from_the_last(ends))[::-1]


def _from_the_last(ends: Sequence[Turn]) -> Iterator[Segment]:
    trained: set[Turn] = set()
    for end in reversed(ends):
        path = end.path
        parts = [turn.tokens for turn in path]
        yield Segment(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.mask & (turn not in trained) for turn, part in zip(path, parts, strict=True)]),
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.versions for part in parts]),
            end.lead.pixels,
            join_routes(*(turn.generation.routes for turn in path)),
        )
        trained.update(path)
