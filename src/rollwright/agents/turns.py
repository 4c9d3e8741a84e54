"""A rollout's calls of the model, as a tree. Each path from a root to a leaf is one segment.

A call is matched to the earlier turn that it extends, so that the model reads the very tokens that it sampled.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from rollwright.agents.messages import digest
from rollwright.chat.dialogue import Dialogue, Passage, pictures_in
from rollwright.core.prompts import Message, Schemas
from rollwright.core.requests import Generation, Ids
from rollwright.core.routes import AnyRoutes, join_routes
from rollwright.core.types import Segment
from rollwright.runs.metrics import ForkCause


@dataclass(frozen=True, eq=False)
class TurnInput:
    """What the model has read when it begins to write: an earlier turn, if it goes on from one, and more."""

    parent: "Turn | None"
    passage: Passage
    messages: Sequence[Message]
    """The messages that the passage holds."""
    tools: Schemas = ()
    cause: ForkCause = "new"
    """The cause that is counted if this turn begins a new segment."""

    @property
    def earlier(self) -> list["Turn"]:
        """The turns before this one, from the root on."""
        turns, turn = [], self.parent
        while turn is not None:
            turns.append(turn)
            turn = turn.input.parent
        return turns[::-1]

    @property
    def root(self) -> Segment:
        """The tokens and the images that the conversation begins with."""
        earlier = self.earlier
        return earlier[0].input.passage.tokens if earlier else self.passage.tokens

    @property
    def ids(self) -> Ids:
        return np.concatenate([*(turn.tokens.ids for turn in self.earlier), self.passage.tokens.ids])

    @property
    def routes(self) -> AnyRoutes | None:
        return join_routes(*(turn.generation.routes for turn in self.earlier))


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of the model: what it read, the tokens that it sampled, and those as a message."""

    input: TurnInput
    generation: Generation
    reply: Message

    @property
    def path(self) -> list["Turn"]:
        return [*self.input.earlier, self]

    @property
    def tokens(self) -> Segment:
        """The tokens that it read and sampled, without pixels or routes."""
        return Segment.of_context(self.input.passage.tokens.ids).extended(replace(self.generation, routes=None))

    @property
    def conversation(self) -> list[Message]:
        return [message for turn in self.path for message in (*turn.input.messages, turn.reply)]

    @cached_property
    def question(self) -> str:
        """A digest of what it replied to, whatever the tools and the system messages."""
        return digests_of(_without_system(self.conversation[:-1]), ())[-1]


def digests_of(messages: Sequence[Message], tools: Schemas) -> list[str]:
    """Return digests, of which entry i stands for the tools and the first i messages."""
    return list(accumulate(messages, digest, initial=json.dumps(tools, sort_keys=True, default=repr)))


class History:
    """One rollout's turns, in the order in which they ended."""

    def __init__(self, dialogue: Dialogue, *, as_sampled: bool) -> None:
        """Unless `as_sampled`, a turn is extended only where the chat template would write the same text."""
        self._dialogue, self._as_sampled = dialogue, as_sampled
        self.turns: list[Turn] = []
        self._by_digest: defaultdict[str, list[Turn]] = defaultdict(list)
        self._by_text: list[tuple[str, Turn]] = []

    def chat_input(
        self, messages: Sequence[Message], tools: Schemas, digests: Sequence[str], begun: Message | None = None
    ) -> TurnInput:
        """Go on from the latest reply among the messages that is the model's own, if there is one."""
        dialogue = self._dialogue
        known = next((count for count in reversed(range(len(messages))) if digests[count] in self._by_digest), 0)
        added = messages[known:]
        if not known:
            cause = self._why_unknown(messages, tools)
        elif pictures_in(added):  # a segment's images are all in its first passage
            cause = "image"
        else:
            alike = self._by_digest[digests[known]]
            parent = max(reversed(alike), key=lambda turn: _likeness(turn.reply, messages[known - 1]))
            passage = dialogue.after_reply(messages, known, tools, parent.generation.ids[-1], begun)
            if passage is not None and (
                self._as_sampled or self._text_up_to(parent) + passage.text == dialogue.render(messages, tools, begun)
            ):
                return TurnInput(parent, passage, added, tools, "history" if _has_reply(added) else "branch")
            cause = "template"
        return TurnInput(None, dialogue.opening(messages, tools, begun), messages, tools, cause)

    def add_chat(self, turn: Turn, asked: str, text: str) -> None:
        """`asked` is the digest of the call. A client sends the reply back as it was parsed, or as its whole `text`."""
        self.turns.append(turn)
        for form in {digest(asked, each) for each in (turn.reply, {"role": "assistant", "content": text})}:
            self.add_alias(turn, form)

    def add_alias(self, turn: Turn, form: str) -> None:
        """Messages with this digest end in the turn's reply."""
        self._by_digest[form].append(turn)

    def plain_input(self, text: str) -> TurnInput:
        """Go on from the longest text of an earlier turn that this one begins with, if there is one."""
        extended = [(known, turn) for known, turn in reversed(self._by_text) if text.startswith(known)]
        known, parent = max(extended, key=lambda pair: len(pair[0]), default=("", None))
        added = text[len(known) :]
        passage = self._dialogue.plain(added if parent else self._dialogue.chat.with_bos(text))
        return TurnInput(parent, passage, [{"role": "user", "content": added}], cause="branch" if parent else "new")

    def add_plain(self, turn: Turn, asked: str) -> None:
        self.turns.append(turn)
        self._by_text.append((asked + turn.reply["content"], turn))

    def _why_unknown(self, messages: Sequence[Message], tools: Schemas) -> ForkCause:
        """Say what has changed since the latest turn whose question these messages answer."""
        if not self.turns or not _has_reply(messages):
            return "new"
        said = _without_system(messages)
        answered = {
            asked for asked, each in zip(digests_of(said, ()), said, strict=False) if each["role"] == "assistant"
        }
        turn = next((each for each in reversed(self.turns) if each.question in answered), None)
        if turn is None:
            return "history"
        if list(turn.input.tools) != list(tools):
            return "tools"
        then, now = (
            [each for each in some if each["role"] == "system"]
            for some in (turn.conversation, messages[: len(turn.conversation)])
        )
        return "history" if then == now else "system"

    def _text_up_to(self, end: Turn) -> str:
        return "".join(turn.input.passage.text + self._dialogue.chat.decode(turn.generation.ids) for turn in end.path)


def _likeness(reply: Message, returned: Message) -> tuple[bool, bool]:
    """Rank replies that say the same, by what else a client may have kept of them."""
    own, given = ([call["id"] for call in each.get("tool_calls", ())] for each in (reply, returned))
    return own == given, reply.get("reasoning_content") == returned.get("reasoning_content")


def _has_reply(messages: Sequence[Message]) -> bool:
    return any(each["role"] == "assistant" for each in messages)


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [each for each in messages if each["role"] != "system"]


def forks(turns: Sequence[Turn]) -> Iterator[ForkCause]:
    """Yield the cause of each segment after the first."""
    extended: set[Turn | None] = set()
    for turn in turns:
        if turn.input.parent in extended:
            yield turn.input.cause
        extended.add(turn.input.parent)


def leaves(turns: Sequence[Turn]) -> list[Turn]:
    parents = {turn.input.parent for turn in turns}
    return [turn for turn in turns if turn not in parents]


def segments(ends: Sequence[Turn]) -> tuple[Segment, ...]:
    """Return a segment for each leaf."""
    return tuple(map(_segment, ends, _trained(ends)))


def replies(ends: Sequence[Turn]) -> list[list[int]]:
    """Return how many tokens are trained of each message of each leaf's conversation."""
    sizes: list[list[int]] = []
    for end, trained in zip(ends, _trained(ends), strict=True):
        sizes.append([])
        for turn in end.path:
            sizes[-1] += [0] * len(turn.input.messages)
            sizes[-1].append(len(turn.generation.ids) if turn in trained else 0)
    return sizes


def _trained(ends: Sequence[Turn]) -> list[set[Turn]]:
    """A turn that several leaves share is trained in the last of them, and is context in the others."""
    owners = {turn: end for end in ends for turn in end.path}
    return [{turn for turn in end.path if owners[turn] is end} for end in ends]


def _segment(end: Turn, trained: set[Turn]) -> Segment:
    path = end.path
    parts = [turn.tokens for turn in path]
    starts = accumulate((len(part.ids) for part in parts), initial=0)
    return Segment(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.mask & (turn in trained) for turn, part in zip(path, parts, strict=True)]),
        np.concatenate([part.logprobs for part in parts]),
        np.concatenate([part.versions for part in parts]),
        end.input.root.pixels,
        join_routes(*(turn.generation.routes for turn in path)),
        {start + at: each for part, start in zip(parts, starts, strict=False) for at, each in part.allowed.items()},
    )
