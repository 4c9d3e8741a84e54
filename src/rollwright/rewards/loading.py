"""From a reward's name to its function."""

import functools
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError

from rollwright.core.errors import InputError, suggest
from rollwright.rewards.builtins import BUILTINS
from rollwright.rewards.slime import stand_in_for_slime
from rollwright.runtime.plugins import Parameters, load_plugin


def load_function(name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """A built-in comes with its `options` set. A user's function is given them with each call."""
    if name in BUILTINS:
        builtin = load_plugin(f"rollwright.rewards.graders.{BUILTINS[name].location}", "reward")
        return _configured(name, builtin, options)
    try:
        function = load_plugin(name, "reward", BUILTINS)
    except InputError as error:
        if getattr(error.__cause__, "name", None) != "slime":
            raise
        stand_in_for_slime()
        return load_plugin(name, "reward", BUILTINS)
    if "slime.utils.types" in Parameters(function).constants and not ("slime" in sys.modules or find_spec("slime")):
        stand_in_for_slime()
    return function


def _configured(name: str, builtin: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    if hasattr(builtin, "model_fields"):
        known = [field.alias or key for key, field in builtin.model_fields.items()]
    else:
        known = [key for key, each in Parameters(builtin).named.items() if each.kind is each.KEYWORD_ONLY]
    if unknown := [key for key in options if key not in known]:
        raise InputError(
            f"The reward {name!r} has no option {unknown[0]!r}. It has: {', '.join(known) or 'none'}."
            + suggest(unknown[0], known)
        )
    try:
        return builtin(**options) if isinstance(builtin, type) else functools.partial(builtin, **options)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is missing" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
        raise InputError(
            f"The reward {name!r} cannot use reward.options: {first['loc'][0]} {problem.removeprefix('Input ')}."
        ) from None
