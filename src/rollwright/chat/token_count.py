"""Find that a text has too many tokens without tokenizing all of it, which for 50 MB takes gigabytes."""

from collections.abc import Callable

MAX_UNLIMITED_PROMPT = 1_000_000
"""The most tokens in a prompt where neither the model nor the config sets a limit."""

_PIECE = 32_768
"""In characters."""
_SLACK = 128
"""Tokens that a cut is allowed to add. It splits one word or one special token, which adds a few dozen at most."""


class AtLeast(int):
    """A lower bound on a count. It says so wherever it is formatted, so that a message stays true."""

    def __format__(self, spec: str) -> str:
        return f"at least {int(self):{spec}}"


def proven_over(text: str, limit: int, count_tokens: Callable[[str], int]) -> AtLeast | None:
    """A lower bound on the text's tokens, if one above `limit` is found piece by piece.

    None says nothing: the text is short, or near enough to the limit that tokenizing it whole is affordable.
    """
    if len(text) <= _PIECE:
        return None
    fewest = 0
    for start in range(0, len(text), _PIECE):
        fewest += max(0, count_tokens(text[start : start + _PIECE]) - _SLACK)
        if fewest > limit:
            return AtLeast(fewest)
    return None
