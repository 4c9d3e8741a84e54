r"""Find the places where a text sets an answer apart: `\boxed{}`, `####`, `<answer>` tags and "the answer is"."""

import re
from itertools import pairwise

from rollwright.rewards.graders.markup import MARKUP, TURN_END
from rollwright.rewards.graders.quantities import PERCENT, QUANTITY, is_operand
from rollwright.rewards.graders.wording import AnswerSpan

# As in Pandoc, a dollar sign before a digit closes no formula, or "$5 + $8" would hold one.
FORMULA = re.compile(r"\$\$([^$]+)\$\$|\$([^$\n]+)\$(?!\d)|\\\(((?:(?!\\\().)+?)\\\)|\\\[((?:(?!\\\[)(?s:.))+?)\\\]")
PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}")

_BOX_OR_BRACE = re.compile(
    r"""(?P<box> \\(?:boxed|fbox|framebox)\s*+\{ )
    # TeX needs no braces, and MATH has labels such as $\boxed 6$.
    | \\boxed(?![a-zA-Z])\ *+ (?P<bare> (?=-?\d|-?\\[a-z]|[a-zA-Z]\b(?!\ \w))
        (?:(?!\\[)\]]|\\boxed|[.,;]?(?:\ [a-zA-Z]{2}|\Z)|[.,;][\s$])[^$\n])++ )
    | \\. | [{}]""",
    re.VERBOSE,
)
_HASHES = re.compile(r"(?<!#)####++\s*+(?P<line>[^\n#]+)")
_NUMBERED_HEADING = re.compile(r"\**(?P<number>\d\d?)(?:\.\d)*(?:[.):]\** +\S|(?<!\d\d) +[A-Z][a-z]+ \w)")
_START_OF_A_VALUE = re.compile(rf"(?:{MARKUP}|[-\u2212(\[€£]){{0,8}}+(?:\.?\d|\\(?:[dt]?frac|sqrt|pi)|[¼-¾])")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_PHRASE = re.compile(
    r"\banswer[*_ ]*+(?:(?:is|should be)\b[*_ ]*+:?|:)[*_\s]*+(?:```[a-z]*\n\s*+|<(?:b|strong|code)>)?(?!not\b)",
    re.IGNORECASE,
)
_END_OF_A_STATEMENT = re.compile(
    rf"""\n | \.[*`]{{0,2}}\s | \u3002 | </ | {TURN_END}
    | [\u2700-\u27bf\U0001f300-\U0001faff]  # an emoji
    | \ \((?=(?:I|or)\ |[a-zA-Z]{{3,}}[\ )]|\d+\ ?[-+*/x\u00d7]\ ?\d)  # a remark or a sum in brackets
    """,
    re.VERBOSE,
)
_AROUND_A_STATEMENT = ' *_`"\t\r\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}'
_RATE = re.compile(r"(?:x|/(?:h|hr|(?!sqrt|sin|cos|tan|log)[a-z]{3,}))(?: [a-z]{2,})*")
"""All that follows the number in `3x faster` and `15/hour`."""
_REMARK = re.compile(r"[*_`\"]{0,3}(?:[,;:]| [-\u2013\u2014])? +(?:[a-zA-Z]{2}|I )")
_MORE_OF_THE_VALUE = re.compile(
    rf"""(?:{MARKUP}|,){{0,8}}+ (?:
        (?:pi|sqrt|sin|cos|tan|log|ln|mod)\b
        | (?:[a-z]+,?\ )?? (?:and|or|to|times|plus|minus|over|divided\ by|out\ of)\ (?:the\ power|[-$\\(]|\d)
        | [a-z]+(?<=s)(?<!\bis)(?<!\bas)\ \d
    )""",
    re.VERBOSE,
)


def boxes(text: str) -> list[AnswerSpan]:
    """The closed boxes. An empty one only echoes the prompt, and of nested ones the inner counts."""
    found: list[AnswerSpan] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text) if "box" in text else ():
        if token["bare"]:
            found.append(AnswerSpan(token["bare"].strip(), *token.span()))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            is_innermost = not found or found[-1].start < opening.start()
            if opening["box"] and is_innermost:
                found.append(AnswerSpan(text[opening.end() : token.start()].strip(), opening.start(), token.end()))
    return [box for box in found if box.text]


def hash_marks(text: str) -> list[AnswerSpan]:
    """Markdown's headings begin with #### too, so it is a mark only before a value, or on the last line."""
    found: list[AnswerSpan] = []
    end_of_text = len(text.rstrip("# \t\r\n"))
    for ordinal, match in enumerate(_HASHES.finditer(text), 1):
        line, is_last = match["line"].rstrip(), match.end() >= end_of_text
        if not is_last and (not _START_OF_A_VALUE.match(line) or _is_numbered_heading(line, ordinal)):
            continue
        start = match.start("line")
        stated = [each for each in statements(line) if each]
        value = stated[-1] if stated else leading_value(line) or AnswerSpan(line, 0, len(line))
        found.append(AnswerSpan(value.text, match.start(), start + value.end))
    return found


def tags(text: str) -> list[AnswerSpan]:
    """The contents of the <answer> tags."""
    return [AnswerSpan(match[1].strip(), *match.span()) for match in _TAG.finditer(text)]


def statements(text: str) -> list[AnswerSpan | None]:
    """What follows each "answer is" or "Answer:". It is None where that is more working, and not a value."""
    found: list[AnswerSpan | None] = []
    for phrase, following in pairwise([*_PHRASE.finditer(text), None]):
        assert phrase is not None
        rest = text[phrase.end() : following.start() if following else None]
        lists_steps = "\n" in phrase[0] and re.match(r"1[.)] +\S", rest)
        value = None if lists_steps else leading_value(rest)
        found.append(value and AnswerSpan(value.text, phrase.end(), phrase.end() + value.end))
    return found


def leading_value(text: str) -> AnswerSpan | None:
    """The value that a text begins with, without the unit or the remark after it: the 42 of `42 is my answer`."""
    if text.startswith(("$$", "\\[")) and (formula := FORMULA.match(text)):
        return AnswerSpan(inside(formula), 0, formula.end())
    sentence = _END_OF_A_STATEMENT.split(text, maxsplit=1)[0].rstrip(_AROUND_A_STATEMENT + ".")
    start = len(sentence) - len(sentence.lstrip(_AROUND_A_STATEMENT))
    quantity = QUANTITY.match(sentence, start)
    values = [FORMULA.match(sentence, start)]
    if quantity and not is_operand(quantity):
        if _RATE.fullmatch(sentence, quantity.end()) and (quantity["currency"] or not sentence.endswith("/h")):
            return AnswerSpan(quantity[0], start, len(sentence))
        values.insert(0, PERCENT.match(sentence, quantity.end()) or quantity)
    for end in (value.end() for value in values if value):
        if _REMARK.match(sentence, end) and not _MORE_OF_THE_VALUE.match(sentence, end):
            return AnswerSpan(sentence[start:end], start, end)
    stated = sentence[start:]
    is_value = " " not in stated or not PROSE.search(stated) or quantity or _START_OF_A_VALUE.match(stated)
    return AnswerSpan(stated, start, len(sentence)) if stated and is_value else None


def inside(formula: re.Match[str]) -> str:
    """A formula's text without its delimiters."""
    return formula[formula.lastindex or 0].strip()


def _is_numbered_heading(line: str, ordinal: int) -> bool:
    """`2. Add the eggs` is a heading. `42. That is my answer.` is a sentence, with a number that counts no headings."""
    heading = _NUMBERED_HEADING.match(line)
    return heading is not None and (not line.endswith((".", "!")) or int(heading["number"]) <= ordinal)
