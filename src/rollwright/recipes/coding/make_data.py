"""Generate small repositories, each with one bug and the tests that show it."""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

_HIDDEN_PAIRS = 4
"""Each pair of arguments is tested in both orders. Their numbers lie above those of the tests that the model sees."""

# A function's name, its right body, what that computes, and wrong bodies.
_FUNCTIONS: tuple[tuple[str, str, Callable[[int, int], int], tuple[str, ...]], ...] = (
    ("add", "a + b", lambda a, b: a + b, ("a - b", "a * b", "a + a")),
    ("subtract", "a - b", lambda a, b: a - b, ("a + b", "b - a", "a * b")),
    ("multiply", "a * b", lambda a, b: a * b, ("a + b", "a - b", "a * a")),
    ("larger", "max(a, b)", max, ("min(a, b)", "a + b")),
    ("smaller", "min(a, b)", min, ("max(a, b)", "a - b")),
    ("remainder", "a % b", lambda a, b: a % b, ("a // b", "a - b")),
    ("distance", "abs(a - b)", lambda a, b: abs(a - b), ("abs(a + b)", "a - b")),
)

_PACKAGE = {
    "lists": '''def chunks(items, size):
    """Split the items into lists of `size`. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def unique(items):
    """Drop repeats, and keep the order."""
    return list(dict.fromkeys(items))
''',
    "stats": '''def median(values):
    """Return the middle value, or the mean of the middle two."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2


def clamp(value, low, high):
    """Return the number from `low` to `high` that is nearest to the value."""
    return max(low, min(value, high))
''',
    "text": '''def slug(title):
    """Join the title's words with hyphens, in lower case."""
    return "-".join(title.lower().split())


def clock(seconds):
    """Write a duration as minutes and seconds, as in 12:05."""
    return f"{seconds // 60}:{seconds % 60:02d}"
''',
}
_TEST = """import unittest

from {module} import {name}


class Test(unittest.TestCase):
    def test_{name}(self):
        self.assertEqual({call}, {expected!r})
"""


class _Bug(NamedTuple):
    module: str
    right: str
    wrong: str
    calls: tuple[str, ...]
    """The first is the failing test that the agent sees."""


_CHUNKS = ("chunks([1, 2, 3], 2)", "chunks(list('abcdefg'), 3)", "chunks([5, 6, 7, 8], 4)", "chunks([], 2)")
_UNIQUE = ("unique([3, 1, 3, 2])", "unique(list('mississippi'))", "unique([9, 8, 9, 7, 8])", "unique([])")
_MEDIAN = ("median([9, 1, 4, 2])", "median([70, 10, 40, 30, 90, 20])", "median([8, 50, 6])", "median([5])")
_CLAMP = ("clamp(12, 0, 10)", "clamp(77, 20, 30)", "clamp(-4, 2, 9)", "clamp(25, 20, 30)")
_SLUG = ("slug('Hello  World')", "slug(' A Tale of  Two Cities ')", "slug('ONE')", "slug('')")
_CLOCK = ("clock(65)", "clock(3601)", "clock(754)", "clock(0)")
_BUGS = (
    _Bug("lists", "len(items), size", "len(items) - 1, size", _CHUNKS),
    _Bug("lists", "start + size]", "start + size - 1]", _CHUNKS),
    _Bug("lists", "list(dict.fromkeys(items))", "sorted(set(items))", _UNIQUE),
    _Bug("lists", "fromkeys(items)", "fromkeys(reversed(items))", _UNIQUE),
    _Bug("stats", "sorted(values)", "list(values)", _MEDIAN),
    _Bug("stats", "middle - 1", "middle + 1", _MEDIAN),
    _Bug("stats", "max(low, min(value, high))", "min(low, max(value, high))", _CLAMP),
    _Bug("stats", "min(value, high)", "value", _CLAMP),
    _Bug("text", ".split()", '.split(" ")', _SLUG),
    _Bug("text", ".lower()", "", _SLUG),
    _Bug("text", ":02d", "", _CLOCK),
    _Bug("text", "seconds // 60", "seconds / 60", _CLOCK),
)


def files() -> dict[str, str]:
    rng = random.Random(0)
    rows = [_row(rng, index, wrong) for index, each in enumerate(_FUNCTIONS) for wrong in each[3] for _ in range(3)]
    issues = [_issue(bug) for bug in _BUGS]
    return {"train.jsonl": "".join(rows), "issues.jsonl": "".join(issues)}


def _issue(bug: _Bug) -> str:
    """Make a row for an outside agent: the package with one bug, and a test that fails for it."""
    name = bug.calls[0].partition("(")[0]
    right: dict[str, object] = {}
    exec(_PACKAGE[bug.module], right)
    shown, *hidden = [
        {"module": f"toolbox.{bug.module}", "call": call, "expected": eval(call, right)} for call in bug.calls
    ]
    sources = {f"toolbox/{module}.py": text for module, text in _PACKAGE.items()}
    sources[f"toolbox/{bug.module}.py"] = _PACKAGE[bug.module].replace(bug.right, bug.wrong)
    tests = {"tests/__init__.py": "", f"tests/test_{name}.py": _TEST.format(name=name, **shown)}
    row = {
        "prompt": f"tests/test_{name}.py fails. Fix the bug in toolbox/. Run the tests with `python -m unittest`.",
        "files": {"toolbox/__init__.py": "", **sources, **tests},
        "sources": list(sources),
        "hidden_tests": [shown, *hidden],
    }
    return json.dumps(row) + "\n"


def _row(rng: random.Random, index: int, wrong: str) -> str:
    """A prompt begins with a worked example, without which a model this small never writes a call."""
    name, _, compute, _ = _FUNCTIONS[index]
    other, right, _, mistakes = rng.choice([each for each in _FUNCTIONS if each[0] != name])
    pairs = [(rng.randint(11, 20), rng.randint(3, 9)), (rng.randint(3, 9), rng.randint(11, 20)), (7, 3)]
    edit = {"name": "edit", "arguments": {"path": "maths.py", "old": mistakes[0], "new": right}}
    messages = [
        {"role": "user", "content": _task(other, mistakes[0])},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": edit}]},
        {"role": "tool", "content": "Done."},
        {"role": "assistant", "content": "Fixed."},
        {"role": "user", "content": _task(name, wrong)},
    ]
    repository = {"maths.py": f"{_source(name, wrong)}\n\n{_source(other, right)}"}
    hidden = _hidden_pairs(random.Random(f"{name} {pairs}"))
    tests = {"tests": _tests(name, compute, pairs), "hidden_tests": _tests(name, compute, hidden)}
    return json.dumps({"prompt": messages, "files": repository, **tests}) + "\n"


def _hidden_pairs(rng: random.Random) -> list[tuple[int, int]]:
    pairs = [(rng.randint(200, 999), rng.randint(21, 99)) for _ in range(_HIDDEN_PAIRS)]
    return pairs + [(b, a) for a, b in pairs]


def _tests(name: str, compute: Callable[[int, int], int], pairs: list[tuple[int, int]]) -> list[dict[str, object]]:
    return [{"module": "maths", "call": f"{name}({a}, {b})", "expected": compute(a, b)} for a, b in pairs]


def _source(name: str, body: str) -> str:
    return f"def {name}(a, b):\n    return {body}\n"


def _task(name: str, body: str) -> str:
    return f"Fix the bug in maths.py:\n{_source(name, body)}"
