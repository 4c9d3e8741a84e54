"""Make one checked config of a TOML file and overrides, or one clear message of what is wrong with them."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollwright.agents.config import has_prefix
from rollwright.algorithms.config import PRESETS
from rollwright.config.identity import restore_defaults, stored_form
from rollwright.config.other_frameworks import explain_foreign
from rollwright.config.paths import anchor, expanded
from rollwright.config.schema import SHORT_FORMS, Config, keys, sections
from rollwright.core.errors import InputError, suggest
from rollwright.core.redaction import masked, remember_variables, without_credentials
from rollwright.core.section import Section, given, problem_in
from rollwright.core.text_files import read_text
from rollwright.data.columns import is_too_deep
from rollwright.data.config import VERIFIERS_PREFIX
from rollwright.learner.config import LORA_LR

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None
Flat = dict[str, Any]
"""Settings by their dotted names."""

S = TypeVar("S", bound=Section)

DEFAULT_RANK = 16
_SUPERVISED_LORA_LR = 2e-4
_MAX_DEPTH = 50
_ONLY_FOR_RL = re.compile(
    r"(algorithm|correction|batches)\.(?!preset)"
    r"|rollout\.(samples_per_prompt|temperature|oversample|partial|max_\w*staleness|tail_|filter|sync_interval)"
    r"|rollout\.(screen_samples|skip_epochs|synchronous_steps)"
)
"""Supervised training passes over these keys, so that it can take the config of the run that it is a start for."""
_ALTERNATIVES = (
    ("steps", "epochs"),
    ("batches.sample_only", "batches.replay"),
    ("data.path", "data.sources"),
    ("reward.name", "reward.parts"),
    ("eval.data", "eval.sets", "eval.holdout"),
)
_REQUIRED = (("model.name",), ("data.path", "data.sources"))
"""A config must set one key of each tuple."""
_REQUIRED_FOR_RL = (
    *_REQUIRED,
    ("reward.name", "reward.parts", "reward.by_source", "algorithm.teacher", "agent.name", "agent.environment"),
)


def read_config(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """Paths in a file are relative to its folder, and all others to the current one. The result's are absolute."""
    home = Path.cwd()
    if isinstance(source, str | os.PathLike):
        home, source = expanded(source).absolute().parent, _read_toml(expanded(source))
    elif not isinstance(source, Config | Mapping | None):
        raise InputError(f"A config must be a TOML file's path, a dict or a Config, not a {type(source).__name__}.")
    settings = _anchor(flatten(source or {}), home)
    changes = _anchor(flatten(overrides), Path.cwd())
    if changes.get("algorithm.preset") == "sft" and "data.path" in changes:
        settings |= _shared_by_sources(settings)
    for alternatives in _ALTERNATIVES:  # --epochs on the command line overrules steps in the file
        if any(key in changes for key in alternatives):
            settings = {key: value for key, value in settings.items() if key not in alternatives}
    config = _validate(_with_defaults(settings | changes))
    if config.lora.rank is not None:
        restore_defaults(config, {"optim.lr": LORA_LR})
    if config.is_supervised and not config.has_engine:
        config = config.model_copy(update={"engine": config.in_one_process().engine})
    stored_form(config)  # from here on, its secrets are known
    return config if config.out else config.model_copy(update={"out": home / "runs" / _run_name(config)})


def read_section(kind: type[S], settings: Flat) -> S:
    """Read one section, for a command that needs no whole config. The settings of other sections are ignored."""
    (section,) = (name for name, each in sections().items() if each is kind)
    own = {
        key.removeprefix(f"{section}."): value
        for key, value in _with_defaults(_anchor(settings, Path.cwd())).items()
        if key.startswith(f"{section}.")
    }
    try:
        return kind.model_validate(own)
    except ValidationError as error:
        raise InputError("\n".join(_explain(each, section) for each in error.errors())) from None


def explain_unknown(name: str) -> str:
    """Return a sentence that names the nearest real key, also when the right word stands in the wrong section."""
    known = [key.name for key in keys()]
    section, _, last = name.rpartition(".")
    if elsewhere := [key for key in known if key.rpartition(".")[2] == last.replace("-", "_")]:
        return f" Did you mean {' or '.join(elsewhere)}?"
    if foreign := explain_foreign(last.replace("-", "_")):
        return foreign
    if section and section not in sections():
        return suggest(name, known) or f" The sections are {', '.join(sections())}."
    # By the last word, since a shared section would make any two keys look alike.
    candidates = [key for key in (*known, *sections()) if key.startswith(f"{section}.") or not section]
    by_word = {key.rpartition(".")[2]: key for key in reversed(candidates)}
    nearest = difflib.get_close_matches(last, by_word, n=1, cutoff=0.75)
    return f" Did you mean {by_word[nearest[0]]}?" if nearest else " Rollwright has no such setting."


def _read_toml(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):  # noqa: PTH110
        hint = "" if path.suffix == ".toml" else " If that is a model, put --model before it."
        raise InputError(f"The config file {path} does not exist.{hint}")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = " It holds no-break spaces, which TOML does not take for spaces." if "\xa0" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {_MAX_DEPTH} deep, which is the limit.") from None


def flatten(settings: Config | Mapping[str, Any]) -> Flat:
    """Return the settings that were given, by their dotted names, with each short form written out."""
    flat: Flat = {}
    for name, value in given(settings).items():
        # A DatasetDict is a Mapping too, and is meant as data.
        if isinstance(value, Section) or (isinstance(value, Mapping) and not hasattr(value, "column_names")):
            if name in sections() or ("." not in name and value):
                flat |= {f"{name}.{key}": each for key, each in given(value).items()}
                if name in ("lora", "cluster") and isinstance(value, Mapping) and not value:
                    flat["lora.alpha" if name == "lora" else "cluster.address"] = None  # the bare heading turns it on
                continue
        elif name == "reward" and isinstance(value, list | tuple):
            name = "reward.parts"
        elif name in sections() and name not in SHORT_FORMS:
            raise InputError(f"{name} is a section, so it takes keys and not the value {value!r:.80}.")
        flat[f"{name}.{SHORT_FORMS[name]}" if name in SHORT_FORMS else name] = value
    return flat


def _with_defaults(settings: Flat) -> Flat:
    """Add the defaults that depend on other settings."""
    known, is_supervised = {key.name for key in keys()}, settings.get("algorithm.preset") == "sft"
    if is_supervised:
        settings = {
            name: value for name, value in settings.items() if name not in known or not _ONLY_FOR_RL.match(name)
        }
    source = settings.get("data.path")
    agents = filter(None, (settings.get(f"agent.{kind}") for kind in ("name", "command", "environment")))
    if has_prefix(source, VERIFIERS_PREFIX) and not is_supervised and all(each == source for each in agents):
        settings = {"agent.environment": source, "agent.options": settings.get("data.task_options", {})} | settings
    wants_lora = settings.get("model.quantize") or any(name.startswith("lora.") for name in settings)
    if wants_lora and settings.get("lora.rank", DEFAULT_RANK) is not None:
        settings = {"lora.rank": DEFAULT_RANK} | ({"optim.lr": _SUPERVISED_LORA_LR} if is_supervised else {}) | settings
    if settings.get("cluster.learners", 1) in (None, 0, "0"):  # this turns the whole section off
        settings = {name: value for name, value in settings.items() if name not in known or "cluster." not in name}
    elif any(name.startswith("cluster.") for name in settings):
        settings = {"cluster.learners": 1} | settings
    return PRESETS.get(str(settings.get("algorithm.preset")), {}) | settings


def _shared_by_sources(settings: Flat) -> Flat:
    """A warm start on other rows is prompted as all the sources of the run are."""
    sources, shared = settings.get("data.sources"), {}
    if not isinstance(sources, list) or not sources:
        return {}
    for key in ("system_prompt", "template"):
        first, *others = (each.get(key) for each in sources)
        if first is not None and all(each == first for each in others):
            shared[f"data.{key}"] = first
    return shared


def _anchor(settings: Flat, home: Path) -> Flat:
    remember_variables()
    for key, value in settings.items():
        if key not in ("data.path", "eval.data") and is_too_deep(value, _MAX_DEPTH):
            raise InputError(f"{key} is nested more than {_MAX_DEPTH} deep, which is the limit.")
    return {key: anchor(key, value, home) for key, value in settings.items()}


def _validate(settings: Flat) -> Config:
    known = {key.name for key in keys()}
    if unknown := [name for name in settings if name not in known]:
        raise InputError("\n".join(f"The config has no key {name!r}.{explain_unknown(name)}" for name in unknown))
    nested: dict[str, Any] = {name: {} for name in sections()}
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        (nested[section] if section else nested)[key] = value
    problems = [
        f"{ways[0]} is not set. Give it in the config, or with --{ways[0].partition('.')[0]}."
        for ways in (_REQUIRED if settings.get("algorithm.preset") == "sft" else _REQUIRED_FOR_RL)
        if all(settings.get(key) is None or (key != ways[0] and not settings[key]) for key in ways)
    ]
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        problems += [
            _explain(each) for each in error.errors() if each["loc"] != ("model", "name") or each["type"] != "missing"
        ]
    if problems:
        raise InputError("\n".join(problems))
    return config


def _explain(error: ErrorDetails, section: str = "") -> str:
    inner = "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in error["loc"])
    name = (section + inner).lstrip(".")
    if error["type"] == "extra_forbidden":
        hint = " A source's reward goes in reward.by_source, under the source's name."
        return f"The config has no key {name!r}.{hint if name.endswith('.reward') else ''}"
    if error["type"] == "missing":
        return f"{name} is not set."
    problem = "should be a list" if error["type"] == "tuple_type" else problem_in(error)
    if not name or name in sections():
        return f"In the config, {problem}."
    found = without_credentials(repr(masked(error["input"])))
    return f"{name} is {found:.80}: {'it ' if problem.startswith('should') else ''}{problem}."


def _run_name(config: Config) -> str:
    source = config.data.path
    data = source.stem if isinstance(source, Path) else "data"
    if isinstance(source, str):
        data = re.split("[/:]", source)[-1]
    return f"{Path(config.model.name).name}-{data.replace('*', '')}{'-sft' * config.is_supervised}"
