"""Read the answer out of a row's label, which may be a number, an expression or a worked solution."""

import re
from decimal import Decimal

from rollwright.core.errors import NoAnswerError
from rollwright.rewards.graders.answers import last_marks, stated_answer, tagged_answer
from rollwright.rewards.graders.markup import without_turn_end

_NO_ANSWER = ("proof", "notfound")
"""What NuminaMath has as the answer of a problem that has none."""
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|begin|end) ?\{[^{}]*\}")
_WORD = re.compile(
    r"""(?<!\S)(?<![-+*/=]\ ) (?!(?:and|or|sin|cos|tan|log|ln|sqrt|pi|mod)\b) [a-zA-Z]{2,}+ (?![^\s,.:;!?]|\ [-+*/])
    | [\u3400-\u9fff]{2}""",
    re.VERBOSE,
)
_WORKING = re.compile(
    r"""[.!?]\s+\S | \u3002 | \b(?:so|thus|hence|therefore|we|because|since|answer)\b
    | \b(?:is|are|equals):?\ \$?-?[\d.]+\$?\.?$""",
    re.VERBOSE | re.IGNORECASE,
)
_MOST_WORDS = 25
"""An answer in words, such as "all odd primes", is no longer than this."""
_MOST_READ = 50_000
"""How many characters at the end of a label are read. A longer one must mark or state its answer within them."""


def label_answer(label: object) -> list[str]:
    """The label's answer, or its parts if it is a list of boxes. A worked solution must mark or state it."""
    if not isinstance(label, str):
        if isinstance(label, bool) or not isinstance(label, int | float | Decimal) or not Decimal(label).is_finite():
            raise ValueError(f"the label must be text or a number, but it is {label!r:.80}")
        return [format(Decimal(str(label)), "f")]
    label = label.strip()
    is_cut = len(label) > _MOST_READ
    last = label.rpartition("#### ")[2]
    if not is_cut and last.isdecimal():  # as in GSM8K; a run may check millions as it starts
        return [last]
    text = without_turn_end(label[-_MOST_READ:]).strip()
    if not text:
        raise NoAnswerError("the label is empty")
    if marks := last_marks(text):
        return [mark.text for mark in marks]
    stated = tagged_answer(text) or stated_answer(text)
    if stated and all(map(_is_value, stated)):
        return stated
    if is_cut or text.lower() in _NO_ANSWER or "\\boxed" in text or _is_worked_solution(text):
        raise NoAnswerError(
            f"the label marks no final answer: {text!r:.80}. Put the answer in \\boxed{{}}, name the column that "
            "has it with data.label_key, or leave out the row if it is a proof"
        )
    return [text]


def _is_value(text: str) -> bool:
    """A proof may well say "the answer is unique", and that is no value."""
    return text.lower() in ("yes", "no", "true", "false") or bool(text and not _words(text))


def _is_worked_solution(text: str) -> bool:
    """Whether the text reasons its way to an answer. A phrase such as "no solution" is an answer itself."""
    count, plain = len(_words(text)), _LATEX_TEXT.sub("", text)
    is_sentence = count >= 3 and plain.endswith(".") and bool(re.search(r"\d", plain))
    reasons = count >= (1 if "=" in plain else 3) and bool(_WORKING.search(plain))
    return count > _MOST_WORDS or is_sentence or reasons


def _words(text: str) -> list[str]:
    outside_formulas = re.sub(r"\$[^$]*\$", " ", _LATEX_TEXT.sub(" ", text))
    return _WORD.findall(outside_formulas)
