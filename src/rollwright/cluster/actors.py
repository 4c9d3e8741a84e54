"""A process on the cluster that holds one object, whose methods can be called from here."""

import asyncio
import inspect
import io
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollwright.cluster.placement import Place
from rollwright.core.errors import RunError
from rollwright.runtime.memory import memory_now
from rollwright.runtime.trace import Recording, Span, absorb, current_track, recording

_BUILD_SECONDS = 900
"""The time that a process has to start and import torch, perhaps from a slow shared disk."""
_SMALL_REPLIES = {"RAY_max_direct_call_object_size": "256"}
"""Ray would send every result of up to 100 kB to its caller, wanted or not. It reads this as a process starts."""
_MEMORY_SECONDS = 2.0

Split = Callable[[Any], tuple[Any, Any]]
MEMORY: dict[str, float] = {}
"""Metrics that come with the actors' answers, so that no step waits to ask for them."""


class Actor:
    def __init__(
        self, name: str, place: Place | None, logs: Path, down: type[RunError], *, leaves_results: bool = False
    ) -> None:
        """Without a place it goes to any node. `down` is raised once the process is gone.

        `leaves_results` is for an actor that is called with `call_and_leave`.
        """
        self.name, self._down, self._log = name, down, logs / f"{name}.log"
        variables = {}
        if place is not None:  # set here and not by Ray, which cannot give two processes the very same GPU
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(filter(None, place.gpus))
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(place.threads))
        holder: Any = ray.remote(_ActorProcess)
        # By its node and not its bundle, which Ray moves to other GPUs when the node is lost. It then fails at once.
        strategy = "SPREAD" if place is None else NodeAffinitySchedulingStrategy(place.node, soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": strategy}
        if leaves_results:
            options["runtime_env"] = {"env_vars": _SMALL_REPLIES}
        self._handle = holder.options(**options).remote(name, self._log, Path.cwd(), variables)

    async def build(self, factory: Callable[..., Any], *args: Any, timeout: float | None = _BUILD_SECONDS) -> None:
        """Make the object that the actor holds. The factory may be async."""
        try:
            async with asyncio.timeout(timeout):
                await self._settle(self._handle.build.remote(factory, *args))
        except TimeoutError:
            raise self._down(f"{self.name} did not start within {timeout} s. Its log is {self._log}.") from None

    async def call(self, method: str, *args: Any) -> Any:
        result, spans, memory = await self._settle(self._handle.call_and_report.remote(current_track(), method, *args))
        absorb(spans)
        MEMORY.update(memory)
        return result

    async def call_and_leave(self, split: Split, method: str, *args: Any) -> tuple[Any, object]:
        """Split the result in two there. The second half stays in that node's object store, and a reference comes back.

        A call's results belong to the caller, so it outlives the actor, as what the actor stored itself would not.
        """
        wanted, left = self._handle.call_and_split.options(num_returns=2).remote(split, method, *args)
        return await self._settle(wanted), left

    async def ping(self) -> None:
        await self._settle(self._handle.ping.remote())

    def kill(self) -> None:
        ray.kill(self._handle)

    async def _settle(self, result: Any) -> Any:
        try:
            return await result
        except asyncio.CancelledError:
            if ray.is_initialized():
                ray.cancel(result)
            raise
        except RayTaskError as error:
            cause: BaseException = error.cause
            raise cause from RunError(f"In {self.name}:\n{error}")
        except RayError as error:
            raise self._down(f"{self.name} has died. Its log is {self._log}.") from error


class _ActorProcess:
    """It is made before torch is imported, so the variables that it sets still count."""

    def __init__(self, name: str, log: Path, home: Path, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(number, "a", closefd=False), errors="replace", write_through=True)
            for number in (1, 2)
        )
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
        if home.is_dir():
            os.chdir(home)
        print(f"Process {os.getpid()} on node {ray.get_runtime_context().get_node_id()}")
        self._held: Any = None
        self._spans, self._measured = Recording(name), -math.inf

    async def build(self, factory: Callable[..., Any], *args: Any) -> None:
        self._held = await _awaited(factory(*args))

    async def call(self, method: str, *args: Any) -> Any:
        return await _awaited(getattr(self._held, method)(*args))

    async def call_and_split(self, split: Split, method: str, *args: Any) -> tuple[Any, Any]:
        return split(await self.call(method, *args))

    async def call_and_report(
        self, track: str | None, method: str, *args: Any
    ) -> tuple[Any, list[Span], dict[str, float]]:
        with recording(self._spans, track):
            result = await self.call(method, *args)
        memory = {}
        if time.monotonic() - self._measured > _MEMORY_SECONDS:
            memory, self._measured = memory_now(self._spans.process), time.monotonic()
        return result, self._spans.drain(), memory

    async def ping(self) -> None:
        pass


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
