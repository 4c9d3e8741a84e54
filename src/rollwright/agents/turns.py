"""A rollout's calls of the model, as a tree. Each path from a root to a leaf is one segment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollwright.chat.dialogue import Passage
from rollwright.core.routes import AnyRoutes, join_routes
from rollwright.core.types import Generation, Ids, Message, Pixels, Segment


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
    """One for each leaf."""
    return tuple(map(_segment, ends, _trained(ends)))


def replies(ends: Sequence[Turn]) -> list[list[int]]:
    """For each message of each leaf's conversation, how many tokens are trained."""
    return [
        [
            size
            for turn in end.path
            for size in (*[0] * len(turn.lead.messages), len(turn.generation.ids) * (turn in own))
        ]
        for end, own in zip(ends, _trained(ends), strict=True)
    ]


def _trained(ends: Sequence[Turn]) -> list[set[Turn]]:
    """A turn that several leaves share is trained in the last of them, and is context in the others."""
    owners = {turn: end for end in ends for turn in end.path}
    return [{turn for turn in end.path if owners[turn] is end} for end in ends]


def _segment(end: Turn, trained: set[Turn]) -> Segment:
    path = end.path
    parts = [turn.tokens for turn in path]
    return Segment(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.mask & (turn in trained) for turn, part in zip(path, parts, strict=True)]),
        np.concatenate([part.logprobs for part in parts]),
        np.concatenate([part.versions for part in parts]),
        end.lead.pixels,
        join_routes(*(turn.generation.routes for turn in path)),
    )
