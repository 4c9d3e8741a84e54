"""An agent that mends a bug in a small repository, and is rewarded by its tests."""

import json
import random
from collections.abc import Callable

_CONFIG = """\
out = "run"
steps = 12

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[data]
path = "train.jsonl"

[agent]
environment = "repository.py:Repository"
max_turns = 4
max_turn_tokens = 80
max_result_chars = 600
# Without bubblewrap this run is refused. The next line runs the model's code with your own rights instead.
# options = { unsandboxed = true }

[rollout]
prompts_per_step = 4
samples_per_prompt = 4
max_new_tokens = 160

[optim]
lr = 1e-5

[checkpoint]
every = 6
keep = 1
"""

_REPOSITORY = '''\
"""An environment: `reset` takes a row's columns, the other public methods are tools, and `get_reward` scores."""

import re

from rollwright.extensions import Sandbox


class Repository:
    def __init__(self, unsandboxed: bool = False):
        self._sandbox = Sandbox(seconds=10, memory_mb=512, unsandboxed=unsandboxed)

    def reset(self, files: dict[str, str], tests: dict[str, str]) -> None:
        self._files, self._tests = dict(files), tests

    def read(self, path: str) -> str:
        """Show a file."""
        return (self._files | self._tests)[path]

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace text in a file."""
        if path not in self._files:
            raise ValueError(f"you can edit only {', '.join(self._files)}")
        if not old or old not in self._files[path]:
            raise ValueError(f"{path} does not hold that text")
        self._files[path] = self._files[path].replace(old, new, 1)
        return "Done."

    def test(self) -> str:
        """Run the tests."""
        return str(self._run_tests())

    def get_reward(self) -> dict:
        """The share of the tests that pass. Each must say so, since code that only exits would pass by its status."""
        names = re.findall(r"def (test\\w+)", "".join(self._tests.values()))
        passed = re.findall(r"^(test\\w+) .* ok$", self._run_tests().output, re.MULTILINE)
        share = sum(name in passed for name in names) / len(names)
        return {"score": share, "accuracy": share == 1}

    def _run_tests(self):
        """In a fresh copy each time: the edited files and the row's own tests, and nothing that a run left behind."""
        return self._sandbox.run(["python", "-m", "unittest", "-v"], self._files | self._tests)
'''

_TESTS = """\
import unittest

from maths import {name}


class Test(unittest.TestCase):
{cases}"""

_CASE = "    def test_{number}(self):\n        self.assertEqual({name}({arguments}), {expected})\n\n"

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
    return {"config.toml": _CONFIG, "repository.py": _REPOSITORY, "train.jsonl": "".join(rows)}


def _row(rng: random.Random, index: int, wrong: str) -> str:
    """Each begins with a worked example, without which a model this small never writes a call."""
    name, _, compute, _ = _FUNCTIONS[index]
    other, right, _, mistakes = rng.choice([each for each in _FUNCTIONS if each[0] != name])
    pairs = [(rng.randint(11, 20), rng.randint(3, 9)), (rng.randint(3, 9), rng.randint(11, 20)), (7, 3)]
    cases = (
        _CASE.format(number=number, name=name, arguments=f"{a}, {b}", expected=compute(a, b))
        for number, (a, b) in enumerate(pairs, 1)
    )
    edit = {"name": "edit", "arguments": {"path": "maths.py", "old": mistakes[0], "new": right}}
    messages = [
        {"role": "user", "content": _task(other, mistakes[0])},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": edit}]},
        {"role": "tool", "content": "Done."},
        {"role": "assistant", "content": "Fixed."},
        {"role": "user", "content": _task(name, wrong)},
    ]
    repository = {"maths.py": f"{_source(name, wrong)}\n\n{_source(other, right)}"}
    tests = {"test_maths.py": _TESTS.format(name=name, cases="".join(cases)).rstrip() + "\n"}
    return json.dumps({"prompt": messages, "files": repository, "tests": tests}) + "\n"


def _source(name: str, body: str) -> str:
    return f"def {name}(a, b):\n    return {body}\n"


def _task(name: str, body: str) -> str:
    return f"Fix the bug in maths.py:\n{_source(name, body)}"
