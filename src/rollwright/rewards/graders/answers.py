"""Find the answer in a response."""

import re
from decimal import Decimal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# Markdown headings begin with #### too, so it is a mark only before a lone quantity, or on the last line.
_HASHES = re.compile(
    r"####[ \t*]*(?:(?P<number>[-$]*\d[\d,.]*(?: [a-zA-Z]+)?)[ \t*#]*$|\s*(?P<last>[^\n#]+)\s*\Z)", re.MULTILINE
)
_PHRASE = re.compile(r"\banswer[*_ ]*(?:is\b[*_ ]*:?|:)[*_\s]*", re.IGNORECASE)
FORMULA = re.compile(r"\$\$([^$]+)\$\$|\$([^$\n]+)\$|\\\((.+?)\\\)|\\\[((?s:.)+?)\\\]")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus sign right after a word or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])-)?\$?(?P<top>{_DIGITS})(?:/(?P<bottom>{_DIGITS}))?", re.ASCII)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")
_MIXED_NUMBER = re.compile(r"(?<![\d.])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_QUANTITY = re.compile(r"(?P<value>[-$]*\d[\d,.]*)\** (?P<word>[a-z]{2,})\b")
_HEDGE = re.compile(r"\b(?:or|and|to|not|more|less|least|most|times|plus|minus|over|divided)\b", re.IGNORECASE)
PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}")
SCALES = re.compile(r"\b(?:hundred|thousand|[a-z]+illion|dozen|squared|cubed|factorial)", re.IGNORECASE)
"""Words after a number that change its value, as a unit does not."""


def split_reasoning(response: str, *, opened: bool = False) -> tuple[str, str]:
    """The reasoning and what follows it. If the reasoning never closed, nothing follows."""
    reasoning, closed, answer = response.rpartition("</think>")
    if "<think>" in answer or (opened and not closed):
        reasoning, answer = response, ""
    return reasoning.strip().removeprefix("<think>").strip(), answer.strip()


def marked_answer(text: str) -> str | None:
    r"""The content of the last \boxed{} or what follows the last ####, whichever stands later."""
    _, hashes, last = text.rpartition("#### ")
    if hashes and last.isdecimal():  # GSM8K's labels, of which a run may check millions as it starts
        return last
    if "####" not in text and "box" not in text:
        return None
    marks = [(match.start(), match["number"] or match["last"]) for match in _HASHES.finditer(text)]
    for match in reversed(list(_BOX.finditer(text))[-8:]):
        if (content := _until_closed(text, match.end())) and content.strip():  # an empty one only echoes the prompt
            marks.append((match.start(), content))
            break
    if len(marks) > 1 and text.startswith("####", max(marks)[0]) and not re.search(r"\d", max(marks)[1]):
        marks.remove(max(marks))  # a closing heading is no second answer
    return max(marks)[1].strip() if marks else None


def tagged_answer(text: str) -> str | None:
    """The content of the last <answer></answer>."""
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return inside.strip() if opened else None


def stated_answer(text: str) -> str | None:
    """What follows the last "answer is" or "Answer:", if that begins with a value and not with more working."""
    if not (phrases := list(_PHRASE.finditer(text))):
        return None
    rest = text[phrases[-1].end() :]
    if "\n" in phrases[-1][0] and re.match(r"1[.)] +\S", rest):  # a numbered list of steps
        return None
    if rest.startswith(("$$", "\\[")) and (formula := FORMULA.match(rest)):
        return inside(formula)
    stated = re.split(r"\n|\.\s| \((?=[a-z]{3,} )", rest)[0].strip(" *_.\t\r")
    if (quantity := _QUANTITY.match(stated)) and is_unit(quantity["word"]):
        return quantity["value"]
    is_value = " " not in stated or not PROSE.search(stated) or re.match(r"\W*\d", stated)
    return stated if stated and is_value else None


def inside(formula: re.Match[str]) -> str:
    return formula[formula.lastindex or 0].strip()


def is_unit(words: str) -> bool:
    """`18 dollars` is 18, but `18 million` and `18 or more` are not."""
    return not (SCALES.search(words) or _HEDGE.search(words))


def numbers_in(text: str) -> list[Decimal]:
    for written, plain in (
        ("\N{MINUS SIGN}", "-"),
        ("\N{EN DASH}", "-"),
        ("{,}", ","),
        (",\\!", ","),
        ("\\,", ""),
        ("\\$", "$"),
    ):
        text = text.replace(written, plain)
    text = _MIXED_NUMBER.sub(lambda match: f"{int(match[1]) * int(match[3]) + int(match[2])}/{match[3]}", text)
    numbers = []
    for match in _NUMBER.finditer(_FRACTION.sub(r"\1/\2", text)):
        top, bottom = (Decimal((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
        value = top if bottom == 1 else top / bottom if bottom else Decimal("NaN")
        numbers.append(value.copy_negate() if match["minus"] else value)
    return numbers


def label_text(label: object) -> str:
    """A label's own answer: a worked solution, as GSM8K and MATH publish them, is reduced to its mark."""
    if not isinstance(label, str):
        if isinstance(label, bool) or not isinstance(label, int | float | Decimal) or not Decimal(label).is_finite():
            raise ValueError(f"the label must be text or a number, but it is {label!r:.80}")
        return format(Decimal(str(label)), "f")
    if not (answer := marked_answer(label) or label.strip()):
        raise ValueError("the label is empty")
    return answer


def _until_closed(text: str, start: int) -> str | None:
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return text[start : start + match.start()]
    return None
