"""What stands around an answer and is no part of it: Markdown, quotes, and the text of tokens that end a turn."""

import re

TURN_END = (
    r"<[|\N{FULLWIDTH VERTICAL LINE}][^<>\s]{1,40}>"
    r"|</s>|<(?:eos|pad|end_of_turn|turn\||seed:eos)>|\[(?:EOS|\|endofturn\|)\]"
)
MARKUP = r"(?:[\s*_`$\"\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]|\\[()\[\]$,; ])"
"""A pattern for white space, or for one sign of emphasis, code, quotation or math mode."""

_TURN_ENDS = re.compile(rf"(?:(?:{TURN_END})\s*)+")
_EXCLAMATION = re.compile(r"!(?<=\d!)!*+(?=[*_]*+(?:[ \t\r]*+$| [A-Z]))", re.MULTILINE)
_WRAPPED = re.compile(
    r"```\w*[ \t\r]*\n(?P<block>.+)```|(?P<sign>`{1,3}+|\*{1,3}+)(?P<line>[^`*]+)(?P=sign)", re.DOTALL
)


def without_turn_end(text: str) -> str:
    """The text without the end-of-turn tokens at its end, which a server or a log of responses may have left there."""
    runs = list(_TURN_ENDS.finditer(text)) if text.rstrip().endswith((">", "]")) else []
    return text[: runs[-1].start()].rstrip() if runs and runs[-1].end() == len(text) else text


def without_exclamations(text: str) -> str:
    """The text with a full stop where a sentence ends in a number and `!`. A factorial in a box or a formula stays."""
    return _EXCLAMATION.sub(".", text)


def unwrapped(text: str) -> str:
    """The text inside a code fence, code ticks or asterisks, where those enclose all of it."""
    text = text.strip()
    if text.startswith("**`") and text.endswith("`**"):
        text = text[2:-2]
    wrapped = _WRAPPED.fullmatch(text)
    return (wrapped["block"] or wrapped["line"]).strip() if wrapped else text
