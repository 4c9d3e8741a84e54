"""The `countdown` reward: the answer is an expression that reaches a target, with each given number used once."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from rollwright.data.columns import first_filled, parse_cell
from rollwright.rewards.graders.answers import last_group, shown, tagged_answer
from rollwright.rewards.graders.marks import boxes
from rollwright.rewards.graders.markup import MARKUP, unwrapped, without_turn_end
from rollwright.rewards.graders.quantities import read_quantity
from rollwright.rewards.graders.wording import is_denied, is_hedge

_LONGEST = 500
"""The most characters of an expression, which bounds the depth of its tree."""
_OPERATORS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = (
    (r"\\(?:left|right|[bB]igg?[lr]?)|\\[()\[\],;! ]|[$`]|\s", " "),
    (r"\\times|\\cdot|\\\*|[xX·\N{MULTIPLICATION SIGN}]", "*"),
    (r"\\div|÷", "/"),
    (r"[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\[", "("),
    (r"\]", ")"),
)
_FRACTION = re.compile(r"\\[dt]?frac *\{([^{}]*)\} *\{([^{}]*)\}")
_IMPLIED_PRODUCT = re.compile(r"(?<=[\d)]) *(?=\()|(?<=\)) *(?=\d)")
_LEAD_IN = re.compile(r"(?:.*:|[a-zA-Z ,'*#]+[ #](?=\S))?")


class Puzzle(NamedTuple):
    numbers: list[Fraction]
    """The numbers to use, in rising order."""
    target: Fraction


def countdown(answer: str, label: object, **columns: Any) -> dict[str, Any]:
    """1 if the expression uses each of the row's `nums` exactly once, with + - * / alone, and equals the label."""
    puzzle = read_puzzle(label, columns)
    found = _find_expressions(without_turn_end(answer))
    right = float(bool(found) and all(_solves(each, puzzle) for each in set(found)))
    return {"score": right, "accuracy": right, "extracted": shown(found)}


def read_puzzle(label: object, columns: Mapping[str, Any]) -> Puzzle:
    """The label is the target, or it holds both `target` and `numbers`, as in verl's rows."""
    if isinstance(held := parse_cell(label), Mapping):
        label, columns = held.get("target"), held
    if (target := read_quantity(str(label).strip())) is None:
        raise ValueError(f"the label must be the number to reach, but it is {label!r:.80}")
    listed = first_filled(columns, "nums", "numbers")
    cells = re.findall(r"[^\s,\[\]]+", listed) if isinstance(listed, str) else listed
    numbers = [read_quantity(str(each)) for each in cells] if isinstance(cells, list | tuple) else []
    whole = [each for each in numbers if each is not None and each >= 0 and each.denominator == 1]
    if not whole or len(whole) < len(numbers):
        raise ValueError(f"the column 'nums' must list whole numbers from 0 up, but it is {listed!r:.80}")
    return Puzzle(sorted(whole), target)


def _find_expressions(text: str) -> list[str]:
    """What the last <answer> tags hold, else the last box, else the last line."""
    found = []
    for part in tagged_answer(text) or [text]:
        boxed = last_group(part, boxes(part), is_hedge)
        found += ["" if is_denied(part, box.start, box.end) else box.text for box in boxed] or [_last_line(part)]
    return found


def _last_line(text: str) -> str:
    """The last line that has more than Markdown, without the words that lead in to its expression."""
    lines = [line for line in text.splitlines() if re.sub(MARKUP, "", line)]
    line = unwrapped(lines[-1]) if lines else ""
    lead_in = _LEAD_IN.match(line)
    start = lead_in.end() if lead_in else 0
    return "" if is_denied(line, start, len(line)) else line[start:].strip(" *.!")


def _solves(text: str, puzzle: Puzzle) -> bool:
    """Each side of an equation must equal the target, and one of them must use the numbers."""
    if len(text) > _LONGEST:
        return False
    try:
        sides = [_parse(side) for side in text.rstrip(".").split("=")]
        is_true = all(_evaluate(side) == puzzle.target for side in sides)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False
    return is_true and any(_numbers_of(side) == puzzle.numbers for side in sides)


def _parse(text: str) -> ast.expr:
    for written, plain in _SPELLINGS:
        text = re.sub(written, plain, text)
    while _FRACTION.search(text):
        text = _FRACTION.sub(r"((\1)/(\2))", text)
    text = _IMPLIED_PRODUCT.sub("*", text.strip(" *"))
    if not re.fullmatch(r"[-+*/() 0-9]+", text):
        raise ValueError("it has more than whole numbers, brackets and the four operators")
    return ast.parse(text, mode="eval").body


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError("it has an operation other than the four")


def _numbers_of(tree: ast.expr) -> list[Fraction]:
    return sorted(_evaluate(node) for node in ast.walk(tree) if isinstance(node, ast.Constant))
