"""From a reward's name to its function."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
from pydantic import ValidationError

from rollwright.core.errors import InputError, suggest
from rollwright.core.section import problem_in
from rollwright.rewards.builtins import BUILTINS, REWARD_MODEL, builtin_of
from rollwright.rewards.call import Call
from rollwright.rewards.slime import stand_in_for_slime
from rollwright.runtime.plugins import Parameters, load_plugin


def load_function(name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """A built-in comes with its `options` set. A user's function is given them with each call."""
    if builtin_of(name) is REWARD_MODEL:  # the workers of other rewards start sooner without this import
        from rollwright.rewards.graders.reward_model import RewardModel, RewardModelOptions

        return RewardModel(name, _configured(name, RewardModelOptions, options))
    if name in BUILTINS:
        builtin = load_plugin(f"rollwright.rewards.graders.{BUILTINS[name].location}", "reward")
        return _configured(name, builtin, options)  # type: ignore[no-any-return]
    try:
        return load_plugin(name, "reward", BUILTINS)
    except InputError as error:
        if getattr(error.__cause__, "name", None) != "slime":
            raise
        stand_in_for_slime()
        return load_plugin(name, "reward", BUILTINS)


def load_in_worker(source: str | bytes, options: Mapping[str, Any], is_slimes: bool) -> Callable[[Call], object]:
    """Return what answers calls in a worker process. `source` is the function's name, or its pickle."""
    if is_slimes:
        stand_in_for_slime()
    function: Any = load_function(source, options) if isinstance(source, str) else cloudpickle.loads(source)
    if builtin_of(source) is REWARD_MODEL:  # now, so that loading does not count towards a call's timeout
        function.load()
    runner = asyncio.Runner()

    def answer(call: Call) -> object:
        result = function(*call.args, **call.kwargs)
        if inspect.iscoroutine(result):  # from a lambda or a decorator
            result = runner.run(result, context=contextvars.copy_context())
        return call.read_each(result)

    return answer


def _configured(name: str, builtin: Any, options: Mapping[str, Any]) -> Any:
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
        problem = "is missing" if first["type"] == "missing" else problem_in(first)
        raise InputError(f"The reward {name!r} cannot use reward.options: {first['loc'][0]} {problem}.") from None
