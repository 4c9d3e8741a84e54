"""Tell the user's own modules from installed ones, and read from their source what a value cannot show."""

import ast
import functools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)
_VOLATILE = frozenset(
    {"time", "datetime", "now", "random", "secrets", "uuid", "uuid4", "perf_counter", "monotonic"}
    | {"tempfile", "mkdtemp", "getpid", "gethostname", "cpu_count"}
    | {"__file__", "getcwd", "cwd", "resolve", "absolute", "abspath"}
)
"""A variable that is computed from one of these differs at each start, or when the project is moved."""
_READS_A_FILE = frozenset({"open", "read_text", "read_bytes"})

_imported_from: dict[str, tuple[Path, bytes]] = {}


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file


def is_own(module: ModuleType | None) -> bool:
    """Tell whether it is the user's. A notebook's module is, and has no file."""
    file = getattr(module, "__file__", None)
    return module is not None and (not is_installed(file) if file else module.__name__ == "__main__")


def note_source(module: ModuleType) -> None:
    """Remember what the module was imported from, for `forget_edited`."""
    file = getattr(module, "__file__", None)
    if file and module.__name__ != "__main__" and module.__name__ not in _imported_from:
        _imported_from[module.__name__] = Path(file), _source(Path(file))


def forget_edited() -> None:
    """Have the next import read an edited module anew, as a reward's worker will, and its neighbours with it."""
    folders = {path.parent for path, source in _imported_from.values() if _source(path) != source}
    for name in [name for name, (path, _) in _imported_from.items() if path.parent in folders]:
        del _imported_from[name]
        sys.modules.pop(name, None)


def volatile_variables(file: str | None) -> dict[str, str]:
    """Return the source of each of a module's variables that has another value at each start."""
    return _volatile_in(_source(Path(file))) if file else {}


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


@functools.lru_cache(16)
def _volatile_in(source: bytes) -> dict[str, str]:
    found: dict[str, str] = {}
    try:
        assignments = list(_assignments(ast.parse(source)))
    except (SyntaxError, ValueError):  # a compiled module, or one that is being edited
        return found
    for statement in assignments:
        nodes = list(ast.walk(statement))
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        used = {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes} - stored
        if used & (_VOLATILE | found.keys()) and not used & _READS_A_FILE:
            found |= dict.fromkeys(stored, ast.unparse(statement))
    return found


def _assignments(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the assignments to the module's variables, also under an `if`, a `try` or a `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _assignments(child)
