"""Tell which settings are secrets, and keep those out of all that is written or shown."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "<secret>"
"""Stands for a credential. It is the same for any value, so a run resumes with a new one."""

_CREDENTIAL = re.compile(
    r"(^|_)(api_?keys?|(access|auth|bearer|hf|hub|private|secret|license|subscription)_?(key|token)s?|secrets?"
    r"|pass(word|wd|phrase)|pwd|auth|authorization|bearer|credentials?|cookies?|signature|sig)(_(id|\d+))?$"
)
_KEY_OR_TOKEN = re.compile(r"(^|_)(keys?|token)(_\d+)?$")
_OF_A_COLUMN_OR_A_MODEL = re.compile(
    r"(score|reward|answer|label|prompt|input|output|image|text|sort|eos|bos|pad|unk|sep|stop|end|start|think\w*)"
    r"_(keys?|token)$"
)
_PLAIN_WORD = re.compile(r"[a-z_.]{1,15}|.*[\s<>#\[\]].*")
"""Under a name such as `key`, this is more likely a column's name or a marker."""
_ISSUED_KEY = re.compile(
    r"\b(sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza|gsk_|xai-|Bearer )(?=\S*\d)[\w.~+/=-]{12,}"
)
_OPAQUE = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,}={0,2}")
_URL = re.compile(r"""\b[a-z][a-z\d+]{1,15}://[^\s'"]+""")
_LOGIN = re.compile(r"(?<=://)(?:[^/:@]*:)?([^/]+)@")
_PARAMETER = re.compile(r"(?<=[?&])([^=&#]+)=(<[^>]*>|[^&#]+)")
_MASK = re.compile(r"<secret>|<hidden_\w+>")

_SHORTEST = 6
"""A shorter secret is masked in the config, and is not looked for in other text, where it would match by chance."""
_PREFIX = 12
"""A message may hold only the beginning of a secret. So many characters of one are enough to know it by."""

_known: dict[str, re.Pattern[str]] = {}


def masked(value: Any, name: str = "") -> Any:
    """A setting as it may be stored. From now on, `scrubbed` knows the secrets that were found in it.

    What is surely a credential becomes `HIDDEN`. What only may be one becomes a short digest, so that it is not shown
    and a change to it is still noticed.
    """
    if isinstance(value, Mapping):
        inherited = name if _is_credential(name) else ""
        return {key: masked(each, inherited or str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked(each, name) for each in value]
    if not isinstance(value, str) or not value or _MASK.fullmatch(value):
        return value
    if _is_credential(name) or (_may_be_credential(name) and not _PLAIN_WORD.fullmatch(value)):
        return _hide(value)
    if _may_be_credential(name):
        return _digest(value)
    if _OPAQUE.fullmatch(value):
        _remember(value)
        return _digest(value)
    value = _URL.sub(lambda url: _masked_url(url[0]), value)
    return _ISSUED_KEY.sub(lambda key: _hide(key[0]), value)


def masked_command(words: Sequence[str]) -> list[str]:
    """A command line as it may be stored: a secret follows its flag, or stands in `NAME=value` or `Header: value`."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        if assignment := re.fullmatch(r"([\w-]+)(=|: )(.+)", word, re.DOTALL):
            name, sign, value = assignment.groups()
            shown.append(name + sign + masked(value, name))
        else:
            follows_flag = before.startswith("-") and "=" not in before and not word.startswith("-")
            shown.append(masked(word, before if follows_flag else ""))
    return shown


def remember(settings: Any, command: Sequence[str] = ()) -> None:
    """Let `scrubbed` know the secrets in these. Each process that may show one must be told."""
    masked(settings)
    masked_command(command)


def remember_variables(*names: str) -> None:
    """Let `scrubbed` know these environment variables' values, and those of any that is named like a credential."""
    for name, value in os.environ.items():
        is_named_so = (_is_credential(name) or _may_be_credential(name)) and name != "PWD"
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
    text = _URL.sub(lambda url: _masked_url(url[0]), text)
    return str(scrubbed(_ISSUED_KEY.sub(HIDDEN, text)))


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
    return bool(_CREDENTIAL.search(_words(name)))


def _may_be_credential(name: str) -> bool:
    return bool(_KEY_OR_TOKEN.search(_words(name))) and not _OF_A_COLUMN_OR_A_MODEL.search(_words(name))


def _masked_url(url: str) -> str:
    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups()
        if _MASK.fullmatch(value):
            return match[0]
        if _is_credential(name) or _may_be_credential(name) or _ISSUED_KEY.match(value):
            return f"{name}={_hide(value)}"
        _remember(value if _OPAQUE.fullmatch(value) else match[0])
        return f"{name}={_digest(value)}"

    url = _LOGIN.sub(lambda login: f"{_hide(login[1])}@", url, count=1)
    return _PARAMETER.sub(parameter, url)


def _hide(secret: str) -> str:
    _remember(secret)
    _remember(secret.rpartition(" ")[2])  # without a scheme, such as `Bearer`
    return HIDDEN


def _digest(value: str) -> str:
    return f"<hidden_{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]}>"


def _remember(secret: str) -> None:
    if len(secret) >= _SHORTEST and secret not in _known and secret != HIDDEN:
        # A whole secret, or else its beginning with whatever is left of the word.
        cut_short = rf"|{re.escape(secret[:_PREFIX])}[\w%+/=-]*" if len(secret) > _PREFIX else ""
        _known[secret] = re.compile(re.escape(secret) + cut_short)
