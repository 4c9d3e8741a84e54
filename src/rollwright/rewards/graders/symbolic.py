"""The `math` reward: the answer is an expression, compared by math-verify. Run it in a worker: it may never return."""

import dataclasses
import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rollwright.rewards.graders.answers import (
    FORMULA,
    PROSE,
    SCALES,
    inside,
    is_unit,
    label_text,
    marked_answer,
    numbers_in,
    stated_answer,
    tagged_answer,
)

# It warns that its own timeouts, which work in a main thread only, are off. The worker's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its own rule for units takes the h from \pi r^2 h, and the ab from 3ab.
_LATEX = LatexExtractionConfig(
    normalization_config=dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
)
_CLOCK_TIME = re.compile(r"\d:\d\d(?!\d)")
_WORD = re.compile(r"(?=.*[eiou])[a-zA-Z ]{2,}|[A-Z]{3,}")
_UNIT = re.compile(
    r"(?<=[\d}])(?:\s|\\[,; ]|~)*\\(?:text|mbox|mathrm)\{(?P<text>[a-zA-Z ./]+)\}(?:\^\{?[23]\}?)?$"
    r"|(?<=\d) +(?P<words>(?:[a-zA-Z]{3,}|[ckm]m|kg|m[lL]|ft|in|oz|lb)(?: +[a-zA-Z]+)*)(?:\^[23])?$"
)
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_BASE = re.compile(r"(\d[\dA-F]*)_\{?(\d+)\}?")
_CHOICE = re.compile(r"(?:\\[a-z]+\{)?\(([A-E])\)\s*\}?(?:\s|\\ )*(.+)")
_SPELLINGS = (
    (r"\N{DEGREE SIGN}", r"^\\circ"),
    (r"\N{SQUARE ROOT}\(?(\d+)\)?", r"\\sqrt{\1}"),
    (r"(?<=\d)(?:\\,| )(?=\d{3}(?!\d))", ""),
    (r"^\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}$", r"\1"),
    (r"^(-?[\d.]+)[eE]\+?(-?\d{1,3})$", r"\1 \\times 10^{\2}"),
    (r"^0+(?=\d+$)", ""),
)


def math(answer: str, label: object, *, strict: bool = False) -> dict[str, Any]:
    found = marked_answer(answer)
    if found is None and not strict:
        tagged = tagged_answer(answer)
        found = _unmarked_answer(answer if tagged is None else f"Answer: {tagged}")
    right = float(found is not None and equivalent(found, label_text(label)))
    return {"score": right, "accuracy": right, "extracted": found}


def _unmarked_answer(text: str) -> str | None:
    """What is stated as the answer; else the last number, with the formula that it is a part of."""
    if stated := stated_answer(text):
        return FORMULA.sub(inside, stated)
    if formulas := list(FORMULA.finditer(text)):
        formula, after = inside(formulas[-1]), text[formulas[-1].end() :]
        if numbers_in(formula) and not numbers_in(after) and not PROSE.search(formula):
            return formula.rpartition("=")[2]
    numbers = numbers_in(text)
    return format(numbers[-1], "f") if numbers else None


def equivalent(found: str, label: str) -> bool:
    if choice := _CHOICE.fullmatch(found.strip()):  # a letter and its value, of which the label has one
        found = choice[1] if re.fullmatch(r"\(?[A-E]\)?", _tidy(label)) else choice[2]
    found, label = _tidy(found), _tidy(label)
    if _IDLE_SPACE.sub("", found) == _IDLE_SPACE.sub("", label):
        return True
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
        or bool(SCALES.search(found)) != bool(SCALES.search(label))
    )


def _tidy(text: str) -> str:
    text = FORMULA.sub(inside, text).lstrip(" $*\n").rstrip(" $*.\n")
    for written, plain in _SPELLINGS:
        text = re.sub(written, plain, text.strip())
    return _UNIT.sub(lambda unit: "" if is_unit(unit["text"] or unit["words"]) else unit[0], text)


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
