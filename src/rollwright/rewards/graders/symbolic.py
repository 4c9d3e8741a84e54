"""The `math` reward: the answer is an expression, compared by math-verify. Run it in a worker: it may never return."""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rollwright.rewards.graders.answers import final_answer, shown
from rollwright.rewards.graders.labels import label_answer
from rollwright.rewards.graders.marks import FORMULA, inside
from rollwright.rewards.graders.markup import without_exclamations, without_turn_end
from rollwright.rewards.graders.quantities import DENOMINATOR, QUANTITY, SCALE_WORD, read_quantity, value_of

# It warns that its own timeouts, which work in a main thread only, are off. The worker's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its own rule for units takes the h from \pi r^2 h, and the ab from 3ab.
_LATEX = LatexExtractionConfig(
    normalization_config=dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
)
_MOST_PARTS = 32
"""The most differently written parts of one answer. Each is compared with each."""
_MOST_EXTRA_LENGTH = 500
"""An answer that is this much longer than four times its label is wrong, since the parser is far from linear."""
_CLOCK_TIME = re.compile(r"\d:\d\d(?!\d)")
_WORD = re.compile(r"(?=.*[eiou])[a-zA-Z ]{2,}|[A-Z]{3,}")
_UNIT = re.compile(
    r"(?<=[\d}])(?:\s|\\[,; ]|~)*\\(?:text|mbox|mathrm)\{(?P<text>[a-zA-Z ./]+)\}(?:\^\{?[23]\}?)?$"
    r"|(?<=\d) +(?P<words>(?:[a-zA-Z]{3,}|[ckm]m|kg|m[lL]|ft|in|oz|lb)(?: +[a-zA-Z]+)*)(?:\^[23])?$"
)
_NO_UNIT = re.compile(
    r"\b(?:or|and|to|not|more|less|least|most|times|plus|minus|over|divided|sqrt|sin|cos|tan|log"
    rf"|{DENOMINATOR})\b",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"\b(?:not|maybe|perhaps|possibly|than)\b|\((?:\\text\{ ?)?or\b")
_SEPARATOR = re.compile(r"[,;]|\b(?:and|or)\b|\\pm")
_PERCENT = re.compile(r"\\%")
_ARITHMETIC = re.compile(r"(?:[-+*/^(){}\d\s.,]|\\(?:times|cdot|div|d?frac))+=(?P<result>[^=a-zA-Z]+)")
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_BASE = re.compile(r"(\d[\dA-F]*)_\{?(\d+)\}?")
_CHOICE = re.compile(r"(?:\\[a-z]+\{)?\((?P<letter>[A-E])\)\s*+\}?+(?:\s|\\ )*+(?P<value>.+)")
_SPELLINGS = (
    (r"\N{DEGREE SIGN}", r"^\\circ"),
    (r"\N{SQUARE ROOT}\(?(\d+)\)?", r"\\sqrt{\1}"),
    (r"\N{MINUS SIGN}", "-"),
    (r"(?:\s|\\[,; ])*(?:\\text\{ ?(?:\\?%|percent)\}|\\?%|\bper ?cent\b)", r"\\%"),
    (r"(?<=\d)(?:\\,| )(?!\d+/)(?=\d{3}(?!\d))", ""),
    (r"^\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}$", r"\1"),
    (r"^\(([A-E])\)$", r"\1"),
    (r"^0+(?=\d+$)", ""),
)


def math(answer: str, label: object, *, strict: bool = False) -> dict[str, Any]:
    """1 if the response's final answer equals the label's."""
    found, right = find_and_compare(answer, label, partial(final_answer, strict=strict))
    return {"score": float(right), "accuracy": float(right), "extracted": shown(found)}


def find_and_compare(answer: str, label: object, find: Callable[..., list[str]]) -> tuple[list[str], bool]:
    """What `find(text, wants_list=...)` takes for the final answer, and whether that equals the label's."""
    wanted, text = label_answer(label), without_turn_end(answer)
    wants_list = len(wanted) > 1 or (bool(_SEPARATOR.search(wanted[0])) and read_quantity(_tidy(wanted[0])) is None)
    # "Answer: 5!" is a factorial or an exclamation, and the text does not tell which.
    for reading in dict.fromkeys([text, without_exclamations(text)]):
        found = find(reading, wants_list=wants_list)
        if _matches(found, wanted):
            return found, True
    return found, False


def _matches(found: Sequence[str], wanted: Sequence[str]) -> bool:
    """An answer of several unequal parts is a list, so a hedge matches no label that is one of its sides."""
    if not 0 < len(set(found)) <= _MOST_PARTS:
        return False
    if sum(map(len, set(found))) > 4 * sum(map(len, wanted)) + _MOST_EXTRA_LENGTH:
        return False
    found_once, wanted_once = _distinct(found), _distinct(wanted)
    if len(found_once) > 1 and read_quantity(_listed(wanted_once)) is not None:
        return False
    # Equal parts are one answer given twice, unless the label has them twice too, as a double root.
    lists = dict.fromkeys([(_listed(found_once), _listed(wanted_once))])
    if 1 < len(found) <= _MOST_PARTS and "," in _listed(wanted):
        lists[_listed(found), _listed(wanted)] = None
    return any(_equivalent(*pair) for pair in lists)


def _distinct(parts: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for part in dict.fromkeys(parts):
        if not any(_equivalent(part, each) for each in kept):
            kept.append(part)
    return kept


def _listed(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else ", ".join(_in_latex(_tidy(part)) for part in parts)


def _equivalent(found: str, label: str) -> bool:
    choices = [_CHOICE.fullmatch(side.strip()) for side in (found, label)]
    if any(choices):  # a letter and its value, of which the other side may have one
        part = "letter" if any(re.fullmatch(r"[A-E]", _tidy(side)) for side in (found, label)) else "value"
        found, label = (choice[part] if choice else side for choice, side in zip(choices, (found, label), strict=True))
    found, label = _tidy(found), _tidy(label)
    if _have_equal_values(found, label):
        return True
    if arithmetic := _ARITHMETIC.fullmatch(label):  # 5 + 8 = 13
        return _have_equal_values(found, arithmetic["result"].strip())
    if bool(_PERCENT.search(found)) != bool(_PERCENT.search(label)):  # 12.5% is 0.125, and it is 12.5 in percent
        return _have_equal_values(_PERCENT.sub("", found), _PERCENT.sub("", label))
    return False


def _have_equal_values(found: str, label: str) -> bool:
    if _IDLE_SPACE.sub("", found) == _IDLE_SPACE.sub("", label):
        return True
    one, other = read_quantity(found), read_quantity(label)
    if one is not None and other is not None:
        may_be_rounded = "." in found + label and 0 < abs(one - other) < 1e-5  # math-verify allows for six places
        if not may_be_rounded:
            return one == other
    found, label = _in_latex(found), _in_latex(label)
    if _WORD.fullmatch(found) and _WORD.fullmatch(label):  # read as products, "no" and "on" are equal
        return found.lower() == label.lower()
    if all(bases := [_BASE.fullmatch(side) for side in (found, label)]):
        return len({base and base.groups() for base in bases}) == 1
    if _would_mislead(found, label):
        return False
    given, wanted = _parse(found), _parse(label)
    if given is None or wanted is None:
        return False
    return bool(verify(wanted, given, timeout_seconds=None)) and not _differ_in_scale(given, wanted)


def _would_mislead(found: str, label: str) -> bool:
    """Pairs that math-verify can take for equal, and that are not."""
    equations = [side.partition("=")[0] for side in (found, label) if "=" in side]
    openings = {side.removeprefix("\\left")[:2] for side in (found, label)}
    return bool(
        _CLOCK_TIME.search(label)  # as ratios, 12:00 and 1:00 are the same infinity
        or re.search(r"\d +\d(?![\d]*/)", found)  # as a mixed number, "1 2" is 3
        or (
            len(equations) == 1
            and re.search(r"(?<![\\a-z])[a-z](?![a-z])", equations[0])
            and re.search(r"[-+^]", equations[0])
        )
        or ("\\{" in openings and any(each[:1] in ("(", "[") for each in openings))
        # Of text that it cannot parse, it reads the last fraction.
        or (_DOUBT.search(found) and not _DOUBT.search(label))
        or bool(SCALE_WORD.search(found)) != bool(SCALE_WORD.search(label))
    )


def _tidy(text: str) -> str:
    text = FORMULA.sub(inside, text).lstrip(" $*`\n").rstrip(" $*`.\n")
    for written, plain in _SPELLINGS:
        text = re.sub(written, plain, text.strip())
    scaled = QUANTITY.match(text)
    if scaled and scaled["scales"]:  # the unit of "5 million dollars" stands after a word
        rest = text[scaled.end() :]
        return scaled[0] if re.fullmatch(r"[a-zA-Z ]*\}?", rest) and _is_unit(rest) else text
    return _UNIT.sub(lambda unit: "" if _is_unit(unit["text"] or unit["words"]) else unit[0], text)


def _is_unit(words: str) -> bool:
    """`18 dollars` is 18, but `18 million` and `18 or more` are not."""
    return not (SCALE_WORD.search(words) or _NO_UNIT.search(words))


def _in_latex(text: str) -> str:
    """The text with its numbers, such as `3 3/4`, `2^10` or `5 million`, written as math-verify reads them rightly."""
    parts = re.split(r"(, |= ?|\\%)", text)
    return "".join(map(_number_in_latex, parts))


def _number_in_latex(text: str) -> str:
    quantity = QUANTITY.fullmatch(text)
    value = value_of(quantity) if quantity and quantity[0].lstrip("-") != quantity["digits"] else None
    if value is None:
        return text
    if "." in text and value.denominator != 1:  # a decimal may be a rounded value, which a fraction is not
        return format(Decimal(value.numerator) / value.denominator, "f")
    return str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _parse(text: str) -> Any:
    parsed = parse(f"\\boxed{{{text}}}", [_LATEX], fallback_mode="no_fallback", parsing_timeout=None)
    return parsed[0] if parsed else None


def _differ_in_scale(given: Any, wanted: Any) -> bool:
    """math-verify rounds to fixed places, under which any two tiny numbers are equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (given, wanted)):
        return False
    sizes = [abs(side.evalf(30)) for side in (given, wanted)]
    if not all(size.is_comparable for size in sizes) or max(sizes) > 1e-3:
        return False
    return bool(abs((given - wanted).evalf(30)) > 1e-3 * max(sizes))
