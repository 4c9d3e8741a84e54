"""Test Rollwright on this machine's GPU, and write one report. It installs and downloads nothing.

Each stage is a process of its own, since one CUDA error spoils a process for good. The most telling come first.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1"}
GRACE_SECONDS = 5
LONGEST_OUTPUT = 60_000
MACHINE = """
import importlib.metadata, platform, torch
print(platform.platform(), "with Python", platform.python_version())
for name in "torch", "transformers", "peft", "bitsandbytes", "trl":
    print(name, next((each.version for each in importlib.metadata.distributions(name=name)), "is not installed"))
print("CUDA", torch.version.cuda)
print(torch.cuda.get_device_properties(0).name, torch.cuda.get_device_capability(), torch.cuda.mem_get_info())
"""


@dataclass(frozen=True)
class Stage:
    title: str
    arguments: list[str]
    """For this interpreter."""
    seconds: float
    """Its share of the time. What an earlier stage leaves over goes to the next."""


@dataclass(frozen=True)
class Outcome:
    title: str
    verdict: str
    seconds: float
    output: str


def stages(*, simulated: bool) -> list[Stage]:
    def tests(name: str, *options: str) -> list[str]:
        chosen = ["-m", "not gpu and not triton" if simulated else "gpu"]
        return ["-m", "pytest", f"tests/gpu/{name}", *chosen, "--verbose", "--tb=short", "--color=no", *options]

    first = [
        Stage("CUDA graphs", tests("test_graphs.py"), 15),
        Stage("The engine's decode step", tests("test_engine.py"), 200),
        Stage("Whole runs", tests("test_runs.py"), 70),
        Stage("Against the plain forward", tests("test_cuda.py"), 60),
    ]
    if simulated:
        return first
    return [
        Stage("The machine", ["-c", MACHINE], 20),
        Stage("Triton", tests("test_triton.py"), 40),
        *first,
        Stage("Memory", tests("test_memory.py", "--capture=tee-sys"), 125),
        Stage("Servers", tests("test_servers.py"), 20),
    ]


def speed_stages() -> list[Stage]:
    """They take as long as all the tests, mostly to compile and to wait for TRL."""
    small = ["benchmarks/compare.py", "--device", "cuda", "--random", "30", "--steps", "2", "--workloads", "A"]
    return [
        Stage("The machine", ["-c", MACHINE], 20),
        Stage("Against the card's limits and TRL", ["benchmarks/roofline.py"], 450),
        Stage("A small model against TRL", small, 80),
    ]


@contextmanager
def checkout_on_path() -> Iterator[str]:
    """Yield a PYTHONPATH under which this checkout counts as installed. A run records its package's version."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    with tempfile.TemporaryDirectory() as folder:
        (record := Path(folder, f"rollwright-{version}.dist-info")).mkdir()
        (record / "METADATA").write_text(f"Name: rollwright\nVersion: {version}\n", encoding="utf-8")
        yield os.pathsep.join(filter(None, [str(ROOT / "src"), folder, os.environ.get("PYTHONPATH")]))


def run(stage: Stage, seconds: float) -> Outcome:
    """A stage that is late gets Ctrl-C first, on which pytest still prints the failures that it has seen."""
    began = time.monotonic()
    with checkout_on_path() as paths, tempfile.TemporaryFile("w+", errors="replace") as output:
        variables = os.environ | OFFLINE | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, *stage.arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Outcome(stage.title, verdict, time.monotonic() - began, output.read())


def report(outcomes: list[Outcome]) -> str:
    """It names neither the checkout's folder nor the user's home, so that it can be attached to a bug as it is."""
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    lines = ["# Rollwright on a GPU", "", f"Commit: {commit.stdout.strip() or 'unknown'}", ""]
    lines += ["| Stage | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        text, half = each.output, LONGEST_OUTPUT // 2
        shown = text if len(text) <= LONGEST_OUTPUT else f"{text[:half]}\n[...]\n{text[-half:]}"
        lines += ["", f"## {each.title}", "", *(f"    {line}" for line in shown.splitlines())]
    return "\n".join([*lines, ""]).replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")


def run_all(planned: list[Stage], path: Path, patience: float = 1.0) -> bool:
    """The report is written after each stage, so that it is there even if the run is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes, deadline = [], time.monotonic()
    for stage in planned:
        print(f"{stage.title}...", end=" ", flush=True)
        deadline += patience * stage.seconds
        outcomes.append(outcome := run(stage, deadline - time.monotonic()))
        path.write_text(report(outcomes), encoding="utf-8")
        print(f"{outcome.verdict} after {outcome.seconds:.0f} s", flush=True)
        if stage.arguments[-1] is MACHINE and outcome.verdict == "failed":  # every test would be skipped
            print(f"PyTorch has no GPU here: {outcome.output.splitlines()[-1]}")
            break
    print(f"The report is in {path}")
    return all(each.verdict == "passed" for each in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits, which sum to 550 s")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--simulated", action="store_true", help="run what can be run on the simulated GPU")
    instead.add_argument("--speed", action="store_true", help="run the benchmarks in place of the tests")
    args = parser.parse_args()
    planned = speed_stages() if args.speed else stages(simulated=args.simulated)
    sys.exit(not run_all(planned, args.report, args.patience))


if __name__ == "__main__":
    main()
