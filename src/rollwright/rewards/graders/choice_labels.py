"""Read a multiple-choice row: the texts of its choices, and the letter of the right one."""

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase as letters
from typing import Any

from rollwright.rewards.graders.cells import entry

_LETTERED = re.compile(r"[(\[]?(?P<letter>[A-Za-z])(?:[).:\]]\s*(?P<text>.*))?", re.DOTALL)


def choices_of(columns: Mapping[str, Any]) -> dict[str, str]:
    """The text of each choice by its letter. It is empty if the row does not list its choices."""
    texts = [text for _, text in _keyed_choices(columns)]
    lettered = [match for text in texts if (match := _LETTERED.fullmatch(text)) and match["text"]]
    if "".join(match["letter"].upper() for match in lettered) == letters[: len(texts)]:
        texts = [match["text"] for match in lettered]
    return dict(zip(letters, texts, strict=False))


def label_letter(label: object, columns: Mapping[str, Any]) -> str:
    """The label is a letter, the text of a choice, or a choice's index from 0. slime's `correct_letter` goes first."""
    label = entry(columns, "correct_letter") or label
    choices, text = choices_of(columns), str(label).strip()
    known = list(choices or letters)
    if (lettered := _LETTERED.fullmatch(text)) and (letter := lettered["letter"].upper()) in known:
        own_text = choices.get(letter, "")
        if not lettered["text"] or _plain(lettered["text"]) == _plain(own_text):
            return letter
    keys = [key for key, _ in _keyed_choices(columns)][: len(known)]
    if text and text in keys:  # some of ARC's rows number their choices from 1
        return letters[keys.index(text)]

    is_index = re.fullmatch(r"[0-9]{1,2}(?:\.0)?", text) and float(text) < len(known)
    by_index = known[int(float(text))] if is_index else None
    by_text = [] if type(label) is int or label is None else _letters_of(text, choices)
    if by_index and by_text and by_index not in by_text:
        raise ValueError(f"the label {label!r} may be an index or the text of a choice. Give the choice's letter")
    if by_index is None and len(by_text) > 1:
        raise ValueError(f"the label {label!r:.80} is the text of {' and '.join(by_text)}. Give the choice's letter")
    if found := by_index or next(iter(by_text), None):
        return found
    raise ValueError(f"the label must be a letter, an index from 0, or one of the choices, but it is {label!r:.80}")


def _keyed_choices(columns: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each choice in the order of its letter: what the row itself calls it, if anything, and its text."""
    listed = entry(columns, "choices", "options")
    if listed is None:
        listed = {letter: columns[letter] for letter in takewhile(columns.__contains__, letters)}
    if isinstance(listed, Mapping) and isinstance(listed.get("text"), list | tuple):
        pairs = list(zip(listed.get("label") or letters, listed["text"], strict=False))
    elif isinstance(listed, Mapping):
        are_ordered = all(re.fullmatch(r"[A-Za-z]|\d\d?", str(key)) for key in listed)
        keys = sorted(listed, key=lambda key: str(key).upper().zfill(2)) if are_ordered else list(listed)
        pairs = [(key, listed[key]) for key in keys]
    elif isinstance(listed, list | tuple):
        pairs = [
            (each.get("label", ""), each.get("text")) if isinstance(each, Mapping) else ("", each) for each in listed
        ]
    else:
        pairs = []
    while pairs and pairs[-1][1] is None:  # a table has as many columns as its longest row needs
        pairs.pop()
    return [(str(key), str(text).strip()) for key, text in pairs] if len(pairs) > 1 else []


def _letters_of(text: str, choices: Mapping[str, str]) -> list[str]:
    """Letter case counts only where it tells two choices apart, as it does `CO` and `Co`."""
    same = [letter for letter, choice in choices.items() if choice == text]
    return same or [letter for letter, choice in choices.items() if _plain(choice) == _plain(text)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" *:").removesuffix(".")
