"""Digests of all that users' functions rest on: helpers, constants, default arguments, closures and attributes.

A resume compares them, so that an edit to any of these counts as a change. Installed packages are not looked into.
"""

import argparse
import ast
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rollwright.plugins import spelled_code
from rollwright.redaction import masked

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent) + "/",
)
_VOLATILE = frozenset(
    {"__file__", "time", "datetime", "now", "random", "secrets", "tempfile", "mkdtemp", "uuid", "uuid4"}
    | {"getpid", "getcwd", "cwd", "gethostname", "cpu_count", "perf_counter", "monotonic"}
)
"""A module's variable that is computed from one of these differs at each start, so its source stands for it."""
_MAX_DEPTH = 32
_SHORTEST_KEY = 12
"""An API key in the code may be changed freely. A shorter text, such as a game's secret word, is no such key."""

_began_as: dict[tuple[str, str], str] = {}
"""What a run of this process has itself made of a value, such as a counter or a cache, and what it was before."""


def fingerprints(functions: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """`functions` are by their kind, such as "reward". The result has an entry such as "the reward's THRESHOLD"."""
    found = {
        f"the {kind}'s {name}": digest for kind, own in functions.items() for name, digest in _Walk(own).digests.items()
    }
    return {name: _began_as.get((name, digest), digest) for name, digest in found.items()}


@contextmanager
def own_changes_ignored(functions: Mapping[str, Sequence[Any]], before: Mapping[str, Any]) -> Iterator[None]:
    """What the functions do to their own state within this block is no edit, for a later run in the same process."""
    try:
        yield
    finally:
        with suppress(RuntimeError):  # a call that overran its deadline may still be changing a collection
            for name, digest in fingerprints(functions).items():
                if before.get(name, digest) != digest:
                    _began_as[name, digest] = before[name]


class _Walk:
    """Follows names from the functions outwards. Of a module or an object, only members that some code names count."""

    def __init__(self, functions: Sequence[Any]) -> None:
        self._spelled: defaultdict[str, list[str]] = defaultdict(list)
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._unread: list[tuple[str, Any, Mapping[str, Any]]] = []
        self._read: set[tuple[int, str]] = set()
        self._waiting: deque[tuple[str, Any]] = deque(("definition", each) for each in functions)
        while self._waiting:
            name, value = self._waiting.popleft()
            self._spelled[name].append(self._spell(value, name, 0))
            if not self._waiting:
                self._read_named_members()

    @property
    def digests(self) -> dict[str, str]:
        return {name: _digest(repr(sorted(each)).encode()) for name, each in self._spelled.items()}

    def _read_named_members(self) -> None:
        members, self._unread = self._unread, []
        for name, value, owner in members:
            if name not in self._names:
                self._unread.append((name, value, owner))
            elif (id(owner), name) not in self._read:
                self._read.add((id(owner), name))
                self._waiting.append((name, _volatile_in(owner.get("__file__")).get(name, value)))

    def _offer(self, owner: Mapping[str, Any]) -> None:
        if id(owner) not in self._seen:
            self._seen[id(owner)] = owner
            self._unread += [(name, value, owner) for name, value in owner.items() if not name.startswith("__")]

    def _spell(self, value: Any, name: str, depth: int) -> str:
        def inner(each: Any, called: Any = name) -> str:
            return self._spell(each, str(called), depth + 1) if depth < _MAX_DEPTH else ""

        if isinstance(value, str):
            return repr(masked(value, name) if len(value) >= _SHORTEST_KEY else value)
        if value is None or isinstance(value, int | float | complex | bytes | range | Decimal | Fraction | Enum):
            return repr(value)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if isinstance(value, PurePath):
            return value.name  # a project may be moved
        if isinstance(value, np.ndarray | np.generic):
            return inner(value.tolist()) if value.dtype.hasobject else _digest(value.tobytes())
        if isinstance(value, dict | list | tuple | set | frozenset):
            return self._spell_collection(value, inner)
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return inner([value.__func__, value.__self__])
        if isinstance(value, property):
            return inner(value.fget)
        if isinstance(value, functools.cached_property):
            return inner(value.func)
        if id(value) in self._seen:
            return ""
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            return self._spell_function(value, inner)
        return self._spell_object(value, inner)

    def _spell_collection(self, value: Any, inner: Any) -> str:
        if id(value) in self._seen:  # it holds itself
            return ""
        self._seen[id(value)] = value
        if isinstance(value, dict):
            items = [inner(key, "") + ":" + inner(each, key) for key, each in list(value.items())]
        else:
            items = list(map(inner, value))
        del self._seen[id(value)]
        return _digest(repr(items if isinstance(value, list | tuple) else sorted(items)).encode())

    def _spell_function(self, function: FunctionType, inner: Any) -> str:
        """A package's function is known by its name, and by what it closes over, as one from a factory does."""
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                cells[name] = cell.cell_contents
        if _is_installed(code.co_filename):
            return function.__name__ + str(inner(cells))
        self._names.update(_names_in(code))
        self._offer(function.__globals__)
        self._waiting += cells.items()
        for name in code.co_names:  # a module that is imported within the function
            if (module := sys.modules.get(name)) is not None and _is_users(module):
                self._offer(vars(module))
        positional = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        return spelled_code(code) + str(inner(dict(positional) | (function.__kwdefaults__ or {})))

    def _spell_object(self, value: Any, inner: Any) -> str:
        if isinstance(value, ModuleType):
            if _is_users(value):
                self._offer(vars(value))
            return ""
        kind = value if isinstance(value, type) else type(value)
        if not (_is_users(sys.modules.get(kind.__module__)) or kind in (argparse.Namespace, SimpleNamespace)):
            wrapped = None if value is kind else inspect.getattr_static(value, "__wrapped__", None)
            wrapped = value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped
            return kind.__name__ if wrapped is None else str(inner(wrapped))
        self._offer(getattr(value, "__dict__", {}))
        if value is not kind:
            return str(inner(kind))
        methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        return str(
            inner([*(each for each in methods if not each.__code__.co_filename.startswith("<s")), *kind.__bases__])
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<frozen")) or "site-packages" in file


def _is_users(module: ModuleType | None) -> bool:
    """A notebook's module has no file."""
    file = getattr(module, "__file__", None)
    return module is not None and (not _is_installed(file) if file else module.__name__ == "__main__")


def _volatile_in(file: str | None) -> dict[str, str]:
    try:
        return _volatile_in_source(Path(file).read_bytes()) if file else {}
    except (OSError, SyntaxError, ValueError):
        return {}


@functools.lru_cache(16)
def _volatile_in_source(source: bytes) -> dict[str, str]:
    """The source of each of a module's variables that has another value at each start."""
    found: dict[str, str] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            used = {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(statement.value)}
            if used & (_VOLATILE | found.keys()) and not used & {"open", "read_text", "read_bytes"}:
                stored = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
                found |= {node.id: ast.unparse(statement) for node in stored if isinstance(node.ctx, ast.Store)}
    return found


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
