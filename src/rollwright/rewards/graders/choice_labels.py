"""Read a multiple-choice row: the texts of its choices, and the letter of the right one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase as letters
from typing import Any

from rollwright.core.errors import NoAnswerError
from rollwright.data.choices import Choices, choice_columns, read_choices
from rollwright.data.columns import first_filled
from rollwright.rewards.graders.labels import label_answer
from rollwright.rewards.graders.markup import unwrapped

_LETTERED = re.compile(r"[(\[]?(?P<letter>[A-Za-z])(?:[).:\]]\s*(?P<text>.*))?", re.DOTALL)
_LATEX_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]+)\{([^{}]*)\}|\\(?= )|\$")


def choices_of(columns: Mapping[str, Any]) -> dict[str, str]:
    """The text of each choice by its letter. It is empty if the row does not list its choices."""
    return _by_letter(_read_choices(columns))


def label_letter(label: object, columns: Mapping[str, Any]) -> str:
    """The label is a letter, the text of a choice, or a choice's index from 0. slime's `correct_letter` goes first."""
    label = first_filled(columns, "correct_letter") or label
    if label is None or not str(label).strip():
        raise NoAnswerError("the label is empty")
    choices = _read_choices(columns)
    if found := _named_letter(label, choices) or _marked_letter(label, choices):
        return found
    raise ValueError(f"the label must be a letter, an index from 0, or one of the choices, but it is {label!r:.80}")


def _named_letter(label: object, row_choices: Choices) -> str | None:
    """Raises ValueError for a label that may name either of two choices."""
    choices, text = _by_letter(row_choices), str(label).strip()
    known = list(choices or letters)
    if (lettered := _LETTERED.fullmatch(text)) and (letter := lettered["letter"].upper()) in known:
        own_text = choices.get(letter, "")
        if not lettered["text"] or _plain(lettered["text"]) == _plain(own_text):
            return letter
    if text and text.upper() in row_choices.keys:  # some of ARC's rows number their choices from 1
        return str(row_choices.letter_for(text, is_key=True))

    is_index = re.fullmatch(r"[0-9]{1,2}(?:\.0)?", text) and float(text) < len(known)
    by_index = known[int(float(text))] if is_index else None
    by_text = [] if type(label) is int else _letters_of(text, choices)
    if by_index and by_text and by_index not in by_text:
        raise ValueError(f"the label {label!r} may be an index or the text of a choice. Give the choice's letter")
    if by_index is None and len(by_text) > 1:
        raise ValueError(f"the label {label!r:.80} is the text of {' and '.join(by_text)}. Give the choice's letter")
    return by_index or next(iter(by_text), None)


def _marked_letter(label: object, choices: Choices) -> str | None:
    r"""The choice that a label marks or states, as `\boxed{B}` and `The answer is B.` do."""
    try:
        parts = label_answer(label) if isinstance(label, str) else []
    except NoAnswerError:
        return None
    named = {_named_letter(unwrapped(_LATEX_MARKUP.sub(r"\1", part)), choices) for part in parts}
    return named.pop() if len(named) == 1 else None


def _read_choices(columns: Mapping[str, Any]) -> Choices:
    """The choices as the prompt shows them. Without any that can be read, a choice is known by its letter alone."""
    listed = first_filled(columns, "choices", "options")
    row = columns if listed is None else {"choices": listed}
    with suppress(ValueError):
        choices = read_choices(row, choice_columns(row, label="A"), question="", is_chosen=True)
        if choices is None and isinstance(listed, Mapping):  # the keys are names of the row's own
            choices = Choices.of(list(listed.values()), list(listed))
        if choices is not None and len(choices.texts) > 1:
            return choices
    return Choices(())


def _by_letter(choices: Choices) -> dict[str, str]:
    return dict(zip(letters, choices.texts, strict=False))


def _letters_of(text: str, choices: Mapping[str, str]) -> list[str]:
    """Letter case counts only where it tells two choices apart, as it does `CO` and `Co`."""
    same = [letter for letter, choice in choices.items() if choice == text]
    return same or [letter for letter, choice in choices.items() if _plain(choice) == _plain(text)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" *:").removesuffix(".")
