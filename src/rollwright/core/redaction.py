"""Tell which settings are secrets, and keep those out of all that is written or shown."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "<secret>"
"""Stands for a credential. It is the same for any value, so a run resumes with a new one."""
_MASK = re.compile(r"<secret>|<hidden_\w+>")

# Names, as `_words` spells them.
_CREDENTIAL = re.compile(
    r"(^|_)((api|access|auth|bearer|hf|hub|private|secret|client|license|subscription)_?(key|token|secret)s?"
    r"|pass(word|wd|phrase)|authorization|credentials?|cookies?)(_|$)"
)
_DOUBTFUL = re.compile(r"(^|_)(keys?|token|secrets?|auth|bearer|pwd|sig|signature)(_|$)")
_ABOUT_A_CREDENTIAL = re.compile(r"_(env|var|file|path|name|header|column|ids|limit|length|count|size)$")
_OF_A_COLUMN_OR_A_MODEL = re.compile(
    r"(^|_)(score|reward|answer|label|prompt|input|output|image|text|sort|eos|bos|pad|unk|sep|stop|end|start|think)_"
)

# Values.
_ONE_WORD = re.compile(r"[\w.~+/=:@!$%^&*-]+")
_ISSUED_KEY = re.compile(
    r"\b(sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza|gsk_|xai-|Bearer )(?=\S*\d)[\w.~+/=-]{12,}"
)
_OPAQUE = re.compile(r"(?<![^/])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,}={0,2}(?![^/?])")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<lead>--(?P<flag>[\w-]+)\ +|(?P<name>[\w-]+)["']?\s*[=:]\s*["']?)
        (?P<value>(?:Bearer\ |Basic\ |Token\ )?[^\s"',;&<]+)""",
    re.VERBOSE,
)
_URL = re.compile(r"""(\b[a-z][a-z\d+]{1,15}://[^\s'"]+)""")
_LOGIN = re.compile(r"(?<=://)(?:[^/:@]*:)?([^/]+)@")
_PARAMETER = re.compile(r"(?<=[?&])([^=&#]+)=([^&#]+)")

_SHORTEST = 6
"""A shorter secret is masked in the config, and is not looked for in other text, where it would match by chance."""
_LONG_WORD = 10
_PREFIX = 12
"""A message may hold only the beginning of a secret. So many characters of one are enough to know it by."""

_known: dict[str, re.Pattern[str]] = {}


def masked(value: Any, name: str = "") -> Any:
    """A setting as it may be stored. From now on, `scrubbed` knows the secrets that were found in it.

    What is surely a credential becomes `HIDDEN`. What only may be one becomes a short digest, so that it is not shown
    and a change to it is still noticed.
    """
    if isinstance(value, Mapping):
        inherited = name if _is_credential(name) or _words(name) in ("auth", "secrets") else ""
        return {key: masked(each, inherited or str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked(each, _name_before(value, at) or name) for at, each in enumerate(value)]
    if type(value) is int and _is_credential(name):
        return _hide(str(value))
    if not isinstance(value, str) or not value or _MASK.fullmatch(value):
        return value
    if is_secret(name, value):
        return _hide(value)
    if _OPAQUE.fullmatch(value) or (_is_doubtful(name) and not _OF_A_COLUMN_OR_A_MODEL.search(_words(name))):
        return _digest(value)
    return _masked_text(value)


def is_secret(name: str, value: str) -> bool:
    """Under a name such as `key` or `secret`, a value may also be a column's name or a game's word."""
    if _is_credential(name):
        return True
    if not (_is_doubtful(name) and _ONE_WORD.fullmatch(value)):
        return False
    words, is_no_name = _words(name), bool(re.search(r"[\d-]", value))
    if _OF_A_COLUMN_OR_A_MODEL.search(words):
        return is_no_name and len(value) >= 16
    return len(value) >= (_SHORTEST if is_no_name else _LONG_WORD) and (is_no_name or "_" not in words)


def remember(*settings: Any) -> None:
    """Let `scrubbed` know the secrets in these. Each process that may show one must be told."""
    masked(settings)


def remember_variables(*names: str) -> None:
    """Let `scrubbed` know these environment variables' values, and those of any that is named like a credential."""
    for name, value in os.environ.items():
        is_named_so = _is_credential(name) or _is_doubtful(name)
        if name in names or (is_named_so and len(value) >= _PREFIX and not value.startswith("/")):
            _remember(value)


def scrubbed(value: Any) -> Any:
    """Text, or lists and dicts of it, with a mark in place of each secret that is known."""
    if isinstance(value, str):
        for secret, pattern in list(_known.items()):
            if secret[:_PREFIX] in value:
                value = pattern.sub(HIDDEN, value)
        return value
    if not _known:
        return value
    if isinstance(value, Mapping):
        return {key: scrubbed(each) for key, each in value.items()}
    return type(value)(map(scrubbed, value)) if type(value) in (list, tuple) else value


def known_secrets() -> list[str]:
    """For a process that must take them out of text by itself. The longest come first, as one may hold another."""
    return sorted(_known, key=len, reverse=True)


def without_credentials(text: str) -> str:
    """For text from elsewhere, such as a stored error: with a mark for each key that its form or its URL gives away."""
    return str(scrubbed(_masked_text(text)))


def secret_names(value: Any, name: str = "") -> Iterator[str]:
    """The dotted names, within a masked config, of the settings that hold a credential."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from secret_names(each, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list):
        yield from dict.fromkeys(found for each in value for found in secret_names(each, name))
    elif isinstance(value, str) and HIDDEN in value:
        yield name


def _words(name: str) -> str:
    """`X-Api-Key`, `--api-key` and `apiKey` all end in `api_key`."""
    return re.sub(r"[^a-z\d]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(words := _words(name))) and not _ABOUT_A_CREDENTIAL.search(words)


def _is_doubtful(name: str) -> bool:
    return bool(_DOUBTFUL.search(words := _words(name))) and not _ABOUT_A_CREDENTIAL.search(words)


def _name_before(items: Sequence[Any], at: int) -> str:
    """An item may be named by the one before it: a command's flag, or the first of a header's pair."""
    before = items[at - 1] if at else None
    if not isinstance(before, str) or str(items[at]).startswith("-"):
        return ""
    is_pair = len(items) == 2 and re.fullmatch(r"[\w-]+", before) and _is_credential(before)
    return before if is_pair or re.fullmatch(r"--?[\w-]+", before) else ""


def _masked_text(text: str) -> str:
    """Secrets also stand within text: in a URL, a header, JSON, a connection string or a command line."""

    def assignment(match: re.Match[str]) -> str:
        value = match["value"]
        is_hidden = len(value) >= _SHORTEST and is_secret(match["flag"] or match["name"], value)
        return match["lead"] + (_hide(value) if is_hidden else _ASSIGNMENT.sub(assignment, value[:200]) + value[200:])

    pieces = _URL.split(text)
    pieces[::2] = [_ASSIGNMENT.sub(assignment, piece) for piece in pieces[::2]]
    pieces[1::2] = map(_masked_url, pieces[1::2])
    return _ISSUED_KEY.sub(lambda key: _hide(key[0]), "".join(pieces))


def _masked_url(url: str) -> str:
    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        if _MASK.match(value):
            return match[0]
        if _is_credential(name) or _is_doubtful(name) or (name == "code" and len(value) >= _LONG_WORD):
            return f"{name}={_hide(value)}"
        if _ISSUED_KEY.match(value):
            return f"{name}={_hide(value)}"
        _remember(match[0])
        return f"{name}={_digest(value, is_wary=bool(_OPAQUE.fullmatch(value)))}"

    url = _LOGIN.sub(lambda login: f"{_hide(login[1])}@", url, count=1)
    return _OPAQUE.sub(lambda part: _digest(part[0]), _PARAMETER.sub(parameter, url))


def _hide(secret: str) -> str:
    _remember(secret)
    _remember(secret.rpartition(" ")[2])  # without a scheme, such as `Bearer`
    return HIDDEN


def _digest(value: str, *, is_wary: bool = True) -> str:
    """With `is_wary`, a value that is long enough to be a key is also taken out of other text."""
    if is_wary and len(value) >= _LONG_WORD and _ONE_WORD.fullmatch(value):
        _remember(value)
    return f"<hidden_{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]}>"


def _remember(secret: str) -> None:
    if len(secret) >= _SHORTEST and secret not in _known and secret != HIDDEN:
        # A whole secret, or else its beginning with whatever is left of the word.
        cut_short = rf"|{re.escape(secret[:_PREFIX])}[\w%+/=-]*" if len(secret) > _PREFIX else ""
        _known[secret] = re.compile(re.escape(secret) + cut_short)
