"""The `math` reward: the answer is an expression, compared by math-verify. Run it in a worker: it may never return."""

import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rollwright.rewards.graders.answers import (
    PROSE,
    SCALES,
    label_text,
    marked_answer,
    numbers_in,
    stated_answer,
    tagged_answer,
)

# It warns that its own timeouts, which work in a main thread only, are off. The worker's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_CLOCK_TIME = re.compile(r"\d:\d\d(?!\d)")
_WORD = re.compile(r"(?=.*[eiou])[a-z]{2,}", re.IGNORECASE)
_INLINE_MATH = re.compile(r"\$+([^$]+)\$+|\\\((.+?)\\\)")


def math(answer: str, label: object, *, strict: bool = False) -> dict[str, Any]:
    found = marked_answer(answer)
    if found is None and not strict:
        found = tagged_answer(answer) or _unmarked_answer(answer)
    right = float(found is not None and equivalent(found, label_text(label)))
    return {"score": right, "accuracy": right, "extracted": found}


def _unmarked_answer(text: str) -> str | None:
    """What is stated as the answer; else the last number, with the formula that it is a part of."""
    if stated := stated_answer(text):
        return (inline[1] or inline[2]) if (inline := _INLINE_MATH.search(stated)) else stated
    if formulas := list(_INLINE_MATH.finditer(text)):
        formula, after = formulas[-1][1] or formulas[-1][2], text[formulas[-1].end() :]
        if numbers_in(formula) and not numbers_in(after) and not PROSE.search(formula):
            return formula.rpartition("=")[2]
    numbers = numbers_in(text)
    return format(numbers[-1], "f") if numbers else None


def equivalent(found: str, label: str) -> bool:
    found, label = _tidy(found), _tidy(label)
    if found.replace(" ", "") == label.replace(" ", ""):
        return True
    if _WORD.fullmatch(found) and _WORD.fullmatch(label):  # read as products, "no" and "on" are equal
        return found.lower() == label.lower()
    if _CLOCK_TIME.search(label):  # read as ratios, 12:00 and 1:00 are the same infinity
        return False
    given, wanted = _parse(found), _parse(label)
    if given is None or wanted is None:
        return False
    return bool(verify(wanted, given, timeout_seconds=None)) and not _differ_in_scale(given, wanted)


def _tidy(text: str) -> str:
    text = text.strip(" $*").removesuffix(".")
    text = re.sub(r"^\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}$", r"\1", text)
    text = re.sub(r"^(-?[\d,.]+)(?: +[a-zA-Z]{3,})+$", _without_unit, text)
    return re.sub(r"^0+(?=\d+$)", "", text.strip())


def _without_unit(match: re.Match[str]) -> str:
    """`18 dollars` is 18, but `18 million` is not."""
    return match[0] if SCALES.search(match[0]) else match[1]


def _parse(text: str) -> Any:
    parsed = parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
    return parsed[0] if parsed else None


def _differ_in_scale(given: Any, wanted: Any) -> bool:
    """math-verify rounds to fixed places, under which any two tiny numbers are equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (given, wanted)):
        return False
    sizes = [abs(side.evalf(30)) for side in (given, wanted)]
    if not all(size.is_comparable for size in sizes) or max(sizes) > 1e-3:
        return False
    return bool(abs((given - wanted).evalf(30)) > 1e-3 * max(sizes))
