"""The text with which a chat template opens and closes turns, found by rendering sample conversations."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rollwright.core.reasoning import THINK_TAGS, ReasoningFormat

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_MARKER = re.compile(rf"{_TAG}|[^\s<\[]+|\S")
"""A tag such as `<|im_end|>` or `[INST]`, or else a word such as `User:`."""
_THINK_TAG = re.compile("|".join(THINK_TAGS))
_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP = "probesystem", "probequestion", "probeanswer", "probefollowup"


@dataclass(frozen=True)
class TurnMarkers:
    """The text around turns, with Qwen3.5's as examples. A part that the template does not write is empty."""

    starts: tuple[str, ...]
    """What comes before the first message's text, for a user's message and for a system message."""
    header: str
    r"""Between the user's text and the assistant's turn: `<|im_end|>\n<|im_start|>assistant\n`."""
    generation_prefix: str
    r"""What the generation prompt adds to the header: `<think>\n`."""
    answer_prefix: str
    r"""What stands between the header and the text of the assistant's last message: `<think>\n\n</think>\n\n`."""
    after_last_answer: str
    r"""What follows that text: `<|im_end|>\n`."""
    after_earlier_answer: str
    r"""Between the assistant's text and the user's next: `<|im_end|>\n<|im_start|>user\n`."""
    reasoning: ReasoningFormat

    @classmethod
    def of(cls, probe: Callable[..., str], reasoning: ReasoningFormat) -> Self:
        """`probe` renders the messages that it is given, and gives an empty text if the template refuses them."""
        system, question = {"role": "system", "content": _SYSTEM}, {"role": "user", "content": _QUESTION}
        answer, follow_up = {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _FOLLOW_UP}
        with_system = probe(system, question)
        asked = [question] if probe(question) else [system, question]  # some templates demand a system message
        start, _, generating = probe(*asked).rpartition(_QUESTION)
        finished = probe(*asked, answer, opens=False)
        answering = _between(finished, _QUESTION, _ANSWER) if _ANSWER in finished else generating
        header = _THINK_TAG.split(_shared_start(generating, answering))[0]
        return cls(
            starts=(start, with_system.partition(_SYSTEM)[0]) if _SYSTEM in with_system else (start,),
            header=header,
            generation_prefix=generating.removeprefix(header),
            answer_prefix=answering.removeprefix(header),
            after_last_answer=finished.partition(_ANSWER)[2],
            after_earlier_answer=_between(probe(*asked, answer, follow_up), _ANSWER, _FOLLOW_UP),
            reasoning=reasoning,
        )

    @property
    def end_of_turn(self) -> str:
        """What the model writes when it has finished. If nothing closes a turn, it is the opening of the next."""
        always = _shared_start(self.after_last_answer, self.after_earlier_answer)
        return next((text for text in (always, self.after_last_answer) if has_tag(text)), self.after_earlier_answer)

    def last_turn(self, text: str) -> str | None:
        """Return what follows the last header in the text, whatever its spacing, or None if there is none."""
        headers = list(self._header_pattern.finditer(text)) if self.header.strip() else []
        return text[headers[-1].end() :] if headers else None

    def is_closed(self, turn: str) -> bool:
        """Whether the text of an assistant's turn holds that turn's end."""
        closers = first_marker(self.after_last_answer), first_marker(self.after_earlier_answer)
        return any(closer in turn for closer in closers if closer)

    def ends_only_the_last_turn(self, end: str) -> bool:
        """Whether the template puts another marker in its place once more turns follow, as with gpt-oss's return."""
        later = self.after_earlier_answer
        return end in self.after_last_answer and bool(later) and end not in later

    def continued(self, prompt: str, begun: str) -> str:
        """Add the beginning of the assistant's turn, verbatim, to a text that ends in the generation prompt.

        It stands where the template writes an answer, unless it opens or closes the reasoning itself. It is not given
        to the template, which might trim it, drop its reasoning, or move the system message because of it.
        """
        up_to_header = prompt.removesuffix(self.generation_prefix)
        forms = self.reasoning, THINK_TAGS
        if begun.startswith("<|") or any(form.opens_in(begun) for form in forms):
            return up_to_header + begun
        if (
            not begun
            or self.reasoning.closes_in(self.generation_prefix)
            or any(form.closes_in(begun) for form in forms)
        ):
            return prompt + begun
        return up_to_header + self.answer_prefix + begun

    @cached_property
    def _header_pattern(self) -> re.Pattern[str]:
        return re.compile(r"\s*".join(map(re.escape, _MARKER.findall(self.header))))


def first_marker(text: str) -> str:
    found = _MARKER.search(text)
    return found[0] if found else ""


def has_tag(text: str) -> bool:
    return re.search(_TAG, text) is not None


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""


def _shared_start(first: str, second: str) -> str:
    """Return their common prefix, less a tag that it ends in the middle of."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    return re.sub(r"<[^<>\s]*\Z", "", shared)
