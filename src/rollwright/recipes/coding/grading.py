"""Run tests on code that a model wrote, without trusting that code with the verdict.

Code under test can print any report, patch any test runner and exit with any status. So the sandbox gets only the calls
to make, and gives back plain data, which is compared here. The expected values never enter it.
"""

import json
from collections.abc import Mapping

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


async def run_tests(sandbox: Sandbox, files: Mapping[str, str | bytes], tests: list[dict]) -> tuple[list[str], str]:
    """Run tests on a fresh copy of the files. Return a line for each failure, and what the code printed.

    A test has a `module`, a `call` to evaluate in it, and the `expected` value.
    """
    calls = json.dumps([(test["module"], test["call"]) for test in tests])
    ran = await sandbox.arun(["python", "-u", "-c", MAKE_CALLS], files, stdin=calls)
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
