"""An environment: `reset` takes a row's columns, the other public methods are tools, and `get_reward` scores.

The reward comes from hidden tests, since the model can read what the others expect.
"""

from grading import run_tests

from rollwright.extensions import Sandbox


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

    async def test(self) -> str:
        """Run the tests."""
        failures, printed = await run_tests(self._sandbox, self._files, self._tests)
        return "\n".join([printed, *failures, "FAILED" if failures else "OK"]).strip()

    async def get_reward(self) -> dict:
        """1 if every hidden test passes. A share would pay for a bug that is right on some inputs."""
        failures, _ = await run_tests(self._sandbox, self._files, self._hidden_tests)
        return {"score": float(not failures), "accuracy": not failures}
