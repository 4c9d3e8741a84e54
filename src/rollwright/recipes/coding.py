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
"""An environment: `reset` takes a row's columns, the other public methods are tools, and `get_reward` scores.

The model's code is never trusted with a verdict. The sandbox gets the calls to make and gives back plain data, which is
compared here. The reward comes from hidden tests, since the model can read what the others expect.
"""

import json

from rollwright.extensions import Sandbox

# It runs in the sandbox. What the code prints goes to a file, so that the report is all of the output.
MAKE_CALLS = """
import importlib, json, os, sys, tempfile

calls = json.load(sys.stdin)
report = os.fdopen(os.dup(1), "w")
printed = tempfile.TemporaryFile()
os.dup2(printed.fileno(), 1)
os.dup2(printed.fileno(), 2)

results = []
for module, call in calls:
    try:
        value = eval(call, vars(importlib.import_module(module)))
        results.append({"value": json.loads(json.dumps(value))})
    except BaseException as error:
        results.append({"error": f"{type(error).__name__}: {error}"[:200]})

printed.seek(0)
json.dump({"results": results, "printed": printed.read(2000).decode(errors="replace")}, report)
report.flush()
os._exit(0)
"""


class Repository:
    def __init__(self, unsandboxed: bool = False):
        self._sandbox = Sandbox(seconds=10, memory_mb=512, unsandboxed=unsandboxed)

    def reset(self, files: dict[str, str], tests: list[dict], hidden_tests: list[dict]) -> None:
        """A test has a `module`, a `call` to evaluate in it, and the `expected` value."""
        if not hidden_tests:
            raise ValueError("a row needs at least one hidden test")
        self._files, self._tests, self._hidden_tests = dict(files), tests, hidden_tests

    def read(self, path: str) -> str:
        """Show a file."""
        if path not in self._files:
            raise ValueError(f"you can read only {', '.join(self._files)}")
        return self._files[path]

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
        failures, printed = self._run(self._tests)
        return "\\n".join([printed, *failures, "FAILED" if failures else "OK"]).strip()

    def get_reward(self) -> dict:
        """1 if every hidden test passes. A share would pay for a bug that is right on some inputs."""
        failures, _ = self._run(self._hidden_tests)
        return {"score": float(not failures), "accuracy": not failures}

    def _run(self, tests: list[dict]) -> tuple[list[str], str]:
        """Run tests on a fresh copy of the files. Return a line for each failure, and what the code printed."""
        calls = json.dumps([(test["module"], test["call"]) for test in tests])
        ran = self._sandbox.run(["python", "-u", "-c", MAKE_CALLS], self._files, stdin=calls)
        try:
            report = json.loads(ran.output)
            failures = [
                f"{test['call']} should be {test['expected']!r}, and gave {result}"
                for test, result in zip(tests, report["results"], strict=True)
                if result != {"value": test["expected"]}
            ]
            return failures, str(report["printed"])
        except (ValueError, TypeError, KeyError, RecursionError):  # the code exited, was killed or spoiled the report
            return ["The tests did not finish."], str(ran)
'''

_HIDDEN_PAIRS = 4
"""Each is tested in both orders. Their numbers lie above those of the tests that the model sees."""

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
