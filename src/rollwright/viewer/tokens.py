"""Decode a response token by token."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

_MAX_PENDING = 8
"""So many tokens may wait for the end of a character. A model can also write bytes that never become one."""


@functools.lru_cache(maxsize=2)
def load_tokenizer(path: Path, modified: float) -> Tokenizer | None:
    """Return None for a damaged file. `modified` makes the cache forget one that a run has written anew."""
    try:
        return Tokenizer.from_file(str(path))
    except Exception:  # the library raises nothing narrower
        return None


def token_texts(tokenizer: Tokenizer | None, ids: Sequence[int]) -> Iterator[str]:
    """Yield a text for each id. A character that spans tokens belongs to the last, and the others are empty."""
    # Some decoders drop the space before a text's first word, so each piece is decoded after the one before it.
    previous: list[int] = []
    pending: list[int] = []
    known = [tokenizer is not None and 0 <= each < 2**32 and tokenizer.id_to_token(each) is not None for each in ids]
    for token, is_known, next_is_known in zip(ids, known, [*known[1:], False], strict=False):
        if tokenizer is None or not is_known:
            yield f"⟨{token}⟩"
            continue
        pending.append(token)
        text = tokenizer.decode(previous + pending, skip_special_tokens=False)
        if text.endswith("\ufffd") and next_is_known and len(pending) < _MAX_PENDING:
            yield ""
            continue
        head = tokenizer.decode(previous, skip_special_tokens=False)
        yield text[len(head) :] if text.startswith(head) else tokenizer.decode(pending, skip_special_tokens=False)
        previous, pending = pending, []
