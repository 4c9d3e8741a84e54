"""Digests of all that users' functions rest on: helpers, constants, default arguments, closures and attributes.

A resume compares them, so that an edit to any of these counts as a change. Installed packages are not looked into.
"""

import argparse
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import string
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rollwright.core.redaction import HIDDEN, is_secret, remember, without_credentials
from rollwright.runtime.own_modules import is_installed, is_own, note_source, volatile_variables
from rollwright.runtime.plugins import serialize_code

_Serialize = Callable[..., str]
_NUMBERS = (int, float, complex, Decimal, Fraction)
_KNOWN_BY_REPR = (*_NUMBERS, type(None), bytes, range, Enum, PurePath, date, time, timedelta)
_COLLECTIONS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)
_READ_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_MAX_DEPTH = 32
_SHORTEST_KEY = 12

_original_digests: dict[tuple[str, str], str] = {}
"""For a value that a run in this process has changed itself, such as a counter, its digest before that run."""


def fingerprints(functions: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """`functions` are by their kind, such as "reward". The result has an entry such as "the reward's THRESHOLD"."""
    found = {
        f"the {kind}'s {name}": digest for kind, own in functions.items() for name, digest in _Walk(own).digests.items()
    }
    return {name: _original_digests.get((name, digest), digest) for name, digest in found.items()}


@contextmanager
def own_changes_ignored(functions: Mapping[str, Sequence[Any]], before: Mapping[str, Any]) -> Iterator[None]:
    """What the functions do to their own state within this block is no edit, for a later run in the same process."""
    try:
        yield
    finally:
        with suppress(RuntimeError):  # a call that overran its deadline may still be changing a collection
            for name, digest in fingerprints(functions).items():
                if before.get(name, digest) != digest:
                    _original_digests[name, digest] = before[name]


class _Walk:
    """Follows names from the functions outwards. Of a module or an object, only members that some code names count."""

    def __init__(self, functions: Sequence[Any]) -> None:
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._seen: dict[int, Any] = {}
        self._followed: set[tuple[int, str]] = set()
        self._attributes: set[str] = set()
        self._owners: list[Mapping[str, Any]] = []
        self._waiting: deque[tuple[str, Any]] = deque(("definition", each) for each in functions)
        while self._waiting:
            name, value = self._waiting.popleft()
            self._texts[name].append(self._serialize(value, name, 0))
            if not self._waiting:
                self._follow_attributes()

    @property
    def digests(self) -> dict[str, str]:
        return {name: _digest(repr(sorted(each)).encode()) for name, each in self._texts.items()}

    def _follow_attributes(self) -> None:
        for owner in self._owners:
            takes_any = "getattr" in self._attributes and "__name__" not in owner  # but not a whole module
            for name in [name for name in owner if takes_any or name in self._attributes]:
                self._follow(owner, name)

    def _follow(self, owner: Mapping[str, Any], name: str) -> None:
        if name in owner and not name.startswith("__") and (id(owner), name) not in self._followed:
            self._followed.add((id(owner), name))
            self._waiting.append((name, volatile_variables(owner.get("__file__")).get(name, owner[name])))

    def _serialize(self, value: Any, name: str, depth: int) -> str:
        def inner(each: Any, called: Any = name) -> str:
            return self._serialize(each, str(called), depth + 1) if depth < _MAX_DEPTH else ""

        if isinstance(value, str):
            return repr(_without_key(value, name))
        if isinstance(value, _KNOWN_BY_REPR):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic):
            return inner(value.tolist()) if value.dtype.hasobject else _digest(value.tobytes())
        if (parts := _parts_of(value)) is not None:
            return inner(parts)
        if id(value) in self._seen:
            return ""
        self._seen[id(value)] = value
        if isinstance(value, _COLLECTIONS):
            text = _serialize_collection(value, inner)
            del self._seen[id(value)]  # it was there only in case it holds itself
            return text
        if isinstance(value, FunctionType):
            return self._serialize_function(value, inner)
        return self._serialize_object(value, inner)

    def _serialize_function(self, function: FunctionType, inner: _Serialize) -> str:
        """A package's function is known by its name, and by what it closes over, as one from a factory does."""
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                cells[name] = cell.cell_contents
        if is_installed(code.co_filename):
            return function.__name__ + inner(cells)
        self._waiting += cells.items()
        for instruction in _instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._follow(function.__globals__, instruction.argval)
            if instruction.opname == "IMPORT_NAME":
                inner(_own_module(instruction.argval))
            if instruction.opname in _READ_AN_ATTRIBUTE or instruction.argval == "getattr":
                self._attributes.add(instruction.argval)
        names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        by_name = dict(zip(reversed(names), reversed(defaults), strict=False)) | (function.__kwdefaults__ or {})
        self._note(sys.modules.get(function.__module__))
        return serialize_code(code) + inner(by_name)

    def _serialize_object(self, value: Any, inner: _Serialize) -> str:
        if isinstance(value, ModuleType):
            if is_own(value):
                self._owners.append(vars(value))
                self._note(value)
            return ""
        kind = value if isinstance(value, type) else type(value)
        if not (is_own(sys.modules.get(kind.__module__)) or kind in (argparse.Namespace, SimpleNamespace)):
            wrapped = None if value is kind else inspect.getattr_static(value, "__wrapped__", None)
            return kind.__name__ if wrapped is None else inner(wrapped)
        if value is not kind:
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            self._owners.append(getattr(value, "__dict__", None) or slots)
            return inner(kind)
        self._owners.append(vars(kind))
        methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        written = [each for each in methods if each.__code__.co_filename != "<string>"]  # not a dataclass's own
        fields = re.sub(r" at 0x\w+", "", repr(vars(kind).get("__pydantic_fields__")))
        return inner([*written, *kind.__bases__]) + fields

    def _note(self, module: ModuleType | None) -> None:
        if module is not None and is_own(module):
            note_source(module)


def _without_key(text: str, name: str) -> str:
    """An API key in the code may be changed freely. A short text, such as a game's secret word, is no such key."""
    if len(text) < _SHORTEST_KEY:
        return text
    if is_secret(name, text):
        remember({name: text})
        return HIDDEN
    return without_credentials(text) if "://" in text else text


def _parts_of(value: Any) -> list[Any] | None:
    """Return what a value of one of the standard library's small types is made of."""
    if isinstance(value, re.Pattern):
        return [value.pattern, int(value.flags)]
    if isinstance(value, string.Template):
        return [value.template]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinFunctionType):
        return [value.__qualname__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    return [value.func] if isinstance(value, functools.cached_property) else None


def _serialize_collection(value: Any, inner: _Serialize) -> str:
    if isinstance(value, Mapping):
        items = sorted(inner(key, "") + ":" + inner(each, key) for key, each in list(value.items()))
        items.append(inner(getattr(value, "default_factory", None)))
    else:
        items = sorted(map(inner, value)) if isinstance(value, set | frozenset) else list(map(inner, value))
    return _digest(repr(items).encode())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)


def _own_module(name: str) -> ModuleType | None:
    """Import a module that a function imports when it is called, unless it is an installed package."""
    with suppress(Exception):  # the function will meet the same error, and it is reported then
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec is not None and spec.has_location and not is_installed(str(spec.origin)):
            return importlib.import_module(name)
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
