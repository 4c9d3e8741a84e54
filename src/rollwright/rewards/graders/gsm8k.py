"""The `gsm8k` reward: the answer is one number, compared by its value."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rollwright.core.errors import NoAnswerError
from rollwright.rewards.graders.answers import final_answer, shown
from rollwright.rewards.graders.labels import label_answer
from rollwright.rewards.graders.markup import without_exclamations, without_turn_end
from rollwright.rewards.graders.quantities import POWER_OF_A_UNIT, SCALE_WORD, is_operand, quantities_in, value_of

_LONGEST_SENTENCE = 200
"""The most characters of a label that gives its one number in a sentence, without a mark."""
_OPERATION = re.compile(
    r"[<>^√π]|\d!(?!$)|^\d+!$|\\(?:sqrt|pi|pm|log|ln|sin|cos|tan|[dt]?frac|neq?|leq?|geq?)(?![a-z])|\bnot\b|\bor [ml]"
)


def gsm8k(answer: str, label: object, *, strict: bool = False) -> dict[str, Any]:
    """1 if the response's final answer is the label's number, and nothing else."""
    text = without_exclamations(without_turn_end(answer))
    found = _only_number(final_answer(text, strict=strict, is_number=True))
    right = float(found == label_number(label))
    return {"score": right, "accuracy": right, "extracted": None if found is None else _written(found)}


def label_number(label: object) -> Fraction:
    """Raises ValueError for a label that is not one number."""
    try:
        answer = label_answer(label)
    except NoAnswerError:
        text = str(label)
        is_plain = len(text) <= _LONGEST_SENTENCE and len(quantities_in(text)) == 1
        if not is_plain or (number := _number(text)) is None:
            raise
        return number
    if len(answer) == 1 and answer[0].isdecimal():
        return Fraction(Decimal(answer[0]))
    if (number := _only_number(answer)) is None:
        raise ValueError(f"the label must be one number, or end with '#### number', but it is {shown(answer)!r:.80}")
    return number


def _only_number(answer: Sequence[str]) -> Fraction | None:
    """An answer that is not one number is a hedge or an unfinished sum, and no other number counts in its place."""
    numbers = set(map(_number, answer))
    return numbers.pop() if len(numbers) == 1 else None


def _number(text: str) -> Fraction | None:
    working, _, result = text.rpartition("=")
    if re.search(r"\bor\b|[<>!]$", working):
        return None
    text = re.sub(r"^- +", "-", POWER_OF_A_UNIT.sub("", result.strip()))
    quantities = quantities_in(text)
    if len(quantities) not in (1, 2) or any(map(is_operand, quantities)):
        return None
    first, last = quantities[0], quantities[-1]
    is_restated = value_of(first) == value_of(last) and re.search(r"\bor\b|\(", text[first.end() : last.start()])
    if first is not last and not is_restated:  # as in "1/2 (0.5)"
        return None
    rest = f"{text[: first.start()]}0{text[last.end() :]}"
    return None if _OPERATION.search(rest) or SCALE_WORD.search(rest) else value_of(first)


def _written(number: Fraction) -> str:
    decimal = Decimal(number.numerator) / number.denominator
    return format(decimal, "f") if decimal == number else str(number)
