"""Find the choices of a multiple-choice row, and show them to the model with their letters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_uppercase as letters
from typing import Any, Self

from rollwright.core.types import derive_seed
from rollwright.data.columns import Row, key_in, lookup, normalized, parse_cell

_ONE_CHOICE = re.compile(r"(?:(?:option|choice)[ _-]?(?P<key>[a-z]|\d+)|(?P<bare>[a-j]))")
_MARK = re.compile(r"(?<![^\W_])([A-Za-z])(?:[).:\]]| [-\N{EN DASH}])[\s*}\\]*")
_OWN_MARK = re.compile(r"[(\[]?([A-Za-z])[).:\]]\s*")
_CHAT_MARKUP = re.compile(r"\A\s*(?:<s>|<bos>|\[INST\]|<start_of_turn>|<[|\N{FULLWIDTH VERTICAL LINE}])")
_ADVICE = 'Give the choices as a list, place the column with data.template, or ignore it with data.choices_key = ""'


@dataclass(frozen=True)
class Choices:
    texts: Sequence[str]
    keys: Sequence[str] = ()
    """What the row itself calls each choice, if anything. ARC has letters in some rows, and numbers in others."""

    @classmethod
    def of(cls, values: Sequence[Any], keys: Sequence[Any] = ()) -> Self:
        """Empty cells at the end are no choices, since a table has as many columns as its longest row needs."""
        values = list(values)
        while values and values[-1] is None:
            values.pop()
        if None in values:
            raise ValueError(f"has no text for its choice number {values.index(None) + 1}")
        if len(values) > len(letters):
            raise ValueError(f"has {len(values)} choices, and there are {len(letters)} letters. {_ADVICE}")
        texts = [str(value).strip() for value in values]
        marks = list(filter(None, map(_OWN_MARK.match, texts)))
        is_lettered = "".join(mark[1].upper() for mark in marks) == letters[: len(texts)]
        if is_lettered:
            texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True)]
        return cls(texts, [str(key).strip().upper() for key in keys[: len(texts)]])

    @classmethod
    def shuffled(cls, question: str, answers: Sequence[Any]) -> Self:
        """The order depends on the row alone. The key of the first answer, which is the right one, is "0"."""
        texts = cls.of(answers).texts
        order = sorted(range(len(texts)), key=lambda index: derive_seed(question.strip(), texts[index], index))
        return cls([texts[index] for index in order], list(map(str, order)))

    def appended_to(self, question: str) -> str:
        if _CHAT_MARKUP.search(question):  # they would land in the assistant's turn
            raise ValueError(
                "is already rendered by a chat template, and lacks its choices. Write them into it with their letters, "
                'or ignore them with data.choices_key = ""'
            )
        lines = (f"{letter}. {text}" for letter, text in zip(letters, self.texts, strict=False))
        return "\n".join([question.rstrip(), "", *lines])

    def are_in(self, question: str) -> bool:
        """Whether the question has each choice after its letter. To mention the choices is not enough."""
        missing = {letter: _plain(text) for letter, text in zip(letters, self.texts, strict=False)}
        for mark in _MARK.finditer(question):
            letter = mark[1].upper()
            if letter in missing:
                text = missing[letter]
                following = _plain(question[mark.end() : mark.end() + 2 * len(text) + 20])
                if following.startswith(text) or text == letter.lower():
                    del missing[letter]
        return not missing

    def letter_for(self, label: Any, *, is_key: bool = False) -> Any:
        """A label that is one of the row's own keys becomes the letter that is shown. Any other stays as it is.

        `is_key` says that the label is known to be a key, and not the text of a choice.
        """
        key = str(label).strip().upper()
        if key in self.keys:
            letter = letters[self.keys.index(key)]
            by_text = [letters[at] for at, text in enumerate(self.texts) if _plain(text) == _plain(key)]
            if by_text and letter not in by_text and letter != key and not is_key:
                raise ValueError(
                    f"has the label {label!r}, which is the key of choice {letter} and the text of choice "
                    f"{by_text[0]}. Give its letter"
                )
            return letter
        if key.isdecimal() and self.keys and self.keys[0].isdecimal():
            raise ValueError(f"has the label {label!r}, and choices numbered {', '.join(self.keys)}. Give its letter")
        return label

    def answer_for(self, label: Any) -> str:
        """Return what a response says for a label: the letter of an index from 0, and any other label as it is."""
        text = str(label).strip()
        is_index = text.isdecimal() and int(text) < len(self.texts) and (type(label) is int or text not in self.texts)
        return letters[int(text)] if is_index else text


def choice_columns(row: Row, label: Any) -> tuple[str, ...]:
    """Return the columns that may list the choices, or else the columns that hold one choice each."""
    lists = (key_in(row, "choices"), key_in(row, "options"))
    if any(key in row for key in lists):
        return tuple(key for key in lists if key in row)
    candidates = [name for name in row if _key_of(name)]
    named = [name for name in candidates if len(normalized(name)) > 1]  # such as `option_a`, and not just `a`
    if len(named) > 1:
        return tuple(sorted(named, key=lambda name: _key_of(name).zfill(3)))
    bare = {_key_of(name): name for name in candidates if name not in named}
    keys = list(takewhile(bare.__contains__, letters))
    names = tuple(bare[key] for key in keys)
    # Columns `a` and `b` may as well hold the terms of a sum, so it takes more than their names.
    label = str(label).strip()
    has_letter = label.strip("().").upper() in keys
    has_index = label in map(str, range(len(keys))) and not _are_variables(row, names)
    has_words = any(isinstance(row[name], str) and re.search(r"[^\W\d]", row[name]) for name in names)
    are_choices = (len(keys) > 1 and has_letter) or (len(keys) > 3 and (has_index or has_words))
    return names if are_choices else ()


def has_column_each(names: Sequence[str]) -> bool:
    return len(names) > 1 and all(map(_key_of, names))


def read_choices(row: Row, names: Sequence[str], question: str, *, is_chosen: bool) -> Choices | None:
    """Return None if these columns hold no choices. Raises ValueError if they seem to, and cannot be read.

    `is_chosen` says that the user named the column. Otherwise only `choices` is sure to be meant as choices.
    """
    if has_column_each(names):
        return Choices.of([row[name] for name in names], list(map(_key_of, names)))
    for name in names:
        value = parse_cell(lookup(row, name))
        if isinstance(value, str):
            is_meant = is_chosen or normalized(name) == "choices"
            choices = _written_out(value.strip(), name, question, is_meant=is_meant)
        else:
            choices = _listed(value)
        if choices is not None and choices.texts:
            return choices
    return None


def _are_variables(row: Row, names: Sequence[str]) -> bool:
    """Whether these columns are a problem's variables: a text speaks of each, or they are numbers named `a`, `b`."""
    words = {word.lower() for text in row.values() if isinstance(text, str) for word in re.findall(r"\w+", text)}
    are_spoken_of = all(normalized(name) in words for name in names)
    return are_spoken_of or all(name.islower() and isinstance(row[name], int | float) for name in names)


def _listed(value: Any) -> Choices | None:
    if isinstance(value, Mapping):
        if isinstance(value.get("text"), list):
            return Choices.of(value["text"], value.get("label") or ())
        are_keys = all(re.fullmatch(r"[A-Za-z]|\d+", str(key)) for key in value)
        keys = sorted(value, key=lambda key: str(key).zfill(3))
        return Choices.of([value[key] for key in keys], keys) if are_keys else None
    if not isinstance(value, list | tuple):
        return None
    if not any(isinstance(each, Mapping) for each in value):
        return Choices.of(value)
    if all(isinstance(each, Mapping) and "text" in each for each in value):
        return Choices.of([each["text"] for each in value], [each.get("label", "") for each in value])
    return None


def _written_out(text: str, name: str, question: str, *, is_meant: bool) -> Choices | None:
    """Read text such as `A. sand B. ice`. Without letters, where one choice ends could only be guessed."""
    if text in question:
        return None
    marks: list[re.Match[str]] = []
    for mark in re.finditer(r"(?:^|(?<=[\s,;|]))\(?([A-Za-z]) ?[).:]\s*", text):
        if mark[1].upper() == letters[len(marks) : len(marks) + 1]:
            marks.append(mark)
    if len(marks) < 2 or marks[0].start() > 0:
        if not is_meant:
            return None  # a setting of some kind
        raise ValueError(f"has {text!r:.60} in {name!r}, which is not a list. {_ADVICE}")
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return Choices.of([text[mark.end() : end].rstrip(",;| \n") for mark, end in zip(marks, ends, strict=True)])


def _key_of(name: str) -> str:
    """Return the `B` of a column named `option_b` or `b`, and "" for a column that holds no single choice."""
    match = _ONE_CHOICE.fullmatch(normalized(name))
    return (match["key"] or match["bare"]).upper() if match else ""


def _plain(text: str) -> str:
    return "".join(text.casefold().replace("$", "").split()).lstrip("*\\").rstrip(".")
