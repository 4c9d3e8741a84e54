"""The `gpqa` reward: the answer is one of several choices, named by its letter or its text.

The patterns here read a response as `with_mentions` rewrites it.
"""

import re
from collections.abc import Mapping
from typing import Any

from rollwright.rewards.graders.answers import tagged_answer
from rollwright.rewards.graders.choice_labels import choices_of, label_letter
from rollwright.rewards.graders.choice_mentions import with_mentions
from rollwright.rewards.graders.markup import unwrapped, without_turn_end
from rollwright.rewards.graders.wording import OR, SECOND_THOUGHT, is_denied

_USUAL_LETTERS = "ABCDEFGHIJ"
_ANY = r"(?P<mention>«(?P<letter>.)»)"
_BY_LETTER = r"(?P<mention>«(?P<letter>(?-i:[A-Z?]))»)"
_LEAD_IN = r"(?:[\s(\[⟦]|\b(?:the|an?|option|choice|letter|answer|most|just|[a-z]{2,12}ly)\b){0,12}"
_IS = r"(?:\b(?:is|be)\b:?|[:=])"
_NOT_A_DENIAL = r"(?:(?!\b(?:not|cannot|never|wrong|incorrect|other|choices|options)\b|n't)[^.:\n«])"
_ANSWER = r"\b(?:answer|(?:correct|right|best|final|my|our)\ (?:option|choice|pick|selection|guess|letter|one))\b"
_CHOOSE = r"""choose|chose|select|pick|(?:go|going|went)\ (?:with|for)
    |opt\ for|settle\ on|vote\ for|goes\ to|lean\ towards?|say"""
# From the surest way of choosing to the least sure. The last match of the first that matches counts.
_STATEMENTS = [
    re.compile(pattern, re.IGNORECASE | re.VERBOSE)
    for pattern in (
        rf"⟦(?:answer\ ?{_IS})?{_LEAD_IN}{_ANY}",
        rf"{_ANSWER}(?:{_NOT_A_DENIAL}{{0,30}}?{_IS}|(?:\ -)?(?={_LEAD_IN}«(?-i:[A-Z]))){_LEAD_IN}{_ANY}",
        rf"""{_ANY}[)\]]?\ (?:is|seems|looks|(?:must|would)\ be)
        \ (?:the\ |my\ |our\ )?(?:correct|right|best|answer|pick|choice)\b""",
        rf"""\b(?:{_CHOOSE}|(?:it|that)(?:\ is|'s|\ must\ be|\ has\ to\ be)|corresponds\ to|matches|leaves
        |(?:pick|choice|option|selection)\ ?{_IS}){_LEAD_IN}{_BY_LETTER}""",
    )
]
_MENTION = re.compile(_ANY)
_LINE = re.compile(
    rf"^[-#> ]{{0,8}}{_LEAD_IN}(?:(?=«(?-i:[A-Z]))|(?=«.»\W*$)){_ANY}"
    r"(?:[)\]⟧.! ]*$|[).:,]| [-\u2013\u2014(])",
    re.IGNORECASE,
)
_CONCLUDED = re.compile(
    r"(?:^|[,:(]|\b(?:but|so|thus|hence|therefore|then|is|be|think|believe|guess|option|choice|[a-z]+ly)) ?\(?$",
    re.IGNORECASE,
)
_BESIDE = rf"[)\]⟧]{{0,2}}(?:\ ?(?:[,/&]|,?\ ?and\b)|[\s.,;?(]{{0,4}}{OR})?"
_NEXT_OFFERED = re.compile(
    rf"{_BESIDE}(?!\n){_LEAD_IN}{_ANY}(?![)\]]?\ (?:is|are|was|fails|does)\b|(?<=(?-i:[a-z])»)\ \w)"
    # After a gloss, only the very next choice can be offered, and only by its letter or in a clause of its own.
    rf"|(?:(?!\b(?:because|since|not|than|unlike|neither)\b)[^.\n«]){{0,80}}?"
    rf"(?:\b(?=or){OR}{_LEAD_IN}(?=«(?-i:[A-Z]))|,\ {OR}{_LEAD_IN}(?=«.»(?!\ \w)))«(?P<later>.)»"
    rf"|\ ?{OR}{_LEAD_IN}«(?P<next>.)»",
    re.IGNORECASE | re.VERBOSE,
)
_LAST_OFFERED = re.compile(
    rf"{_ANY}[)\]⟧]{{0,2}}(?:\ ?[/&]|,?\ and|[\s.,;?]{{0,4}}{OR}|(?<=⟧),?)"
    rf"(?:\ (?:it|the\ answer)\ is|\ answer:)?{_LEAD_IN}\Z",
    re.IGNORECASE | re.VERBOSE,
)
_END_OF_A_SENTENCE = re.compile(r"(?<=[.!?])\s|\n")
_END_OF_A_CLAUSE = re.compile(r"[,;:]|\b(?:so|but)\b")
_REASON = re.compile(r"\b(?:because|since)\b|, not\b")
_CLOSING = re.compile(r"\)?(?:[.,!⟧]| ?$| (?:because|since|it is)\b)")
_COMMON_TEXT = re.compile(r".{0,2}|[^a-z]{3}|yes|one|two|all|any", re.IGNORECASE)
"""A choice with such a text also occurs by chance."""
_UNSURE = re.compile(r"\?|\b(?:not|no|never|cannot|unsure|whether|if|or|either)\b|n't", re.IGNORECASE)


def gpqa(answer: str, label: object = None, **columns: Any) -> dict[str, Any]:
    """1 if the response chooses the label's choice, and no other."""
    found = _chosen(without_turn_end(answer), choices_of(columns))
    right = float(found == label_letter(label, columns))
    return {"score": right, "accuracy": right, "extracted": found}


def _chosen(response: str, choices: Mapping[str, str]) -> str | None:
    text = with_mentions(unwrapped(response), choices)
    if not _STATEMENTS[0].search(text) and (tagged := tagged_answer(response)):
        text = with_mentions(" or ".join(map(unwrapped, tagged)), choices)
    choices = choices or dict.fromkeys(_USUAL_LETTERS, "")
    corrections = list(SECOND_THOUGHT.finditer(text))
    mention = _stated(text, corrections[-1].end()) if corrections else None
    mention = mention or _stated(text, 0) or _alone(text) or _concluded(text, choices)
    if mention is None or mention["letter"] == "?" or _is_hedged(mention, choices):
        return None
    return mention["letter"].upper()


def _stated(text: str, start: int) -> re.Match[str] | None:
    """The choice that the text marks, calls the answer, or says that it takes."""
    for statement in _STATEMENTS:
        for match in reversed(list(statement.finditer(text, start))):
            if not _is_denied(match):
                return match
    return None


def _alone(text: str) -> re.Match[str] | None:
    """The choice that begins a line. If several do, they are the choices listed again, unless the last stands bare."""
    lines, position = [], 0
    for line in text.split("\n"):
        if (match := _LINE.match(line)) and not _is_denied(match):
            lines.append((position + match.start("mention"), match["letter"].upper()))
        position += len(line) + 1
    named = [letter for _, letter in lines]
    repeats_one = len(named) > 2 and named[-1] in named[:-1] and len(set(named)) == len(named) - 1
    if len(set(named)) != 1 and not repeats_one:
        return None
    mention = _MENTION.match(text, lines[-1][0])
    assert mention is not None
    rest_of_line = text[mention.end() :].partition("\n")[0]
    return None if re.search(r"«[A-Z]»[).]", rest_of_line.replace(mention[0], "")) else mention


def _concluded(text: str, choices: Mapping[str, str]) -> re.Match[str] | None:
    """The only choice that the text names at all, or else the one that its last sentence arrives at."""
    named = [match for match in _MENTION.finditer(text) if match["letter"].upper() in choices and not _is_denied(match)]
    if not named:
        return None
    last = named[-1]
    letter = last["letter"].upper()
    # These are the two parts of its sentence.
    before = _END_OF_A_SENTENCE.split(text[: last.start()])[-1]
    after = _END_OF_A_SENTENCE.split(text[last.end() :], maxsplit=1)[0]
    if _UNSURE.search(_END_OF_A_CLAUSE.split(before)[-1] + _REASON.split(after)[0]):
        return None
    ends_clause = bool(_CLOSING.match(after))
    if last["letter"] == letter and not (ends_clause and _CONCLUDED.search(before[-30:])):
        return None  # "Take vitamin C."
    others = [match for match in named if match["letter"].upper() != letter]
    if not others:
        return last if ends_clause or after.startswith(" is ") or not _COMMON_TEXT.fullmatch(choices[letter]) else None
    is_last_sentence = not re.search(r"\w", text[last.end() + len(after) :])
    conclusion = re.split(r"\b(?:so|thus|therefore)(?=\W)", before)[-1]
    is_alone = others[-1].end() <= last.start() - len(conclusion)
    # Words lead up to it, or say something of the choice before it. Otherwise it is the end of a list.
    has_words = re.search(r"[a-zA-Z]{2}", before) or re.match(r"\)? (?!or\b|and\b)[a-z]{2}", text[others[-1].end() :])
    return last if ends_clause and is_last_sentence and is_alone and has_words else None


def _is_denied(match: re.Match[str]) -> bool:
    """A denial stands outside the mark, if the mention has one."""
    text, (start, end) = match.string, match.span("mention")
    if text[max(0, start - 1) : start] == "⟦":
        return is_denied(text, start - 1, end + 1)
    if text[max(0, start - 2) : start] == "⟦(":
        return is_denied(text, start - 2, end + 2)
    return is_denied(text, start, end)


def _is_hedged(match: re.Match[str], choices: Mapping[str, str]) -> bool:
    """Whether another choice is offered right before or after this one."""
    text, (start, end) = match.string, match.span("mention")
    others = []
    if after := _NEXT_OFFERED.match(text, end):
        others.append(after["letter"] or after["later"] or after["next"])
    if (before := _LAST_OFFERED.search(text, max(0, start - 80), start)) and not _is_denied(before):
        others.append(before["letter"])
    return any(other.upper() in choices and other.upper() != match["letter"].upper() for other in others)
