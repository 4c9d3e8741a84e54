"""Decode a response token by token."""

import functools
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

_LONGEST_CHAIN = 8
"""So many tokens may wait for the end of a character. A model can also write bytes that never become one."""


def load_tokenizer(path: Path | None) -> Tokenizer | None:
    return _load(path, path.stat().st_mtime_ns) if path else None


@functools.lru_cache(maxsize=2)
def _load(path: Path, modified: int) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(path))
    except Exception:  # the library raises nothing narrower
        return None


def pieces(tokenizer: Tokenizer | None, ids: Sequence[int]) -> list[str]:
    """Give a text for each id. A character that spans tokens belongs to the last, and the others are empty."""
    texts: list[str] = []
    # Some decoders drop the space before a text's first word, so each piece is decoded after the one before it.
    before: list[int] = []
    waiting: list[int] = []
    known = [tokenizer is not None and 0 <= each < 2**32 and tokenizer.id_to_token(each) is not None for each in ids]
    for token, is_known, goes_on in zip(ids, known, [*known[1:], False], strict=False):
        if tokenizer is None or not is_known:
            texts.append(f"⟨{token}⟩")
            continue
        waiting.append(token)
        text = tokenizer.decode(before + waiting, skip_special_tokens=False)
        if text.endswith("\ufffd") and goes_on and len(waiting) < _LONGEST_CHAIN:
            texts.append("")
            continue
        head = tokenizer.decode(before, skip_special_tokens=False)
        texts.append(text[len(head) :] if text.startswith(head) else tokenizer.decode(waiting, False))
        before, waiting = waiting, []
    return texts
