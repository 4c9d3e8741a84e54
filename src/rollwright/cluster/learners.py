"""The learner as a rank in each of several actors."""

import asyncio
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from rollwright.cluster.actors import Actor
from rollwright.cluster.placement import Place
from rollwright.core.errors import InputError, LearnerDown, RoutesLost, RunError
from rollwright.core.protocols import Progress, WeightSink
from rollwright.core.types import Batch, Update
from rollwright.learner.batching import TokenBudget, split_batch
from rollwright.learner.building import build_learner
from rollwright.learner.config import LearnerSpec
from rollwright.models.device import Device
from rollwright.models.profiler import Profiler
from rollwright.models.routing import RouteShape
from rollwright.weight_sync.broadcast import join_store, open_store

_PING_SECONDS = 5.0
_GRACE_SECONDS = 3.0


def _on_every_rank(method: str) -> Any:
    """Make a method that calls its namesake on every rank, and returns rank 0's result."""

    async def call(self: "ClusterLearner", *args: Any) -> Any:
        return (await self._all(method, *args))[0]

    return call


class ClusterLearner:
    compare = _on_every_rank("compare")
    sleep = _on_every_rank("sleep")
    wake = _on_every_rank("wake")
    save = _on_every_rank("save")
    load = _on_every_rank("load")
    set_perturbed = _on_every_rank("set_perturbed")
    export = _on_every_rank("export")
    export_adapter = _on_every_rank("export_adapter")

    def __init__(
        self, spec: LearnerSpec, places: Sequence[Place], logs: Path, progress: Progress, silence: float
    ) -> None:
        """A rank that does not answer for `silence` seconds counts as dead."""
        self._spec, self._progress, self._address, self._silence = spec, progress, places[0].address, silence
        self._ranks = [Actor(f"learner-{rank}", place, logs, LearnerDown) for rank, place in enumerate(places)]
        self._in_order = asyncio.Lock()  # every rank must get the collectives in the same order
        self._budget = TokenBudget(1, None)
        self.routers: RouteShape | None = None
        self.version: int | None = None

    async def start(self, timeout: float) -> None:
        """`timeout` is for one pass of the model."""
        await asyncio.gather(*(rank.build(_Rank, self._spec, timeout) for rank in self._ranks))
        port = await self._ranks[0].call("open", self._address)
        joined = await self._each("join", [(rank, self._address, port) for rank in range(len(self._ranks))])
        self._budget, self.routers = joined[0]

    async def update(self, batch: Batch) -> Update:
        sizes = self._spec.sizes
        shares = split_batch(batch, self._spec.settings, self._budget, sizes.shares)
        self._progress.begin("learning", 0, "")
        by_rank = [shares[rank // (sizes.tp * sizes.cp)] for rank in range(sizes.ranks)]
        updates = await self._each("learn", [(batch.step, share, batch.trained_tokens) for share in by_rank])
        self.version = batch.step
        update: Update = updates[0]
        return update

    async def send_weights(self, sink: WeightSink) -> None:
        await self._all("send_weights", sink, to_the_end=True)

    async def peak_bytes(self) -> int:
        return int(max(await self._all("peak_bytes")))

    async def profile(self, path: Path | None) -> None:
        await self._each("profile", [(path and Path(f"{path}-{rank.name}"),) for rank in self._ranks])

    def close(self) -> None:
        for rank in self._ranks:
            rank.kill()

    async def _all(self, method: str, *args: Any, to_the_end: bool = False) -> list[Any]:
        return await self._each(method, [args] * len(self._ranks), to_the_end=to_the_end)

    async def _each(self, method: str, arguments: Sequence[Sequence[Any]], *, to_the_end: bool = False) -> list[Any]:
        """When one rank raises, the others wait for it in a collective, unless the method goes `to_the_end` anyway."""
        until = asyncio.ALL_COMPLETED if to_the_end else asyncio.FIRST_EXCEPTION
        async with self._in_order:
            pairs = zip(self._ranks, arguments, strict=True)
            calls = [asyncio.create_task(rank.call(method, *args)) for rank, args in pairs]
            try:
                while True:
                    done, pending = await asyncio.wait(calls, timeout=_PING_SECONDS, return_when=until)
                    errors = [error for call in calls if call in done and (error := call.exception())]
                    if not (errors or pending):
                        return [call.result() for call in calls]
                    if errors and not isinstance(errors[0], InputError | RunError | OSError):
                        await asyncio.sleep(_GRACE_SECONDS)  # a rank's death first shows as a broken collective
                    await self._require_alive()
                    if lost := [error for error in errors if isinstance(error, RoutesLost)]:
                        raise LearnerDown(str(lost[0])) from lost[0]  # part of a step is done, so none may be saved
                    if errors and not (to_the_end and pending):
                        raise errors[0]
            finally:
                for call in calls:
                    call.cancel()
                await asyncio.gather(*calls, return_exceptions=True)

    async def _require_alive(self) -> None:
        for rank in self._ranks:
            try:
                async with asyncio.timeout(self._silence):
                    await rank.ping()
            except TimeoutError:
                raise LearnerDown(f"{rank.name} has not answered for {self._silence:g} s (cluster.timeout).") from None


class _Rank:
    """One rank, in its actor. A method that it does not define is the learner's."""

    def __init__(self, spec: LearnerSpec, timeout: float) -> None:
        os.environ.update(spec.nccl_variables)
        self._spec, self._timeout, self._device = spec, timeout, Device(spec.model, timeout)
        self.profile, self.peak_bytes = Profiler(self._device).switch, self._device.peak_bytes
        self._store: TCPStore | None = None
        self._learner: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    async def open(self, address: str) -> int:
        self._store = open_store(address, self._timeout)
        return int(self._store.port)

    async def join(self, rank: int, address: str, port: int) -> tuple[TokenBudget, RouteShape | None]:
        await self._device.prepare(partial(self._join, rank, address, port))
        return self._learner.budget, self._learner.routers

    def _join(self, rank: int, address: str, port: int) -> None:
        if (ranks := self._spec.sizes.ranks) > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")  # it sees only its own GPU
            # transformers makes its subgroups with PyTorch's defaults, of which NCCL's is ten minutes.
            defaults: Any = dist.distributed_c10d
            defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = timedelta(seconds=self._timeout)
            dist.init_process_group(
                "nccl" if self._device.torch.type == "cuda" else "gloo",
                store=self._store or join_store(address, port, self._timeout),
                rank=rank,
                world_size=ranks,
            )
        self._learner = build_learner(self._spec, self._device, Progress())
