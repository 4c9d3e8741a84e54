"""Rewrite a response so that every way of naming a choice looks the same.

A choice that is named by its letter becomes `«B»`, one that is named by its text `«b»`, and a letter with the text of
another choice `«?»`. A mark around an answer becomes `⟦…⟧`. Markdown and LaTeX are taken off.
"""

import re
from collections.abc import Mapping

from rollwright.rewards.graders.marks import boxes, hash_marks

_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|[()\[\]])|</?[bi]>|[*_`$\"“”«»{}]")
_CHINESE = (
    (r"答案(?:[是为选] ?[:\uff1a]?|[:\uff1a])", " answer: "),
    (r"或者?", " or "),
    (r"[\uff0c\u3001]", ", "),
    (r"\u3002", ". "),
)
"""Multilingual models often close in Chinese. These are its words and signs for stating a choice, or several."""
_MARKED_UP_LETTER = re.compile(r"(?<![\w^])(?:[*`{⟦]([A-Za-z])[*`}⟧]|[$\"']([A-Z])[$\"'])(?!\w)")
_AFTER_A_LETTER = "is|because|since|as|or|and|given|based|which|with|due|seems|fits|looks|over|but|not|instead|rather"
# "A" and "I" are words too, so before another word they count only if that word cannot follow them as such.
_LETTER = rf"""(?<![\w'\\^°-])(?<![a-z\d]/)(?:
    [B-HJ-Z]
    | [AI] (?![\ -]?(?!(?:{_AFTER_A_LETTER})\b)[a-z]) (?!-[a-z])
    | A (?=\ (?:must|would|should|has|was|then|here)\b)
    | (?<=\()[a-z](?=\)) | (?<=ption\ )[Ab-j] | (?<=hoice\ )[Ab-j]
    | (?<![.(])[a-z](?=[).⟧]*\ ?$) | ^[a-j](?=[).]\ )
)(?![\w'\u2019^+]|\.[a-z]\.)"""
_NEXT_TO = r"[)\]]?[ .:,=\-\u2013\u2014]{0,3}(?:\(|i\.e\.,? )?"
_LETTER_AND_TEXT = re.compile(rf"«([A-Z])»{_NEXT_TO}«([a-z])»(?P<ends>\)?(?=[.⟧]| ?$))?", re.MULTILINE)
_TEXT_AND_LETTER = re.compile(r"«([a-z])»,? ?\(?(?:(?:option|choice) )?«([A-Z])»\)?")


def with_mentions(response: str, choices: Mapping[str, str]) -> str:
    """The response in the form that this module describes."""
    text = _MARKED_UP_LETTER.sub(_bracketed, _with_marks(response))
    text = _with_texts(_without_markup(text), choices)
    text = re.sub(rf"«.»|(?P<letter>{_LETTER})", _letter_mention, text, flags=re.VERBOSE | re.MULTILINE)
    text = _LETTER_AND_TEXT.sub(_joined, text)
    return _TEXT_AND_LETTER.sub(lambda match: f"«{match[2]}»" if match[1].upper() == match[2] else match[0], text)


def _with_marks(text: str) -> str:
    marks = boxes(text) or [mark for mark in hash_marks(text)[-1:] if "\n" not in text[mark.end :].strip()]
    pieces, position = [], 0
    for mark in marks:
        pieces += [text[position : mark.start], f"⟦{mark.text}⟧"]
        position = mark.end
    return "".join([*pieces, text[position:]])


def _bracketed(match: re.Match[str]) -> str:
    """A letter in bold, in ticks or alone in a mark is no word, whatever follows it."""
    return f"{match[0][0]}({match[1] or match[2]}){match[0][-1]}".replace("'", "")


def _without_markup(text: str) -> str:
    for chinese, english in _CHINESE:
        text = re.sub(chinese, english, text)
    return re.sub(r"(?:[^\S\n]|\\[ ,;]|~)+", " ", _MARKUP.sub("", text))


def _with_texts(text: str, choices: Mapping[str, str]) -> str:
    """A choice that is one letter, as a blood group is, cannot be told from a letter, and is known by its own alone."""
    plain = {letter: " ".join(_without_markup(choice).split()).removesuffix(".") for letter, choice in choices.items()}
    texts = {letter: each for letter, each in plain.items() if not re.fullmatch(r"\(?[A-Za-z]?\)?", each)}
    if not texts:
        return text

    def mention(match: re.Match[str]) -> str:
        named = [letter for letter, each in texts.items() if each == match[0]]
        named = named or [letter for letter, each in texts.items() if each.lower() == match[0].lower()]
        return f"«{named[0].lower()}»" if len(named) == 1 else match[0]

    longest_first = "|".join(map(re.escape, sorted(texts.values(), key=len, reverse=True)))
    # The choice 10 is not named by 110, 2.10, -10 or 10 + 1.
    before, after = r"(?<![\w\\^/+-])(?<!\d[.,])", r"(?![\w\\^/]|-\w|[.,]\d| ?[+=] ?\d| [-/x] \d)"
    return re.sub(f"{before}(?:{longest_first}){after}", mention, text, flags=re.IGNORECASE)


def _letter_mention(match: re.Match[str]) -> str:
    return f"«{match[0].upper()}»" if match["letter"] else match[0]


def _joined(match: re.Match[str]) -> str:
    if match[1] == match[2].upper():
        return f"«{match[1]}»"
    return match[0] if match["ends"] is None else "«?»"
