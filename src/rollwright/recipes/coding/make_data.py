"""Generate small repositories, each with one bug and the tests that show it."""

import json
import random
from collections.abc import Callable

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


def files() -> dict[str, str]:
    rng = random.Random(0)
    rows = [_row(rng, index, wrong) for index, each in enumerate(_FUNCTIONS) for wrong in each[3] for _ in range(3)]
    return {"train.jsonl": "".join(rows)}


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
