"""Decide which rows pose the same problem, so that they fall on one side of a split.

Two rows are equal if they have the same question, whatever stands around it. The exception is a generic question such
as "Guess the number.", whose task is in the system message, in the template, or in columns that an agent reads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollwright.core.types import Content
from rollwright.data.columns import ABSENT, METADATA_NAMES, Row, lookup, normalized
from rollwright.data.hashing import prompt_key
from rollwright.data.rows import PromptRow
from rollwright.data.template import as_text

Keys = NDArray[np.void]
Hashes = NDArray[np.uint64]

KEYS = np.dtype(
    [
        ("shown", "<u8"),  # the prompt as the model is shown it
        ("bare", "<u8"),  # without data.template and data.system_prompt
        ("question", "<u8"),  # also without the row's own system messages, tools and begun turn
        ("label", "<u8"),
        ("task", "<u8"),  # the label and the columns that an agent may read, or 0 without an agent
        ("needs_task", "?"),  # whether the prompt is generic, so that only `task` tells its rows apart
    ]
)

_BOOKKEEPING = frozenset({"id", "uid", "uuid", "idx", "index", "split", "__index_level_0__", "unnamed: 0"})
_MAX_VARIANTS = 10
"""A question that stands in more variants than this is generic, however many other questions there are."""


@dataclass(frozen=True)
class TaskColumns:
    """The columns of which an agent makes a row's task."""

    named: Sequence[str] = ()
    """The columns that it asks for by name. They count as a part of the prompt."""
    reads_any: bool = False
    """Whether it is handed the whole row."""


def row_keys(row: PromptRow, columns: TaskColumns | None) -> bytes:
    """Return one item of `KEYS`. `columns` is None where no agent makes a task of the row."""
    prompt, images = row.prompt, row.image_hashes
    named, task = None, bytes(8)
    if columns is not None:
        offered = {"label": prompt.label, **prompt.columns}
        named = _as_texts({name: lookup(offered, name) for name in columns.named})
        others = _without_bookkeeping(row.original) if columns.reads_any else {}
        task = prompt_key("\0task", row=_as_texts({**others, "label": prompt.label}))
    bare = prompt_key(prompt.content, images, prompt.tools, named)
    shown = bare if prompt.turns is None else prompt_key(prompt.turns, images, prompt.tools, named)
    asked = row.question or _without_framing(prompt.content)
    has_framing = asked is not prompt.content or prompt.tools
    question = prompt_key(asked, images, (), named) if has_framing else bare
    return b"".join([shown, bare, question, prompt_key(as_text(prompt.label)), task, b"\0"])


def settle_generic(sets: Sequence[Keys]) -> list[Keys]:
    """Return copies of the keys, in which the rows of a generic question are told apart by all else that they hold."""
    sets = [keys.copy() for keys in sets]
    generic = [_generic(keys, "shown") for keys in sets]
    framed = np.concatenate(generic)
    for keys, own in zip(sets, generic, strict=True):
        is_whole = np.isin(framed, keys["shown"]) & ~np.isin(framed, own)  # this set asks it with nothing around it
        framed = framed[~is_whole]
    for keys in sets:
        keys["question"] = np.where(np.isin(keys["question"], framed), keys["shown"], keys["question"])

    open_ended = np.concatenate([_generic(keys, "task") for keys in sets])
    for keys in sets:
        keys["needs_task"] = np.isin(keys["question"], open_ended)
    return sets


def with_task(keys: Keys, field: str) -> Hashes:
    """Return that hash of each row, joined with the hash of its task where the prompt is generic."""
    return np.where(keys["needs_task"], keys[field] ^ keys["task"], keys[field])


def is_among(keys: Keys, others: Keys) -> NDArray[np.bool_]:
    """Tell for each row whether one of the others is equal to it."""
    same_question = np.isin(with_task(keys, "question"), with_task(others, "question"))
    return same_question | np.isin(with_task(keys, "shown"), with_task(others, "shown"))


def first_copies(keys: Keys) -> NDArray[np.intp]:
    """Return the index of the first row of each distinct prompt with its label, in the order of the rows."""
    pairs = np.stack([with_task(keys, "shown"), keys["label"]], axis=1)
    return np.sort(np.unique(pairs, axis=0, return_index=True)[1])


def _generic(keys: Keys, field: str) -> Hashes:
    """Find the questions whose rows differ in this field, and either have several labels or differ in many ways."""
    questions, variants = _count_per_question(keys, field)
    if not (variants > 1).any():
        return questions[:0]
    _, labels = _count_per_question(keys, "label")
    has_many = variants > min(len(questions), _MAX_VARIANTS)
    return questions[(variants > 1) & ((labels > 1) | has_many)]


def _count_per_question(keys: Keys, field: str) -> tuple[Hashes, NDArray[np.intp]]:
    """Return the distinct questions in sorted order, and how many distinct values of the field each has."""
    pairs = keys["question"] * np.uint64(3) + keys[field]  # one hash sorts much faster than two
    _, firsts = np.unique(pairs, return_index=True)
    return np.unique(keys["question"][firsts], return_counts=True)


def _without_framing(content: Content) -> Content:
    if isinstance(content, str):
        return content
    messages = [message for message in content if message["role"] not in ("system", "developer")]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages or content


def _without_bookkeeping(row: Row) -> dict[str, Any]:
    return {
        name: _without_bookkeeping(value) if name in METADATA_NAMES and isinstance(value, Mapping) else value
        for name, value in row.items()
        if normalized(name) not in _BOOKKEEPING
    }


def _as_texts(row: Row) -> dict[str, Any]:
    """Numbers become text and empty cells are dropped, so that a table's row equals the same row in JSON."""
    return {
        name: str(value).strip() if isinstance(value, str | int | float) else value
        for name, value in row.items()
        if value is not None and value is not ABSENT
    }
