"""Decide what a response gives as its final answer.

An answer is a list of texts. Several texts are the parts of a list or the sides of a hedge, so they match only a label
that has them all. An empty list is an answer that was taken back, and None is no answer of that kind.
"""

import re
from collections.abc import Callable, Sequence

from rollwright.rewards.graders.marks import FORMULA, PROSE, boxes, hash_marks, inside, statements, tags
from rollwright.rewards.graders.markup import MARKUP, unwrapped, without_turn_end
from rollwright.rewards.graders.quantities import PERCENT, QUANTITY, is_operand, quantities_in, value_of
from rollwright.rewards.graders.wording import (
    SECOND_THOUGHT,
    AnswerSpan,
    alternatives,
    is_denied,
    is_hedge,
    is_list,
    is_retracted,
)

_BRIEF_CORRECTION = re.compile(
    rf"(?:{MARKUP}|[.,;!]){{0,8}}+(?:{SECOND_THOUGHT.pattern}[.,:!]* ){{1,4}}(?:it is |it's |it should be )?",
    re.IGNORECASE,
)
_CONTRAST = re.compile(rf"{MARKUP}*+(?:[a-z]+)??[, (]*(?:and |but )?(?:not|rather than|instead of){MARKUP}*")
_AND = re.compile(rf"{MARKUP}*+,? ?and{MARKUP}*")
_COMMA = re.compile(rf"{MARKUP}*+[,;]{MARKUP}*")
_RANGE = re.compile(rf"{MARKUP}*+(?:to|through){MARKUP}*")


def final_answer(text: str, *, strict: bool = False, is_number: bool = False, wants_list: bool = False) -> list[str]:
    """The marked answer. Unless `strict`, else the tagged one, else the stated one, else the last value.

    With `is_number`, a statement that has no number, such as "the answer is correct", is passed over.
    With `wants_list`, the boxes of one sentence are parts of the answer, where otherwise the earlier ones are steps.
    """
    text = without_turn_end(text)
    marked = marked_answer(text, strict=strict, wants_list=wants_list)
    if marked is not None or strict:
        return marked or []
    if (tagged := tagged_answer(text)) is not None:
        return [value for each in tagged for value in _unmarked_answer(f"Answer: {unwrapped(each)}", is_number)]
    return _unmarked_answer(text, is_number)


def marked_answer(text: str, *, strict: bool = False, wants_list: bool = False) -> list[str] | None:
    """What the last marks hold. Unless `strict`, a correction in plain words may take their place."""
    marks = last_marks(text, wants_list=wants_list)
    if not marks:
        return None
    if corrected := _correction(text, marks[-1]):
        is_confirmed = corrected == [mark.text for mark in marks]
        return corrected if is_confirmed or not strict else []
    return _as_meant(text, marks)


def last_marks(text: str, *, wants_list: bool = False) -> list[AnswerSpan]:
    r"""The last \boxed{} or ####, whichever stands later, and those that are listed or offered with it."""
    boxed, hashed = boxes(text), hash_marks(text)
    if hashed and (boxed or len(hashed) > 1) and not re.search(r"\d", hashed[-1].text):
        hashed.pop()  # a closing heading is no second answer
    if hashed and not (boxed and boxed[-1].start > hashed[-1].start):
        return last_group(text, sorted(boxed + hashed, key=lambda mark: mark.start), is_hedge)
    wants_more = wants_list and bool(boxed) and "," not in boxed[-1].text  # the last box may hold all of the list

    def joins(gap: str) -> bool:
        return is_hedge(gap) or is_list(gap, wants_list=wants_more) or bool(_CONTRAST.fullmatch(gap))

    group = last_group(text, boxed, joins)
    return [box for box in group if not is_denied(text, box.start, box.end)] or group


def tagged_answer(text: str) -> list[str] | None:
    """What the last <answer> tags hold."""
    tagged = last_group(text, tags(text), is_hedge)
    return [tag.text for tag in tagged] or None


def stated_answer(text: str) -> list[str] | None:
    """What follows the last "answer is" or "Answer:", if that begins with a value and not with more working."""
    stated = statements(text)
    if not stated or stated[-1] is None:
        return None
    spans = last_group(text, [each for each in stated if each], is_hedge)
    return _correction(text, spans[-1], is_stated=True) or _as_meant(text, spans)


def last_group(text: str, spans: Sequence[AnswerSpan], joins: Callable[[str], bool]) -> list[AnswerSpan]:
    """The last span, and each one before it for as long as the text between them joins them."""
    first = len(spans) - 1
    while first > 0 and joins(text[spans[first - 1].end : spans[first].start]):
        first -= 1
    return list(spans[first:])


def shown(answer: Sequence[str]) -> str | None:
    """An answer as it is stored with the rollout."""
    return ", ".join(dict.fromkeys(answer)) or None


def _unmarked_answer(text: str, is_number: bool) -> list[str]:
    stated = stated_answer(text)
    if stated is not None and (not is_number or not stated or any(map(quantities_in, stated))):
        return stated
    numbers = quantities_in(text)
    return _as_meant(text, _last_formulas(text, numbers) or _last_numbers(text, numbers))


def _as_meant(text: str, spans: Sequence[AnswerSpan]) -> list[str]:
    """The spans' texts, without those that the response denies, and with the numbers that it offers beside them."""
    kept = [span for span in spans if not is_denied(text, span.start, span.end)]
    if not kept or is_retracted(text, kept[-1]):
        return []
    own = [f"{span.text}%" if PERCENT.match(text, span.end) else span.text for span in kept]
    return own + alternatives(text, kept[-1])


def _correction(text: str, span: AnswerSpan, *, is_stated: bool = False) -> list[str] | None:
    """The value that later words put in an answer's place: `No, wait, it is 9`, or `Sorry. The answer is 9`."""
    if thought := _BRIEF_CORRECTION.match(text, span.end):
        value = QUANTITY.match(text, thought.end())
        if value and re.match(r"[$*]*(?:\.?\s*$|\.\s)", text[value.end() :]):
            return _as_meant(text, [_span_of(value)]) or None
    cue = None if is_stated else SECOND_THOUGHT.search(text, span.end)
    stated = stated_answer(text[cue.end() :]) if cue else None
    return stated if stated and any(map(quantities_in, stated)) else None


def _last_formulas(text: str, numbers: Sequence[re.Match[str]]) -> list[AnswerSpan]:
    """The formula that the last number is a part of, and those that are listed with it, as in `$x=4$ or $x=9$`."""
    formulas = [AnswerSpan(inside(match), *match.span()) for match in FORMULA.finditer(text)]
    if not formulas or not numbers or not formulas[-1].start <= numbers[-1].start() < formulas[-1].end:
        return []
    last = formulas[-1]
    if PROSE.search(last.text) or QUANTITY.fullmatch(last.text):
        return []
    listed = last_group(text, formulas, lambda gap: gap.strip(", ") in ("", "and", "or") and gap.strip() != "")
    name = last.text.rpartition("=")[0].strip()
    alike = [each for each in listed if each.text.rpartition("=")[0].strip() == name]
    return [each._replace(text=each.text.rpartition("=")[2].strip()) for each in alike]


def _last_numbers(text: str, numbers: Sequence[re.Match[str]]) -> list[AnswerSpan]:
    """The last number if it stands for itself, and those that are listed with it, as in `1, 2 and 3`."""
    if not numbers or is_operand(numbers[-1]):
        return []
    *earlier, last = map(_span_of, numbers)
    if not earlier:
        return [last]
    gap = text[earlier[-1].end : last.start]
    if _CONTRAST.fullmatch(gap) and not is_operand(numbers[-2]):  # "42, not 41"
        return [] if value_of(numbers[-2]) == value_of(numbers[-1]) else [earlier[-1]]
    if _RANGE.fullmatch(gap) and not text[: earlier[-1].start].endswith("from "):
        return []
    listed = [*last_group(text, earlier, lambda gap: bool(_COMMA.fullmatch(gap))), last]
    # In "on day 3, 42 are left" the comma ends a phrase.
    is_series = _COMMA.fullmatch(gap) and (len(listed) > 2 or not re.search(r"\w", text[last.end :]))
    return listed if is_series or _AND.fullmatch(gap) else [last]


def _span_of(quantity: re.Match[str]) -> AnswerSpan:
    return AnswerSpan(quantity[0], *quantity.span())
