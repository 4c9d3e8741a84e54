"""The `gpqa` reward: the answer is one of several choices, known by their letters."""

import re
import string
from collections.abc import Mapping
from typing import Any

from rollwright.rewards.graders.answers import marked_answer, tagged_answer

_DRESS = r"(?:[\s*_$\"'(\[{]|\\(?:text|textbf|mathrm|mathbf)\b|\\\()*"
_NOUN = r"(?:(?:option|choice)\b" + _DRESS + ")?"
# "A" and "I" are words too, so before another word they count only if that word cannot follow them as such.
_LETTER = (
    r"(?P<letter>(?-i:[B-HJ-Z])(?![\w'])|(?-i:[AI])(?![\w'])(?![ -]+(?!is\b|because\b|since\b|as\b|or\b|and\b)[a-z])"
    r"|[a-z](?=[*$)\]}.]*[ \t]*$))"
)
_STATED = re.compile(
    rf"\b(?:answer|(?:correct|right|best) (?:option|choice)|choose|select|pick)\b"
    rf"(?:[^.:\n]{{0,30}}?(?::|\b(?:is|be)\b))?[:*]*{_DRESS}{_NOUN}{_LETTER}",
    re.IGNORECASE | re.MULTILINE,
)
_PRAISED = re.compile(rf"\b{_LETTER}[*)\]]* is (?:the )?(?:correct|right|best|answer)\b", re.IGNORECASE)
_ALONE = re.compile(rf"{_DRESS}{_NOUN}(?P<letter>[a-z])(?:[*$\"'\\)\]}}.\s]*|[*]*[).:]\**\s.*)", re.IGNORECASE)
_HEDGE = re.compile(rf"[*$)\]}}]*\s*(?:,|/|&|,? ?\b(?:or|and)\b){_DRESS}[A-HJ-Z](?![\w'])(?![*)]* (?:is|are)\b)")


def gpqa(answer: str, label: object, **columns: Any) -> dict[str, Any]:
    found = _chosen(answer, _choices(columns))
    right = float(found == label_letter(label, columns))
    return {"score": right, "accuracy": right, "extracted": found}


def label_letter(label: object, columns: Mapping[str, Any]) -> str:
    """The label is a letter, the text of a choice, or a choice's index from 0."""
    choices, text = _choices(columns), str(label).strip()
    by_text = [letter for letter, choice in choices.items() if _plain(choice) == _plain(text)]
    if re.fullmatch(r"\(?[A-Za-z][).]?", text) and (not choices or text.strip("().").upper() in choices):
        return text.strip("().").upper()
    if isinstance(label, str) and len(by_text) == 1:
        return by_text[0]
    if text.isdecimal() and len(text) < 3 and int(text) < len(choices or string.ascii_uppercase):
        return string.ascii_uppercase[int(text)]
    raise ValueError(f"the label must be a letter, an index from 0, or one of the choices, but it is {label!r:.80}")


def _choices(columns: Mapping[str, Any]) -> dict[str, str]:
    holders = [each for each in (columns, columns.get("metadata"), columns.get("extra_info")) if isinstance(each, dict)]
    listed = next((each[key] for each in holders for key in ("choices", "options") if each.get(key)), ())
    if isinstance(listed, Mapping):
        listed = listed["text"] if "text" in listed else list(listed.values())
    return {} if isinstance(listed, str) else dict(zip(string.ascii_uppercase, map(str, listed), strict=False))


def _chosen(text: str, choices: Mapping[str, str]) -> str | None:
    if (marked := marked_answer(text) or tagged_answer(text)) is not None:
        return _whole(marked, choices)
    if statements := list(_STATED.finditer(text)) or list(_PRAISED.finditer(text)):
        return None if _HEDGE.match(text, statements[-1].end()) else statements[-1]["letter"].upper()
    lines = [line for line in text.splitlines() if line.strip()]
    alone = [letter for line in lines if (letter := _whole(line, choices))]
    if len(set(alone)) > 1:  # the choices, listed again
        return None
    last = re.split(r"(?i)\banswer\W*(?:is\b|:)", lines[-1])[-1] if lines else ""
    return alone[0] if alone else _whole(last, choices)


def _whole(text: str, choices: Mapping[str, str]) -> str | None:
    """The choice that this text is, with nothing else."""
    if (match := _ALONE.fullmatch(text.strip())) and not re.search(r"\s\(?[A-Z]\)", text[match.end("letter") :]):
        return match["letter"].upper()
    return next((letter for letter, choice in choices.items() if _plain(choice) == _plain(text)), None)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" *:").removesuffix(".")
