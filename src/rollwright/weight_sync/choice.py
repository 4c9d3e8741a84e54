"""Which ways of sending weights are worth a test. A way that cannot work may hang or kill a server if it is tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rollwright.core.protocols import WeightReceiver, WeightSink
from rollwright.engines.backends import SERVERS
from rollwright.engines.config import EngineConfig, EngineSpec
from rollwright.engines.servers.backend import ServerBackend, WeightApi
from rollwright.engines.servers.preflight import PythonEnvironment
from rollwright.weight_sync.broadcast import BroadcastSink
from rollwright.weight_sync.cuda_ipc import IpcSink

MakeSink = Callable[[Sequence[WeightReceiver]], WeightSink]


@dataclass(frozen=True)
class Candidates:
    adapter: bool = False
    streams: Mapping[str, MakeSink] = field(default_factory=dict)
    """The streams that may work, by the name of their carrier, such as "NCCL". The fastest comes first."""
    ruled_out: Sequence[str] = ()
    """Why faster ways are not among them."""
    files: bool = True
    """Whether a model folder can reach the engines."""


def find_candidates(
    config: EngineConfig, spec: EngineSpec, actor_timeout: float, ours: PythonEnvironment, theirs: PythonEnvironment
) -> Candidates:
    """`ours` is the learner's environment, and `theirs` a server's."""
    if config.is_own:
        return Candidates(ruled_out=[f"{config.name} takes only folders"])
    if not config.is_server:
        if spec.colocated and spec.on_gpu:
            return Candidates(ruled_out=["NCCL cannot join two processes on one GPU"])
        return Candidates(
            streams={"NCCL" if spec.on_gpu else "gloo": partial(BroadcastSink, WeightApi(), actor_timeout)}
        )
    backend = SERVERS[config.name](config, spec)
    streams, no_stream = _streams_to(backend, ours, theirs)
    no_adapter = None if spec.adapter is None else backend.why_no_adapter()
    takes_files = not config.urls or backend.load(Path()) is not None
    return Candidates(backend.takes_adapter, streams, [each for each in (no_adapter, no_stream) if each], takes_files)


def _streams_to(
    backend: ServerBackend, ours: PythonEnvironment, theirs: PythonEnvironment
) -> tuple[dict[str, MakeSink], str]:
    """Return the streams, and why the fastest is not among them."""
    config, spec = backend.config, backend.spec
    if not spec.on_gpu:
        return {}, f"{config.name} takes a stream only from a GPU"
    if spec.colocated:
        is_older = theirs.has_older_torch_than(ours)
        return {"CUDA IPC": partial(IpcSink, backend, config.start_timeout, bare_handles=is_older)}, ""
    broadcast = partial(BroadcastSink, backend, config.start_timeout)
    by_gloo: dict[str, MakeSink] = {} if backend.calls_nccl_itself else {"gloo": partial(broadcast, by_gloo=True)}
    if ours.nccl and theirs.nccl and ours.nccl != theirs.nccl:
        return by_gloo, f"the server has NCCL {theirs.nccl} and the learner {ours.nccl}"
    if config.deterministic:
        return by_gloo, "a deterministic server sets NCCL up in a way of its own"
    return {"NCCL": broadcast, **by_gloo}, ""
