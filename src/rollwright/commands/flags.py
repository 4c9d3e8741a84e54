"""Give a command a flag for every key of the config. Values stay text here, and the schema checks them."""

import argparse
import json
import typing
from collections.abc import Container, Sequence
from typing import Any, NoReturn

from rollwright.config.reading import explain_unknown
from rollwright.config.schema import SHORT_FORMS, Key, keys
from rollwright.core.errors import InputError
from rollwright.core.section import Section, is_switch

_PREFIX = "setting:"


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_all(self, argv: Sequence[str] | None) -> argparse.Namespace:
        args, rest = self.parse_known_args(argv)
        if flags := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            hint = explain_unknown(flags[0].removeprefix("--").replace("-", "_"))
            raise InputError(f"There is no flag {flags[0]}.{_as_flags(hint)}")
        if rest:
            self.error(f"unexpected argument {rest[0]!r}")
        return args


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [CONFIG] [--model X] [--data X] [--reward X] [--SECTION.KEY X ...]"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file, which flags override")
    add_config_flags(parser)


def add_resume_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--accept-changes", action="store_true", help="resume although settings have changed")
    parser.add_argument("--fresh", action="store_true", help="start afresh; the run in out is moved to out/earlier")


def add_config_flags(parser: argparse.ArgumentParser, only: Container[str] | None = None) -> None:
    groups: dict[str, Any] = {}
    for key in keys():
        if only is not None and key.name not in only:
            continue
        section, _, last = key.name.rpartition(".")
        if section not in groups:
            groups[section] = parser.add_argument_group(section or "run")
        names = [f"--{section}"] if SHORT_FORMS.get(section) == last else []
        default = "" if key.default in (None, [], {}) else f" Default: {json.dumps(key.default)}."
        options = {"dest": _PREFIX + key.name, "default": argparse.SUPPRESS, **_argparse_options(key)}
        groups[section].add_argument(*names, _flag(key.name), help=(key.help + default).replace("%", "%%"), **options)
        if "_" in key.name:  # as the key is spelled in a config
            groups[section].add_argument(f"--{key.name}", help=argparse.SUPPRESS, **options)


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)}


def _argparse_options(key: Key) -> dict[str, Any]:
    kind = typing.get_origin(key.field.annotation) or key.field.annotation
    if is_switch(key.field.annotation):
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    if kind is tuple:
        item = typing.get_args(key.field.annotation)[0]
        if isinstance(item, type) and issubclass(item, Section):
            return {"nargs": "*", "metavar": "X|JSON", "type": _name_or_table}
        return {"nargs": "*", "metavar": "X"}
    return {"type": _json_object, "metavar": "JSON"} if kind is dict else {"metavar": "X"}


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise argparse.ArgumentTypeError("this JSON is nested too deeply") from None
    except ValueError as error:  # the text itself may hold a key, and so is not shown
        raise argparse.ArgumentTypeError(f"this is not JSON such as '{{\"key\": false}}' ({error})") from None


def _name_or_table(text: str) -> Any:
    return _json_object(text) if text.lstrip().startswith("{") else text


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_flags(hint: str) -> str:
    """Spell the keys in a suggestion as flags."""
    names = {key.name for key in keys()} | set(SHORT_FORMS)
    if not hint.endswith("?"):
        return hint
    return " ".join(_flag(word) if word.rstrip("?") in names else word for word in hint.split(" "))
