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
    r"(?P<letter>(?-i:[B-HJ-Z])(?![\w'])"
    r"|(?-i:[AI](?![\w'])(?![ -]+(?!(?:is|because|since|as|or|and|given|based|which|with|due)\b)[a-z]))"
    r"|[a-z](?=[*$)\]}.]*[ \t]*$))"
)
_DENIAL = r"(?![^.:\n]*(?:\b(?:not|cannot|never|wrong|incorrect|other|choices|options)\b|n't))"
# From the surest way of choosing to the least sure. The last match of the first that matches counts.
_STATEMENTS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"\b(?:answer|(?:correct|right|best) (?:option|choice))\b"
        rf"(?:\s+(?:is|be)\b|{_DENIAL}[^.:\n]{{0,30}}?(?::|\b(?:is|be)\b))?[:*]*{_DRESS}{_NOUN}{_LETTER}",
        rf"\b{_LETTER}[*)\]]* is (?:the )?(?:correct|right|best|answer)\b",
        rf"(?<!not )(?<!n't )(?<!never )\b(?:choose|select|pick|it is|it's|corresponds to|matches)\b"
        rf"{_DRESS}{_NOUN}{_LETTER}",
    )
]
_ALONE = re.compile(rf"{_DRESS}{_NOUN}(?P<letter>[a-z])(?:[*$\"'\\)\]}}.\s]*|[*]*[).:][*}}\\]*\s.*)", re.IGNORECASE)
_HEDGE = re.compile(r"[*$)\]}]* *(?:,|/|&|,? ?\b(?:or|and)\b)?[ *$(\[]*[A-HJ-Z](?![\w'])(?![*)]* (?:is|are)\b)")


def gpqa(answer: str, label: object = None, **columns: Any) -> dict[str, Any]:
    found = _chosen(answer, _choices(columns))
    right = float(found == label_letter(label, columns))
    return {"score": right, "accuracy": right, "extracted": found}


def label_letter(label: object, columns: Mapping[str, Any]) -> str:
    """The label is a letter, the text of a choice, or a choice's index from 0."""
    label = _entry(columns, "correct_letter") if label is None else label
    choices, text, listed = _choices(columns), str(label).strip(), _entry(columns, "choices")
    if isinstance(listed, Mapping) and text in listed.get("label", ()):  # ARC's choices have labels of their own
        return string.ascii_uppercase[listed["label"].index(text)]
    by_text = [letter for letter, choice in choices.items() if _plain(choice) == _plain(text)]
    if re.fullmatch(r"\(?[A-Za-z][).]?", text) and (not choices or text.strip("().").upper() in choices):
        return text.strip("().").upper()
    if isinstance(label, str) and len(by_text) == 1:
        if text.isdecimal() and int(text) < len(choices) and string.ascii_uppercase[int(text)] != by_text[0]:
            raise ValueError(f"the label {label!r} may be an index or the text of a choice. Give the choice's letter")
        return by_text[0]
    if text.isdecimal() and len(text) < 3 and int(text) < len(choices or string.ascii_uppercase):
        return string.ascii_uppercase[int(text)]
    raise ValueError(f"the label must be a letter, an index from 0, or one of the choices, but it is {label!r:.80}")


def _entry(columns: Mapping[str, Any], name: str) -> Any:
    holders = [each for each in (columns, columns.get("metadata"), columns.get("extra_info")) if isinstance(each, dict)]
    return next((each[name] for each in holders if each.get(name)), None)


def _choices(columns: Mapping[str, Any]) -> dict[str, str]:
    listed = _entry(columns, "choices") or _entry(columns, "options") or ()
    if isinstance(listed, Mapping):
        listed = listed["text"] if "text" in listed else list(listed.values())
    return {} if isinstance(listed, str) else dict(zip(string.ascii_uppercase, map(str, listed), strict=False))


def _chosen(text: str, choices: Mapping[str, str]) -> str | None:
    if (marked := marked_answer(text)) is not None and (letter := _whole(marked, choices)):
        return letter
    text = tagged_answer(text) or text
    for statement in _STATEMENTS:
        if matches := list(statement.finditer(text)):
            return None if _HEDGE.match(text, matches[-1].end("letter")) else matches[-1]["letter"].upper()
    lines = [line for line in text.splitlines() if line.strip()]
    alone = [letter for line in lines if (letter := _whole(line, choices))]
    if len(set(alone)) > 1:  # the choices, listed again
        return None
    last = re.split(r"(?i)\banswer\W*(?:is\b|:)", lines[-1])[-1] if lines else ""
    return alone[0] if alone else _whole(last, choices)


def _whole(text: str, choices: Mapping[str, str]) -> str | None:
    """The choice that this text is, with nothing else."""
    if (match := _ALONE.fullmatch(text.strip())) and not re.search(r"\s\(?[A-Z][).]\s", text[match.end("letter") :]):
        return match["letter"].upper()
    return next((letter for letter, choice in choices.items() if _plain(choice) == _plain(text)), None)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" *:").removesuffix(".")
