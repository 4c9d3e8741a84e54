"""Tell a model's reasoning from its answer, by the markers of its own format."""

import functools
import json
import re
from typing import NamedTuple


class ReasoningFormat(NamedTuple):
    """Regular expressions for the markers before and after a model's reasoning."""

    open: str
    close: str

    def split(self, text: str, *, opened: bool = False) -> tuple[str, str]:
        """Return the reasoning and what follows it. If the reasoning never closed, nothing follows.

        Within the strings of an answer that is JSON, a marker is only text.
        """
        if not opened and _is_json(text):
            return "", text.strip()
        first_close = re.search(self.close, text, re.DOTALL)
        has_json_answer = first_close is not None and _is_json(text[first_close.end() :])
        close = first_close if has_json_answer else _last(self.close, text)
        reasoning, answer = (text[: close.start()], text[close.end() :]) if close else ("", text)
        if (self.opens_in(answer) and not has_json_answer) or (opened and close is None):
            reasoning, answer = text, ""
        if opening := re.match(self.open, reasoning := reasoning.strip(), re.DOTALL):
            reasoning = reasoning[opening.end() :]
        return reasoning.strip(), answer.strip()

    def opens_in(self, text: str) -> bool:
        return _last(self.open, text) is not None

    def closes_in(self, text: str) -> bool:
        return _last(self.close, text) is not None

    def has_reasoning(self, response: str) -> bool:
        """Whether a closing marker stands in it, other than within the strings of a response that is JSON."""
        return self.closes_in(response) and not _is_json(response)

    def is_open_after(self, text: str) -> bool:
        opening = _last(self.open, text)
        return opening is not None and not self.closes_in(text[opening.end() :])

    def opening_at_end(self, text: str) -> str:
        """If the text ends in an opening marker, return that with the whitespace after it, and otherwise nothing."""
        opening = _last(self.open, text)
        return text[opening.start() :] if opening and not text[opening.end() :].strip() else ""


HARMONY_FINAL = r"<\|channel\|>final ?(?:<\|constrain\|>)?\w*<\|message\|>"

THINK_TAGS = ReasoningFormat("<think>", "</think>")
"""Those of Qwen, DeepSeek and GLM. Any model may be prompted to write them, so they count beside its own."""
MISTRAL = ReasoningFormat(r"\[THINK\]", r"\[/THINK\]")
GEMMA = ReasoningFormat(r"<\|channel>(?:thought\b)?", r"<channel\|>")
HARMONY = ReasoningFormat(
    r"<\|channel\|>(?!final)(?:\w+<\|message\|>)?", rf"(?:<\|end\|>)?(?:<\|start\|>assistant)?{HARMONY_FINAL}"
)
"""That of gpt-oss, whose answer is its final channel alone."""


def format_in(text: str) -> ReasoningFormat:
    """Return the known format whose marker comes first in the text, or the think tags if there is none."""
    known = THINK_TAGS, MISTRAL, GEMMA, HARMONY
    starts = {form: found.start() for form in known if (found := re.search("|".join(form), text))}
    return min(starts, key=starts.__getitem__, default=THINK_TAGS)


def split_reasoning(response: str, form: ReasoningFormat | None = None, *, opened: bool = False) -> tuple[str, str]:
    """Return a response's reasoning and its answer. Where the model's format is not known, the text shows it."""
    if not opened and form is not None and not any(marker.search(response) for marker in _markers(form)):
        return "", response.strip()
    own, rest = (form or format_in(response)).split(response, opened=opened)
    tagged, answer = THINK_TAGS.split(rest)
    return f"{own}\n{tagged}".strip(), answer


@functools.cache
def _markers(form: ReasoningFormat) -> list[re.Pattern[str]]:
    return [re.compile(marker, re.DOTALL) for marker in {*form, *THINK_TAGS}]


def _is_json(text: str) -> bool:
    """Whether all of the text is one JSON value, bare or in a code fence."""
    try:
        json.loads(text.strip().strip("`").removeprefix("json"))
    except (ValueError, RecursionError):
        return False
    return True


def _last(pattern: str, text: str) -> re.Match[str] | None:
    return max(re.finditer(pattern, text, re.DOTALL), key=re.Match.start, default=None)
