"""Engines in servers of their own: vLLM, SGLang and LMDeploy."""

from collections.abc import Sequence

from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.dialect import Dialect
from rollwright.engines.servers.lmdeploy import Lmdeploy
from rollwright.engines.servers.processes import Running
from rollwright.engines.servers.replica import ServerReplica
from rollwright.engines.servers.sglang import Sglang
from rollwright.engines.servers.spec import ServerSpec
from rollwright.engines.servers.streams.sinks import BroadcastSink, SharingSink
from rollwright.engines.servers.streams.wires import WIRES
from rollwright.engines.servers.vllm import Vllm
from rollwright.protocols import Host, Replica, WeightSink

__all__ = ["ServerSpec", "make_replica", "sink_to", "stream_sink"]

_DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "lmdeploy": Lmdeploy}


def make_replica(config: EngineConfig, spec: ServerSpec, index: int, host: Host) -> Replica:
    """Attached to `config.urls[index]` if there are urls. Settings that the server cannot serve raise `InputError`."""
    return ServerReplica(_DIALECTS[config.name](config, spec), index, host)


def stream_sink(config: EngineConfig, spec: ServerSpec, replicas: Sequence[Replica]) -> WeightSink | None:
    """For these replicas as they are now, so ask again for each publication. None where nothing can be streamed."""
    own = [replica for replica in replicas if isinstance(replica, ServerReplica)]
    if spec.device != "cuda" or len(own) < len(replicas):
        return None
    return sink_to(config, spec, [replica.running for replica in own])


def sink_to(config: EngineConfig, spec: ServerSpec, lives: Sequence[Running]) -> WeightSink | None:
    if spec.device != "cuda" or not lives:
        return None
    kind = SharingSink if spec.colocated else BroadcastSink
    servers = [server for running in lives for server in running.servers]
    return kind("+".join(running.life for running in lives), WIRES[config.name], servers, config.start_timeout)
