"""What the words around an answer do to it: deny it, correct it, or put another beside it.

Each pattern reads a bounded stretch of text, so that the time to grade grows in a line with a response's length.
"""

import re
from typing import NamedTuple

from rollwright.rewards.graders.markup import MARKUP
from rollwright.rewards.graders.quantities import QUANTITY, is_operand, quantities_in, read_quantity, value_of

_REACH = 80
"""How many characters before an answer can bear on it."""
_NOT = r"(?:\b(?:not|never|cannot)|n['\u2019]t)"
_DENIAL_BEFORE = re.compile(
    rf"""(?:
        {_NOT} (?:\ (?:be|equal|to|exactly|really|actually|quite|even|possibly|about|approximately|just
            |choose|pick|select|say|go\ with))*
        | (?:{_NOT}\ (?:think|believe)|\bdoubt|\bno\ way) (?:\ that)?\ (?:it|the\ answer)(?:\ is|'s)
        | \b(?:no\ longer|rather\ than|instead\ of|other\ than|anything\ but|except|neither|nor|rules?\ out|eliminates?)
        | ≠ | != | \\neq?
    ) (?:\ (?:option|choice|the|an?))? (?:{MARKUP}|[(\[]|\\text\{{)* \Z""",
    re.VERBOSE | re.IGNORECASE,
)
_HINT_OF_DENIAL = re.compile(r"no|n['\u2019]t|ne|doubt|than|instead|but|except|rule|elim|≠|!=")
"""Every match of `_DENIAL_BEFORE` has one of these, and they are far quicker to look for."""
_DENIAL_AFTER = re.compile(
    rf"""(?:{MARKUP}|[)\]]){{0,8}}+ (?:,\ which\ |[.,]?\s*(?:(?:no|wait|but),?\ )+(?:that|this)\ ?)?
    (?:is|'s|was|would\ be|can) \ ?
    (?: wrong|incorrect|impossible|ruled\ out
        | (?:not|n't)\ (?:be\ )?(?:it\b|right|correct|(?:the|my)\ (?:\w+\ )?answer) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RETRACTION = re.compile(rf"\b(?:it|answer)(?: is|'s| can)? ?(?:not|n't)(?: be)?{MARKUP}{{1,8}}+", re.IGNORECASE)
SECOND_THOUGHT = re.compile(
    # These count only as interjections, and not in "if you wait" or "with the correction".
    r"\b(?:(?:(?:but|oh|ah|hmm|no|wait|actually|i'm|i am) |(?<!\w ))"
    r"(?:no(?=[,:.!])|wait(?! (?:for|another|until|times?|\d+)\b)|actually|sorry|correction)"
    r"|oops|or rather|i meant?|on second thoughts?|scratch that"
    r"|(?:my|i made a) mistake|(?:that|this|i)(?: is|'s| was| am) (?:wrong|incorrect))\b",
    re.IGNORECASE,
)
"""The words with which a writer takes back what went before."""
_CORRECTION = re.compile(rf"{SECOND_THOUGHT.pattern}|\b(?:actually|instead|mistake|wrong|incorrect)\b", re.IGNORECASE)
_ARITHMETIC = re.compile(r"[ $]*+(?:[-+*/^] ?\d|[-+=≈][ $]*$|\\(?:times|cdot|div|approx))")
_CONCLUSION = re.compile(
    r"\b(?:so|thus|hence|therefore|then|which|gives|giving|get|finally)\b|\\implies", re.IGNORECASE
)
_DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively)"
_MIGHT = r"(?:could|might|may|can also)"
_HEDGE = re.compile(rf"\b(?:{_DOUBT}|{_MIGHT} (?:also )?be)\b", re.IGNORECASE)
_HEDGE_AT_THE_START = re.compile(rf"\W*{_DOUBT}\b|.*\b(?:{_MIGHT} also|can also) be\W*$", re.IGNORECASE)
_CASES = re.compile(
    rf"{MARKUP}{{0,8}}+(?:if|when|unless|for (?:odd|even))\b(?!.*(?:[.!?]\s|\n))|.*\botherwise\b[^.\n]{{0,30}}\Z",
    re.IGNORECASE | re.DOTALL,
)
"""The text between the answers to two cases."""
OR = rf"""(?: {_DOUBT} | (?:(?:but|though|although)\ )?(?:it|the\ answer)\ {_MIGHT} )
    (?:,?\ (?:{_DOUBT}|{_MIGHT}|else|even|also|it's|it|the\ answer|is|be)){{0,5}} \b,?"""
"""A verbose pattern for the words that bring in an alternative: `or`, `or maybe it is`, `but it could also be`."""
_BETWEEN_ALTERNATIVES = re.compile(
    rf"""{MARKUP}{{0,8}}+ (?P<unit>\\?%|(?!{_DOUBT}\b)[a-z]+)?? (?:{MARKUP}|[,;.?(]){{0,8}}+
    \b(?: {OR} | (?:if|when)\ [^.\n]{{1,40}}?\ (?:otherwise|else),? ) {MARKUP}{{0,8}}+ (?P<name>[a-z]\ ?=\ ?)?""",
    re.VERBOSE | re.IGNORECASE,
)
_UNIT = re.compile(rf"{MARKUP}{{0,8}}+(\\?%|[a-z]+)")


class AnswerSpan(NamedTuple):
    """An answer, and where it stands in the response together with its mark."""

    text: str
    start: int
    end: int


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether what stands there is said not to be the answer: `it is not 42`, `42 is wrong`."""
    before = text[max(0, start - _REACH) : start]
    return bool(
        (_HINT_OF_DENIAL.search(before.lower()) and _DENIAL_BEFORE.search(before)) or _DENIAL_AFTER.match(text, end)
    )


def is_retracted(text: str, span: AnswerSpan) -> bool:
    """Whether a later sentence says that the answer is not this number."""
    value = read_quantity(span.text)
    later = (QUANTITY.match(text, each.end()) for each in _RETRACTION.finditer(text, span.end))
    return value is not None and any(each and value_of(each) == value for each in later)


def is_hedge(gap: str) -> bool:
    """Whether the text between two answers offers the second beside the first, and not in its place."""
    sentences = _sentences(gap)
    if not sentences or _CORRECTION.search(gap):
        return False
    if _CASES.match(gap) and not _CONCLUSION.search(gap):
        return True
    if len(sentences) == 1 and not _ends_a_sentence(gap):
        last_clause = gap.rpartition(",")[2]
        return bool(_HEDGE.search(last_clause if _CONCLUSION.search(gap) else gap))
    return bool(_HEDGE_AT_THE_START.match(sentences[-1][:_REACH]))


def is_list(gap: str, *, wants_list: bool) -> bool:
    """Whether the text between two answers makes them parts of one, as a bare `and` or comma does.

    Where a list is wanted, so does any `and` within the sentence: "the least is 4 and the greatest is 9".
    """
    if _CORRECTION.search(gap) or _CONCLUSION.search(gap) or _ARITHMETIC.match(gap):
        return False
    words = re.findall(r"(?<![\\a-z])[a-z]{2,}", gap.lower())
    if set(words) <= {"and"}:
        return wants_list or bool(words) or "," in gap or "\n\n" not in gap
    return wants_list and "and" in (words[:1] if "\n" in gap else words) and not _ends_a_sentence(gap)


def alternatives(text: str, span: AnswerSpan) -> list[str]:
    """The numbers that stand beside an answer as other answers: the 17 and the 19 of `17 or 18, or maybe 19`."""
    found = []
    for before in quantities_in(text, max(0, span.start - _REACH), span.start)[-1:]:
        gap = _BETWEEN_ALTERNATIVES.fullmatch(text, before.end(), span.start)
        if gap and _offers(before, gap) and not _restates(span.text, before, gap, span.end):
            found.append(before[0])
    gap = _BETWEEN_ALTERNATIVES.match(text, span.end)
    after = gap and not gap["name"] and QUANTITY.match(text, gap.end())
    if gap and after and not is_operand(after) and not _restates(span.text, after, gap, after.end()):
        found.append(after[0])
    return found


def _offers(before: re.Match[str], gap: re.Match[str]) -> bool:
    """Whether an earlier number is an answer too. In `2x = 12, or x = 6` and `9 eggs. Maybe 18` it is working."""
    if is_operand(before) or is_denied(before.string, before.start(), before.end()):
        return False
    if gap["name"]:
        lead = before.string[max(0, before.start() - _REACH) : before.start()]
        return bool(re.search(rf"(?:^|[a-zA-Z]{{2}}|[,:.]) ?\$?\b{gap['name'][0]} ?= ?$", lead))
    return not _ends_a_sentence(gap[0]) or bool(re.search(r"\b(?:or|also)\b", gap[0], re.IGNORECASE))


def _restates(answer: str, other: re.Match[str], gap: re.Match[str], end: int) -> bool:
    """Whether the other number is the answer again, in another unit or rounded. The second of the two ends at `end`."""
    second_unit = (unit := _UNIT.match(other.string, end)) and unit[1]
    if gap["unit"] and gap["unit"] != second_unit and (second_unit or "%" in gap["unit"] or "$" in gap[0][-2:]):
        return True
    exact, rounded = read_quantity(answer), value_of(other)
    places = len((other["digits"] or "").partition(".")[2])
    if rounded is None or not places:
        return False
    return "\\" in answer if exact is None else round(exact, places) == rounded


def _sentences(gap: str) -> list[str]:
    return [each for each in re.split(r"[.!?]\s|\n", gap) if re.search(r"[a-zA-Z]", each)]


def _ends_a_sentence(gap: str) -> bool:
    return bool(re.search(r"[.!?][$*]{0,2}\s", gap)) or len(_sentences(gap)) > 1
