"""Show a run to a person: a live bar on a terminal, and plain lines anywhere else."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from rollwright.core.protocols import Progress
from rollwright.core.redaction import scrubbed

_PLAIN_PROGRESS_SECONDS = 30.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Take out secrets, and show control characters, so that no data file or model can drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), scrubbed(text))


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Terminal(Progress):
    def __init__(self, *, quiet: bool = False, console: Console | None = None) -> None:
        self._quiet = quiet
        self._console = console or Console(force_jupyter=False)
        self._stderr = console or Console(stderr=True, force_jupyter=False)
        self._live = self._console.is_interactive and not quiet
        columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(20), bars.TimeElapsedColumn()
        self._bar = bars.Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", visible=False)
        self._phase, self._unit, self._done, self._total, self._tokens = "", "", 0, 0, 0
        self._last_line = time.monotonic()
        self._recent: deque[Mapping[str, float]] = deque(maxlen=10)

    @classmethod
    def on_stderr(cls) -> Self:
        """Make one that prints to standard error, for a command whose standard output is its result."""
        return cls(console=Console(stderr=True, force_interactive=False, force_jupyter=False))

    @contextmanager
    def showing(self) -> Iterator[None]:
        """For as long as this lasts, the package's warnings are printed among the run's lines."""
        logger, handler = logging.getLogger("rollwright"), _WarningHandler(self)
        logger.addHandler(handler)
        try:
            with self._bar if self._live else nullcontext():
                yield
        finally:
            logger.removeHandler(handler)

    def begin(self, phase: str, total: int, unit: str) -> None:
        self._phase, self._unit, self._done, self._total, self._tokens = phase, unit, 0, total, 0
        self._bar.reset(self._task, total=total, visible=True, description=phase)
        self._refresh()

    def advance(self, amount: int = 1) -> None:
        self._done = min(self._total, self._done + amount)
        self._refresh()

    def count_tokens(self, generated: int) -> None:
        self._tokens += generated
        self._refresh()

    def say(self, text: str, style: str | None = None) -> None:
        if not self._quiet:
            self._print(text, style, self._console)

    def warn(self, text: str) -> None:
        """Print to standard error. Where that is the live bar's terminal too, it must go by the bar's console."""
        shares_terminal = self._live and self._stderr.is_terminal
        self._print(f"warning: {text}", "yellow", self._console if shares_terminal else self._stderr)

    def step(self, row: Mapping[str, float], total_steps: int) -> None:
        self._recent.append(row)
        seconds = [each["time/step"] for each in self._recent]
        # The speed is over several steps, since one that is served from the buffer generates nothing.
        speed = fmean([each["tokens/per_second"] for each in self._recent], weights=seconds)
        left = fmean(seconds) * (total_steps - row["step"])
        length = f"length {row['response/mean_length']:.0f}"
        if "loss" in row:
            figures = f"loss {row['loss']:.4f}  {length}"
        else:
            figures = f"reward {row['reward/mean']:.3f}  {length}  truncated {row['response/truncated']:.0%}"
        self.say(
            f"step {row['step']:>{len(str(total_steps))}}/{total_steps}  {figures}  "
            f"{speed:,.0f} tok/s  {row['time/step']:.1f}s  {_duration(left)} left{_unscored(row)}"
        )

    def evaluation(self, row: Mapping[str, Any]) -> None:
        when = f" at step {row['step']}" if "step" in row else ""
        if "loss" in row:
            self.say(f"{row['dataset']}{when}: loss {row['loss']:.4f}  ({counted(row['prompts'], 'row')})", "cyan")
            return
        spread = f" ±{row['accuracy_stderr']:.1%}" if "accuracy_stderr" in row else ""
        accuracy = f"accuracy {row['accuracy']:.1%}{spread}  " if "accuracy" in row else ""
        passes = "".join(f"{name} {value:.1%}  " for name, value in row.items() if name.startswith("pass@"))
        self.say(
            f"{row['dataset']}{when}: {accuracy}{passes}reward {row['reward/mean']:.3f}  "
            f"truncated {row['response/truncated']:.0%}  ({counted(row['prompts'], 'prompt')}{_unscored(row)})",
            "cyan",
        )

    def _print(self, text: str, style: str | None, console: Console) -> None:
        self._bar.update(self._task, visible=False)
        console.print(printable(text), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._last_line = time.monotonic()

    def _refresh(self) -> None:
        if not self._total:
            return
        text = f"{self._phase}: {self._done:,}/{self._total:,} {self._unit}"
        text += f", {self._tokens:,} tokens" if self._tokens else ""
        if self._live:
            self._bar.update(self._task, description=text, completed=self._done)
        elif time.monotonic() - self._last_line > _PLAIN_PROGRESS_SECONDS and not self._quiet:
            self._print(f"  {text}", None, self._stderr)


def _unscored(row: Mapping[str, Any]) -> str:
    if not (failures := row.get("reward/failures")):
        return ""
    return f"; {failures:,} of {counted(row['response/count'], 'rollout')} not scored"


class _WarningHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self._terminal.warn(record.getMessage())
