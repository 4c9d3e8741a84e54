"""Copy the metrics to TensorBoard and Weights & Biases, on threads that the run never waits for until its end."""

import hashlib
import logging
import math
import queue
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rollwright.runs.config import LogConfig

log = logging.getLogger(__name__)

_BACKLOG = 1000
_CLOSING_SECONDS = 60.0


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, folder: Path, project: str, began: str, config: Mapping[str, Any]) -> None:
        import wandb

        # Its console capture would take over the terminal. Its metadata, and the code and the diff that it can save,
        # hold the command line and the config as they were typed, with any key.
        options = wandb.Settings(console="off", silent=True, x_disable_meta=True, save_code=False, disable_git=True)
        same_run: dict[str, Any] = {
            "id": hashlib.sha256(f"{folder.name} {began}".encode()).hexdigest()[:16],
            "resume": "allow",
        }
        self._run = wandb.init(
            project=project,
            name=folder.name,
            dir=folder,
            config=dict(config),
            settings=options,
            reinit="create_new",
            **same_run,
        )
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back, as a resume does

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, config: LogConfig, folder: Path, first_step: int, began: str, stored: Mapping[str, Any]) -> None:
        """`stored` is the whole config, as run.json has it."""
        chosen: dict[str, Callable[[], Tracker]] = {}
        if config.tensorboard:
            chosen["tensorboard"] = partial(_TensorBoard, folder, first_step)
        if config.wandb is not None:
            chosen["wandb"] = partial(_Wandb, folder, config.wandb, began, stored)
        self._feeds = [_Feed(name, make) for name, make in chosen.items()]

    def write(self, row: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "step"}
        for feed in self._feeds:
            feed.put((row["step"], {prefix + name: value for name, value in numbers.items() if math.isfinite(value)}))

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()


class _Feed:
    def __init__(self, name: str, make: Callable[[], Tracker]) -> None:
        self._name, self._is_on = name, True
        self._rows: queue.SimpleQueue[tuple[int, Mapping[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[make], name=f"rollwright-{name}", daemon=True)
        self._thread.start()

    def put(self, row: tuple[int, Mapping[str, float]]) -> None:
        if self._is_on and self._rows.qsize() >= _BACKLOG:
            self._give_up(f"It is {_BACKLOG} rows behind.")
        if self._is_on:
            self._rows.put(row)

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(_CLOSING_SECONDS if self._is_on else 0)
        if self._is_on and self._thread.is_alive():
            self._give_up(f"It did not finish within {_CLOSING_SECONDS:g} s.")

    def _serve(self, make: Callable[[], Tracker]) -> None:
        try:
            tracker = make()
            try:
                while row := self._rows.get():
                    tracker.write(*row)
            finally:
                tracker.close()
        except ImportError:
            self._give_up(f"Install `rollwright[{self._name}]`.")
        except (Exception, SystemExit) as error:
            self._give_up(f"{type(error).__name__}: {error}")

    def _give_up(self, reason: str) -> None:
        self._is_on = False
        log.warning("The run goes on without log.%s; metrics.jsonl has it all. %s", self._name, reason)
