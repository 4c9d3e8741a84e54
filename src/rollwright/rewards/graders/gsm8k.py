"""The `gsm8k` reward: the answer is one number, compared by its value."""

import re
from decimal import Decimal
from typing import Any

from rollwright.rewards.graders.answers import (
    SCALES,
    label_text,
    marked_answer,
    numbers_in,
    stated_answer,
    tagged_answer,
)

_EXPRESSION = re.compile(r"\\(?:sqrt|pi|pm|log|ln|sin|cos|tan)(?![a-z])|[\N{SQUARE ROOT}\N{GREEK SMALL LETTER PI}]")
_OPERATION = re.compile(
    r"[<>^]|\d!(?!$)|^\d+!$|\d[kxyn]\b|\\(?:neq?|leq?|geq?)\b"
    r"|frac\{[^}]*\}\{[^}]*[a-z]|frac\{[^}]*[a-z]|\bnot\b|\bor [ml]"
)
_POWER_OF_A_UNIT = re.compile(r"(?<=[a-z}])\^\{?[23]\}?|\^\{?\\circ\}?")


def gsm8k(answer: str, label: object, *, strict: bool = False) -> dict[str, Any]:
    found = _find_number(answer, strict)
    right = float(found == label_number(label))
    return {"score": right, "accuracy": right, "extracted": None if found is None else str(found)}


def label_number(label: object) -> Decimal:
    if (text := label_text(label)).isdecimal():
        return Decimal(text)
    if len(numbers := numbers_in(text)) != 1 or _EXPRESSION.search(text):
        raise ValueError(f"the label must be one number, or end with '#### number', but it is {text!r:.80}")
    return numbers[0]


def _find_number(text: str, strict: bool) -> Decimal | None:
    """An answer that is given as such and is not one number is a hedge or an unfinished sum, and no other counts."""
    if (marked := marked_answer(text)) is not None:
        return _only_number(marked)
    if strict:
        return None
    if (tagged := tagged_answer(text)) is not None:
        return _only_number(stated_answer(f"Answer: {tagged}") or tagged)
    if numbers_in(stated := stated_answer(text) or ""):
        return _only_number(stated)
    return next(reversed(numbers_in(text)), None)


def _only_number(text: str) -> Decimal | None:
    text = re.sub(r"^- +", "-", _POWER_OF_A_UNIT.sub("", text.rpartition("=")[2].strip()))
    numbers = numbers_in(text)
    is_plain = not (_EXPRESSION.search(text) or _OPERATION.search(text) or SCALES.search(text))
    return numbers[0] if len(numbers) == 1 and is_plain else None
