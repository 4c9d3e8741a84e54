"""Find a user's function by its name, `file.py:function` or `package.module:function`, and see what it takes."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from rollwright.core.errors import InputError, suggest
from rollwright.runtime.own_modules import forget_edited


def load_plugin(
    name: str | Callable[..., Any],
    kind: str,
    builtins: Collection[str] = (),
    modules: dict[str, ModuleType] | None = None,
) -> Callable[..., Any]:
    """Return the function. `kind` and its `builtins` are for messages. A file that is in `modules` is not run again."""
    if not isinstance(name, str):
        return name
    location, colon, attribute = name.rpartition(":")
    if not colon or not location:
        known = f"not a built-in ({', '.join(builtins)}), and " if builtins else ""
        raise InputError(
            f"The {kind} {name!r} is {known}not of the form "
            f"'file.py:function' or 'package.module:function'.{suggest(name, builtins)}"
        )
    modules = {} if modules is None else modules
    module = modules[location] = modules.get(location) or _import(location, kind)
    function = getattr(module, attribute, None)
    if not callable(function):
        names = [
            key for key, value in vars(module).items() if inspect.isfunction(value) or _is_own_class(value, module)
        ]
        raise InputError(f"{location} has no function {attribute!r}. It has: {', '.join(names) or 'none'}.")
    return function  # type: ignore[no-any-return]


def require_signature(function: Callable[..., Any], kind: str, expected: str, /, *args: Any, **kwargs: Any) -> None:
    """Refuse a function that cannot be called with these arguments."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # some that are written in C have none
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        found = f"{name_of(function)}({', '.join(signature.parameters)})"
        raise InputError(f"The {kind} {found} does not fit: {error}. It must be like `{expected}`.") from None


def require_plain(function: Callable[..., Any], kind: str) -> None:
    if is_async(function):
        raise InputError(f"The {kind} {name_of(function)} is async. It must be a plain `def`.")


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # that of a partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def is_async(function: Callable[..., Any]) -> bool:
    inner = inspect.unwrap(function)
    return any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__)))


def is_builtin(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("rollwright.")


class Parameters:
    """The arguments that a function asks for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        listed = inspect.signature(function).parameters.values()
        self._bound = set(function.keywords if isinstance(function, functools.partial) else ())
        self.named = {
            each.name: each
            for each in listed
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name not in self._bound
        }
        self.required = [name for name, each in self.named.items() if each.default is each.empty]
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in listed)

    def require_keywords(self, kind: str) -> None:
        if unnamed := [name for name, each in self.named.items() if each.kind is each.POSITIONAL_ONLY]:
            raise InputError(f"The {kind}'s arguments are passed by name, and {unnamed[0]!r} is positional-only.")

    def within(self, offered: Collection[str], kind: str) -> Self:
        """Refuse a function that needs an argument that is not offered."""
        self.require_keywords(kind)
        if unknown := [name for name in self.required if name not in offered]:
            raise InputError(
                f"The {kind} has an argument {unknown[0]!r}. It can ask for: {', '.join(offered)}."
                + suggest(unknown[0], offered)
            )
        return self

    def pick(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the offered arguments that it takes."""
        return {
            name: value
            for name, value in offered.items()
            if name in self.named or (self.takes_all and name not in self._bound)
        }


def code_fingerprint(function: Any) -> str:
    """Return a digest that changes with a function's own code, and not with its place, comments or helpers."""
    return hashlib.sha256(serialize_code(code_of(function)).encode()).hexdigest()[:12]


def code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _is_own_class(value: object, module: ModuleType) -> bool:
    return inspect.isclass(value) and value.__module__ == module.__name__


def serialize_code(value: object) -> str:
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, value.co_varnames, list(map(serialize_code, value.co_consts))))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _import(location: str, kind: str) -> ModuleType:
    path = Path(location)
    if path.suffix == ".py" and not path.is_file():
        raise InputError(f"The {kind} file {path} does not exist.")
    # At the end of the search path, so that a plugin finds its neighbours and they shadow no installed package.
    if (folder := str(path.parent if path.suffix == ".py" else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    forget_edited()
    try:
        if path.suffix != ".py":
            return importlib.import_module(location)
        spec = importlib.util.spec_from_file_location(f"rollwright_{kind.replace(' ', '_')}_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == location]
        where = f"{location}, line {lines[-1]}" if lines else location
        raise InputError(f"Cannot import the {kind} from {where}: {type(error).__name__}: {error}") from error
