"""The `exact` and `f1` rewards, for short answers in words. A label may be a list of answers that are all right."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

from rollwright.core.errors import NoAnswerError
from rollwright.rewards.graders.answers import tagged_answer
from rollwright.rewards.graders.markup import unwrapped, without_turn_end

# A number keeps its sign and its point, or 2.5 would pass for -25. Chinese and Japanese have no spaces to split at.
_WORD = re.compile(r"(?<!\w)-?\d+(?:[.:/]\d+)*(?!\w)|[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_ARTICLES = ("a", "an", "the")
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def exact(answer: str, label: object, *, ignore_case: bool = False) -> dict[str, Any]:
    """1 for the label's text, but for white space at the ends, and for Markdown around all of it."""
    found = _short(answer)
    # The label itself may have what would be taken off, as `*args*` does.
    readings = [answer, *(tagged_answer(answer) or ())[-1:], found] if found is not None else []
    fold = str.casefold if ignore_case else str
    accepted = {fold(_composed(each)) for each in accepted_texts(label)}
    right = float(any(fold(_composed(each)) in accepted for each in readings))
    return {"score": right, "accuracy": right, "extracted": found}


def f1(answer: str, label: object) -> dict[str, Any]:
    """Of the words in common, without letter case, punctuation and English articles, as SQuAD and HotpotQA score."""
    found = _short(answer)
    score = max(_overlap(_words(found or ""), _words(each)) for each in accepted_texts(label))
    return {"score": score, "accuracy": float(score == 1), "extracted": found}


def accepted_texts(label: object) -> list[str]:
    if isinstance(label, dict):  # SQuAD's layout, and that of verl's search data
        label = label.get("text", label.get("target", label))
    listed = list(label) if isinstance(label, list | tuple) else [label]
    if all(isinstance(each, str) and not each.strip() for each in listed):
        raise NoAnswerError("the label is empty")
    if not all(isinstance(each, str | int | float | Decimal) and str(each).strip() for each in listed):
        raise ValueError(f"the label must be text, a number or a list of those, but it is {label!r:.80}")
    return [format(Decimal(str(each)).normalize(), "f") if isinstance(each, float) else str(each) for each in listed]


def _short(answer: str) -> str | None:
    """What the <answer> tags hold, or else all of the answer. It is None for a hedge between several tags."""
    text = without_turn_end(answer)
    offered = {unwrapped(each) for each in tagged_answer(text) or [text]}
    return offered.pop() if len(offered) == 1 else None


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _words(text: str) -> list[str]:
    words: list[str] = []
    for piece in _WORD.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", _composed(text).casefold())):
        is_number = piece[-1].isdecimal() and piece.lstrip("-")[0].isdecimal()
        kept = (each for each in piece if is_number or unicodedata.category(each)[0] not in "PS" or each in "-/")
        words += ["".join(kept)] if is_number else re.findall(r"[^-/]+", "".join(kept))
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _overlap(given: list[str], wanted: list[str]) -> float:
    if given in _VERDICTS or wanted in _VERDICTS:
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))
