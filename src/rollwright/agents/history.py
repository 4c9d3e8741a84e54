"""Match a call of the model to the earlier turn that it extends, so that it reads the very tokens that were sampled."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from rollwright.agents.messages import digest
from rollwright.agents.turns import Lead, Turn
from rollwright.chat.dialogue import Dialogue, pictures_in
from rollwright.core.types import Message, Schemas


def digests_of(messages: Sequence[Message], tools: Schemas) -> list[str]:
    """Entry i is of the tools and the first i messages."""
    return list(accumulate(messages, digest, initial=json.dumps(tools, sort_keys=True, default=repr)))


class History:
    """One rollout's turns, in the order in which they ended."""

    def __init__(self, dialogue: Dialogue, *, as_sampled: bool) -> None:
        """Unless `as_sampled`, a turn is extended only where the chat template would write the same text."""
        self._dialogue, self._as_sampled = dialogue, as_sampled
        self.turns: list[Turn] = []
        self._by_digest: defaultdict[str, list[Turn]] = defaultdict(list)
        self._by_text: list[tuple[str, Turn]] = []

    def chat_lead(self, messages: Sequence[Message], tools: Schemas, digests: Sequence[str]) -> Lead:
        """From the latest reply among the messages that is the model's own, if there is one."""
        dialogue = self._dialogue
        known = next((count for count in reversed(range(len(messages))) if digests[count] in self._by_digest), 0)
        if known and not pictures_in(messages[known:]):  # a segment's images are all in its first passage
            alike = self._by_digest[digests[known]]
            parent = max(reversed(alike), key=lambda turn: _likeness(turn.reply, messages[known - 1]))
            passage = dialogue.after_reply(messages, known, tools, parent.generation.ids[-1])
            if passage is not None and (
                self._as_sampled
                or self._spelled(parent) + passage.text == dialogue.chat.render_messages(messages, tools)
            ):
                return Lead(parent, passage, messages[known:])
        return Lead(None, dialogue.opening(messages, tools), messages)

    def add_chat(self, turn: Turn, asked: str, text: str) -> None:
        """`asked` is the digest of the call. A client sends the reply back as it was parsed, or as its whole `text`."""
        self.turns.append(turn)
        for form in {digest(asked, each) for each in (turn.reply, {"role": "assistant", "content": text})}:
            self._by_digest[form].append(turn)

    def plain_lead(self, text: str) -> Lead:
        """From the longest text of an earlier turn that this one begins with, if there is one."""
        extended = [(known, turn) for known, turn in reversed(self._by_text) if text.startswith(known)]
        known, parent = max(extended, key=lambda pair: len(pair[0]), default=("", None))
        added = text[len(known) :]
        passage = self._dialogue.plain(added if parent else self._dialogue.chat.with_bos(text))
        return Lead(parent, passage, [{"role": "user", "content": added}])

    def add_plain(self, turn: Turn, asked: str) -> None:
        self.turns.append(turn)
        self._by_text.append((asked + turn.reply["content"], turn))

    def _spelled(self, end: Turn) -> str:
        return "".join(turn.lead.passage.text + self._dialogue.chat.decode(turn.generation.ids) for turn in end.path)


def _likeness(reply: Message, returned: Message) -> tuple[bool, bool]:
    """Between replies that say the same, by what else a client may have kept of them."""
    own, given = ([call["id"] for call in each.get("tool_calls", ())] for each in (reply, returned))
    return own == given, reply.get("reasoning_content") == returned.get("reasoning_content")
