"""Read numbers as people write them: `1,000`, `3 3/4`, `2^10`, `1e3`, `5 million`. None is read in part."""

import re
import unicodedata
from fractions import Fraction

_LONGEST = 300
"""The most characters of a number that is given a value. Exact arithmetic on more is slow."""
_MOST_DIGITS = 2000
"""The most digits of a power that is worked out."""
_SCALES = {
    "hundred": 100,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
_SCALES_OF_MONEY = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_PLAIN_SIGNS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻\N{MINUS SIGN}", "0123456789--")

_DIGITS = r"""(?:
    (?: \d{1,3} (?: (?:(?:,\\!\ ?|\{,\}|,)\d{3})+ | (?:(?:\\,|[\ \u00a0\u2009\u202f])\d{3})+ ) (?!\d) | \d++ )
    (?:\.\d++)?+
    | (?<![\w.])\.\d++
)"""
_SPACE = r"(?:[\ ~\u00a0]|\\[\ ,;])"
_VULGAR = r"[¼-¾⅐-⅞]"
_POWER = r"""(?:
    (?:\ ?\^\ ?|\*\*|\ \*\*\ ) (?: \{\ ?[-+]?\d++\ ?\} | \([-+]?\d++\) | -?\d++(?!\.\d) ) | ⁻?[⁰¹²³⁴-⁹]++
)"""
QUANTITY = re.compile(
    rf"""
    # A minus sign right after a word or a bracket is a hyphen or a subtraction.
    (?P<minus> (?<![\w)])[-\u2212\u2013] | (?<!\d\ )\b(?i:negative|minus)\  )?
    (?P<currency> \\?[$€£] )?
    (?: (?P<whole>\d++) (?: (?:\ and\ |{_SPACE}*+)(?=\\[dt]?frac|{_VULGAR}) | (?:\ and\ |{_SPACE}++)(?=\d++/\d) ) )?
    (?:
        \\[dt]?frac\ ? (?P<numerator> \{{\ ?-?{_DIGITS}\ ?\}} | \d ) \ ? (?P<denominator> \{{\ ?{_DIGITS}\ ?\}} | \d )
        | (?P<vulgar> {_VULGAR} )
        | (?P<digits> {_DIGITS} ) (?:
            \ ?/\ ? (?P<divisor> {_DIGITS} )
            | (?P<power_of_ten> [eE][-+\u2212]?\d++ | \ ?(?:[x*·\u00d7]|\\times|\\cdot)\ ?10{_POWER} )
            | (?P<power> {_POWER} )
        )?
    )
    (?P<half> \ and\ a\ half\b )?
    (?(currency) (?P<abbreviation> (?i:bn|[kmb])\b )? )
    (?P<scales> (?:
        [-*$]{{0,2}} {_SPACE}*+ (?P<text>\\(?:text|mbox|mathrm)\{{\ ?)? (?i:{"|".join(_SCALES)})s?\b (?(text)\}}?)
    ){{0,3}} )
    """,
    re.VERBOSE | re.ASCII,
)
SCALE_WORD = re.compile(r"\b(?:hundred|thousand|[a-z]{1,8}illion|squared|cubed|factorial)", re.IGNORECASE)
"""Words after a number that change its value, as a unit does not."""
_ORDINAL = r"(?:third|fourth|fifth|tenth|hundredth|thousandth|[a-z]{2,8}illionth)"
DENOMINATOR = rf"(?:halves|{_ORDINAL}s|(?<=\b1\ ){_ORDINAL}|{_ORDINAL}(?![\ -](?!of\b)[a-z]))\b"
"""A pattern for the word that makes a fraction of `2 thirds`. That of `12 third graders` belongs to its noun."""
PERCENT = re.compile(r" ?(?:\\?%|percent\b)")
POWER_OF_A_UNIT = re.compile(r"(?:(?<=[a-z]{2})|(?<=[ {]m)|(?<=[a-z]\}))\^\{?[23]\}?(?!\d)|\^\{?\\circ\}?")

_QUANTITY_OR_UNIT = re.compile(rf"(?-x:(?P<unit>{POWER_OF_A_UNIT.pattern}))|{QUANTITY.pattern}", QUANTITY.flags)
_POSSIBLE_START = re.compile(r"[-\u2212\u2013\\$€£0-9.¼-¾⅐-⅞^nNmM](?:(?<![nNmM])|(?i:egative|inus) )")
"""Either can begin only here. Finding these places is ten times as fast as trying the whole pattern everywhere."""
_OPERATOR_BEFORE = re.compile(
    r"""(?:
        [\^√≤≥≠±] | \w_ | \}\{ | [\w)]\ ?/ | (?:\w\ |\b[a-z])[<>]=?
        | \\(?:sqrt(?:\[\d\])?|pm|[lg]eq?|neq?|times|cdot|div)
        | [\d)]\ ?[+*·÷\u00d7] | \d\ ?x | \d\ - | \d[:,\u2013]\Z
        | \d\ (?:times|plus|minus|divided\ by|multiplied\ by|out\ of|to\ the)
        | \b(?:sqrt|log|ln|sin|cos|tan|twice|than|(?:root|half|power)\ of)
        | (?:[\d%}¼-¾]|percent|(?:third|quarter|fourth|fifth|tenth)s?)\$?\ of
        | \b(?:is|be)\ (?:over|under|above|below)
        | (?:\banswer(?:\ is|:)|\{|\A)\ ?(?:at\ least|at\ most|up\ to)
    ) [\ ({$\\]* \Z""",
    re.VERBOSE | re.IGNORECASE,
)
_OPERATOR_AFTER = re.compile(
    rf"""[kynKMB]\b | \ ?(?:bn|mn|mil)\b | \^(?!\{{?\\circ) | \)\^ | \ ?(?:\\?(?:pi|sqrt)\b|[π√]|\\d?frac)
    | x\b (?!\ (?:[a-z]{{3,}}er|more|less|as)\b)  # "3x faster" has no unknown
    | /(?![dghlms])[a-z]\b  # nor has "15/h"
    | \ ?(?:[-+*/·÷\u00d7]|\\times|\\cdot|\\div)[\ ($]*\d
    | \ (?:squared|cubed|factorial|{DENOMINATOR})\b
    | (?:\ [a-z]+)?\ or\ (?:more|less|fewer|higher|lower|greater|above|below)\b
    """,
    re.VERBOSE,
)


def quantities_in(text: str, start: int = 0, end: int | None = None) -> list[re.Match[str]]:
    """The numbers of a text, in order. The 2 of `cm^2` is not one."""
    found, end = [], len(text) if end is None else end
    while place := _POSSIBLE_START.search(text, start, end):
        match = _QUANTITY_OR_UNIT.match(text, place.start(), end)
        start = match.end() if match else place.start() + 1
        if match and not match["unit"]:
            found.append(match)
    return found


def is_operand(quantity: re.Match[str]) -> bool:
    """Whether the number is only a part of what is said, as 16 is of `sqrt(16)`, `2 + 16` and `more than 16`."""
    text, start = quantity.string, quantity.start()
    if quantity["divisor"] and re.fullmatch(r"\d-", text[max(0, start - 2) : start]):  # 3-3/4 is a sum or a difference
        return True
    return bool(_OPERATOR_BEFORE.search(text, max(0, start - 30), start) or _OPERATOR_AFTER.match(text, quantity.end()))


def value_of(quantity: re.Match[str]) -> Fraction | None:
    """The exact value, or None for a division by zero and for a number that is too large to work out."""
    if len(quantity[0]) > _LONGEST:
        return None
    try:
        value = _magnitude(quantity)
    except ArithmeticError:
        return None
    if quantity["whole"]:
        value += int(quantity["whole"])
    if quantity["half"]:
        value += Fraction(1, 2)
    if quantity["abbreviation"]:
        value *= _SCALES_OF_MONEY[quantity["abbreviation"].lower()]
    for word in re.findall("|".join(_SCALES), quantity["scales"].lower()):
        value *= _SCALES[word]
    return -value if quantity["minus"] else value


def read_quantity(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    quantity = QUANTITY.fullmatch(text)
    return value_of(quantity) if quantity else None


def _magnitude(quantity: re.Match[str]) -> Fraction:
    if quantity["vulgar"]:
        return Fraction(unicodedata.numeric(quantity["vulgar"])).limit_denominator(10)
    if quantity["numerator"]:
        return _decimal(quantity["numerator"]) / _decimal(quantity["denominator"])
    value = _decimal(quantity["digits"])
    if quantity["divisor"]:
        return value / _decimal(quantity["divisor"])
    if quantity["power_of_ten"]:
        return value * _raised(Fraction(10), quantity["power_of_ten"])
    return _raised(value, quantity["power"]) if quantity["power"] else value


def _decimal(written: str) -> Fraction:
    return Fraction(re.sub(r"[^-\d.]", "", written))


def _raised(base: Fraction, written: str) -> Fraction:
    """The base to the power with which the written text ends."""
    plain = re.sub(r"(?<=10)(?=[⁰¹²³⁴-⁹])", "^", written).translate(_PLAIN_SIGNS)
    exponent = int(re.findall(r"-?\d+", plain)[-1])
    if abs(exponent) * len(str(base)) > _MOST_DIGITS:
        raise OverflowError
    return base**exponent
