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
        return "\n".join([printed, *failures, "FAILED" if failures else "OK"]).strip()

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
