"""The two ways in which a run can be refused or end badly."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The config, data, model or run folder cannot be used as given. Raised before any training."""


class RunError(RuntimeError):
    """A run that had started cannot go on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, naming the known word nearest to a mistyped one; empty if none is near."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
