"""Copy the metrics to TensorBoard and Weights & Biases, on threads that the run never waits for until its end."""

import hashlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Point = tuple[int, Mapping[str, float]]
"""A step, and the metrics' values at it."""

_BACKLOG = 1000
_CLOSING_SECONDS = 60.0


def send_to_tensorboard(points: Iterable[Point], out: Path, first_step: int) -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(out / "tensorboard"), purge_step=first_step) as writer:
        for step, values in points:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()


def send_to_wandb(points: Iterable[Point], out: Path, project: str, began: str, config: dict[str, Any]) -> None:
    import wandb

    # Its console capture would take over the terminal. Its metadata, and the code and the diff that it can save,
    # hold the command line and the config as they were typed, with any key.
    settings = wandb.Settings(console="off", silent=True, x_disable_meta=True, save_code=False, disable_git=True)
    run_id = hashlib.sha256(f"{out.name} {began}".encode()).hexdigest()[:16]  # a resume goes on in the same run
    options: dict[str, Any] = {"id": run_id, "resume": "allow", "reinit": "create_new", "settings": settings}
    run = wandb.init(project=project, name=out.name, dir=out, config=config, **options)
    try:
        run.define_metric("*", step_metric="step")  # its own step cannot go back, as a resume does
        for step, values in points:
            run.log({"step": step, **values})
    finally:
        run.finish()


class Tracker:
    """Feeds points to `send`. A tracker that is missing, fails or hangs gets one warning, and the run goes on."""

    def __init__(self, name: str, send: Callable[..., None], *arguments: Any) -> None:
        self._name, self._is_on = name, True
        self._points: queue.SimpleQueue[Point | None] = queue.SimpleQueue()
        # An executor's thread is no daemon, so one that hangs would keep the process from ending.
        self._thread = threading.Thread(target=self._run, args=[send, *arguments], name=name, daemon=True)
        self._thread.start()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._is_on and self._points.qsize() >= _BACKLOG:
            self._give_up(f"It is {_BACKLOG} rows behind.")
        if self._is_on:
            self._points.put((step, values))

    def close(self) -> None:
        self._points.put(None)
        self._thread.join(_CLOSING_SECONDS if self._is_on else 0)
        if self._is_on and self._thread.is_alive():
            self._give_up(f"It did not finish within {_CLOSING_SECONDS:g} s.")

    def _run(self, send: Callable[..., None], *arguments: Any) -> None:
        try:
            send(iter(self._points.get, None), *arguments)
        except ImportError:
            self._give_up(f"Install `rollwright[{self._name}]`.")
        except (Exception, SystemExit) as error:
            self._give_up(f"{type(error).__name__}: {error}")

    def _give_up(self, reason: str) -> None:
        self._is_on = False
        log.warning("The run goes on without log.%s; metrics.jsonl has it all. %s", self._name, reason)
