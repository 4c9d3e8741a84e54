"""Lay sequences out as one flat run of tokens, with no padding and every shared prefix held once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollwright.types import Ids


@dataclass(frozen=True)
class Span:
    """Consecutive flat tokens that end one sequence. They attend to all of that sequence, causally."""

    size: int
    path: NDArray[np.int64]
    """The flat index of every token of the sequence: first the borrowed prefix, then the span's own."""


@dataclass(frozen=True)
class Pack:
    """A prefix tree, flattened."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    spans: Sequence[Span]
    """In flat order, covering every token once."""
    paths: Sequence[NDArray[np.int64]]
    """For each sequence, in the order given, the flat index of each of its tokens."""


def shared_length(first: Ids, second: Ids) -> int:
    size = min(len(first), len(second))
    different = np.flatnonzero(first[:size] != second[:size])
    return int(different[0]) if len(different) else size


def tree_order(sequences: Sequence[Ids]) -> list[int]:
    """An order in which each sequence shares at least as much with the one before it as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def pack(sequences: Sequence[Ids]) -> Pack:
    ids, positions, spans, paths = [], [], [], {}
    previous, path, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
    for index in tree_order(sequences):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        own = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + own)])
        if own:
            ids.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            spans.append(Span(own, path))
        previous, size = sequence, size + own
    return Pack(
        np.concatenate(ids).astype(np.int64),
        np.concatenate(positions),
        spans,
        [paths[index] for index in range(len(sequences))],
    )
