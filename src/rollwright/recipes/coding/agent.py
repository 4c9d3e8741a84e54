"""Let an outside program work on a row's repository in the sandbox, then grade its changes in a fresh one."""

import asyncio
import functools
from pathlib import Path
from typing import Any

from grading import run_tests

from rollwright.extensions import Policy, Prompt, Sandbox

HERE = Path(__file__).resolve().parent


async def run(prompt: Prompt, policy: Policy, installation: str, command: list[str], unsandboxed: bool = False) -> dict:
    """`installation` is the program's folder. `command` begins with the program's path within it."""
    files, sources, hidden_tests = (column(prompt, name) for name in ("files", "sources", "hidden_tests"))
    folder, task = HERE / Path(installation).expanduser(), prompt.messages[-1]["content"]
    if not (program := folder / command[0]).is_file():
        raise FileNotFoundError(f"There is no {program}. Install the agent as README.md says, or set agent.options.")
    for_agent, for_tests = await asyncio.to_thread(sandboxes, folder, unsandboxed)

    arguments = [word.replace("{{prompt}}", task) for word in command[1:]]
    ran = await policy.run_in_sandbox(for_agent, [program, *arguments], files=files, stdin=task, collect=sources)

    # Only the sources are the agent's. Whatever else it added, changed or deleted is gone with its sandbox.
    clean = {path: text for path, text in files.items() if path not in sources}
    failures, _ = await run_tests(for_tests, clean | dict(ran.files), hidden_tests)
    return {"score": float(not failures), "accuracy": not failures, "exited_well": ran.status == 0}


def column(prompt: Prompt, name: str) -> Any:
    if not (value := prompt.columns.get(name)):
        raise ValueError(f"{prompt.id} needs a column {name!r} that is not empty.")
    return value


@functools.cache
def sandboxes(installation: Path, unsandboxed: bool) -> tuple[Sandbox, Sandbox]:
    """Return the agent's sandbox and that of the tests. The wait for the model does not count towards `seconds`."""
    for_agent = Sandbox(seconds=600, memory_mb=2048, output_kb=4096, readable=[installation], unsandboxed=unsandboxed)
    if not unsandboxed and for_agent.run(["test", "-e", str(HERE / Path(__file__).name)]).status == 0:
        raise ValueError(
            f"The agent could read the hidden tests in {HERE}. Move this project out of /usr, the run's Python "
            "environment and the agent's installation."
        )
    return for_agent, Sandbox(seconds=30, memory_mb=512, unsandboxed=unsandboxed)
