"""Let several programs take turns on the whole machine, so that a drift in its speed meets them all alike."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Player:
    command: Sequence[str]
    turn: float | None
    """In seconds. None: it runs to its end."""
    turns: list[tuple[float, float]] = field(default_factory=list)

    def seconds_run(self, start: float, end: float) -> float:
        """Between two readings of `time.perf_counter`, which is the same clock in every process."""
        return sum(max(0.0, min(end, until) - max(start, since)) for since, until in self.turns)


def take_turns(players: Sequence[Player]) -> None:
    processes: dict[int, subprocess.Popen[bytes]] = {}
    try:
        while waiting := [at for at in range(len(players)) if at not in processes or processes[at].returncode is None]:
            for at in waiting:
                began = time.perf_counter()
                processes[at] = processes.get(at) or subprocess.Popen(players[at].command, stdout=sys.stderr)
                processes[at].send_signal(signal.SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    processes[at].wait(players[at].turn)
                processes[at].send_signal(signal.SIGSTOP)
                players[at].turns.append((began, time.perf_counter()))
                if status := processes[at].returncode:
                    raise subprocess.CalledProcessError(status, players[at].command)
    finally:
        for process in processes.values():
            process.kill()
