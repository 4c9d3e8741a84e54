"""Make one checked config of a TOML file and overrides, or one clear message of what is wrong with them."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollwright.config.schema import FUNCTION_KEYS, SHORT_FORMS, Config, keys, sections
from rollwright.errors import InputError, suggest
from rollwright.section import Section

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
Flat = dict[str, Any]
"""Settings by their dotted names."""

_PATHS = ("out", "data.path", "data.media_root", "eval.data")
_RIVALS = (("steps", "epochs"), ("eval.data", "eval.holdout"))


def read_config(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """Paths in a file are relative to its folder, and all others to the current one. The result's are absolute."""
    home = Path.cwd()
    if isinstance(source, str | os.PathLike):
        home, source = Path(source).expanduser().absolute().parent, _read_toml(Path(source).expanduser())
    elif not isinstance(source, Config | Mapping | None):
        raise InputError(f"A config must be a TOML file's path, a dict or a Config, not a {type(source).__name__}.")
    settings, changes = _anchor(_flatten(source or {}), home), _anchor(_flatten(overrides), Path.cwd())
    for rivals in _RIVALS:  # --epochs on the command line overrules steps in the file
        if any(key in changes for key in rivals):
            settings = {key: value for key, value in settings.items() if key not in rivals}
    config = _validate(_with_lora_defaults(settings | changes))
    return config if config.out else config.model_copy(update={"out": home / "runs" / _run_name(config)})


def explain_unknown(name: str) -> str:
    """A sentence that names the nearest real key, also when the right word stands in the wrong section."""
    known = [key.name for key in keys()]
    section, _, last = name.rpartition(".")
    if elsewhere := [key for key in known if key.rpartition(".")[2] == last.replace("-", "_")]:
        return f" Did you mean {' or '.join(elsewhere)}?"
    if section and section not in sections():
        return suggest(name, known) or f" The sections are {', '.join(sections())}."
    nearest = {"learning_rate": "optim.lr", "max_steps": "steps", "max_tokens": "rollout.max_new_tokens"}.get(last)
    return f" Did you mean {nearest}?" if nearest else suggest(name, [*known, *sections()])


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"The config file {path} does not exist.") from None
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _flatten(settings: Config | Mapping[str, Any]) -> Flat:
    flat: Flat = {}
    for name, value in _given(settings).items():
        # A DatasetDict is a Mapping too, and is meant as data.
        if isinstance(value, Section) or (isinstance(value, Mapping) and not hasattr(value, "column_names")):
            if name in sections() or ("." not in name and value):
                flat |= {f"{name}.{key}": each for key, each in _given(value).items()}
                if name == "lora" and isinstance(value, Mapping) and not value:
                    flat["lora.alpha"] = None  # the bare heading turns LoRA on
                continue
        elif name in sections() and name not in SHORT_FORMS:
            raise InputError(f"{name} is a section, so it takes keys and not the value {value!r:.80}.")
        flat[f"{name}.{SHORT_FORMS[name]}" if name in SHORT_FORMS else name] = value
    return flat


def _given(settings: Section | Mapping[str, Any]) -> dict[str, Any]:
    """Without the defaults that a section filled in, since some depend on other settings."""
    if isinstance(settings, Section):
        return {name: value for name, value in settings if name in settings.model_fields_set}
    return dict(settings)


def _with_lora_defaults(settings: Flat) -> Flat:
    if any(name.startswith("lora.") for name in settings) and settings.get("lora.rank", 16) is not None:
        return {"lora.rank": 16, "optim.lr": 1e-5} | settings
    return settings


def _anchor(settings: Flat, home: Path) -> Flat:
    def absolute(path: str | os.PathLike[str]) -> str:
        return os.path.normpath(home / Path(path).expanduser())

    paths = {key: os.fspath(value) for key, value in settings.items() if isinstance(value, str | os.PathLike) and value}
    anchored: Flat = {key: absolute(paths[key]) for key in _PATHS if key in paths}
    if "model.name" in paths:
        folder = absolute(paths["model.name"])
        anchored["model.name"] = folder if os.path.isdir(folder) else paths["model.name"]  # noqa: PTH112
    for key in FUNCTION_KEYS:
        if match := re.fullmatch(r"(.+\.py):(\w+)", paths.get(key, "")):
            anchored[key] = f"{absolute(match[1])}:{match[2]}"
    return settings | anchored


def _validate(settings: Flat) -> Config:
    known = {key.name for key in keys()}
    if unknown := [name for name in settings if name not in known]:
        raise InputError("\n".join(f"The config has no key {name!r}.{explain_unknown(name)}" for name in unknown))
    nested: dict[str, Any] = {name: {} for name in sections()}
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        (nested[section] if section else nested)[key] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def _explain(error: ErrorDetails) -> str:
    name = ".".join(part for part in error["loc"] if isinstance(part, str))
    section = name.partition(".")[0]
    if error["type"] == "missing" and section in SHORT_FORMS:
        return f"{name} is not set. Give it in the config, or with --{section}."
    if error["type"] == "missing":
        return f"{name} is {error['input']!r:.80}: it needs more values."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("a valid tuple", "a list")
    if not name or name in sections():
        return f"In the config, {problem}."
    return f"{name} is {error['input']!r:.80}: {'it ' if problem.startswith('should') else ''}{problem}."


def _run_name(config: Config) -> str:
    data = config.data.path.stem if isinstance(config.data.path, Path) else "data"
    return f"{Path(config.model.name).name}-{data}"
