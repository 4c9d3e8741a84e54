"""Engines in servers of their own: vLLM, SGLang and LMDeploy."""

from collections.abc import Sequence
from typing import Any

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

__all__ = ["ServerSpec", "make_replica", "stream_sink"]

_DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang, "lmdeploy": Lmdeploy}


def make_replica(config: EngineConfig, spec: ServerSpec, index: int, host: Host) -> Replica:
    """Attached to `config.urls[index]` if there are urls. Settings that the server cannot serve raise `InputError`."""
    return ServerReplica(_DIALECTS[config.name](config, spec), index, host)


def stream_sink(config: EngineConfig, spec: ServerSpec, replicas: Sequence[Any]) -> WeightSink | None:
    """For these replicas as they are `running` now, so ask anew for each publication. None if there is no stream."""
    if spec.device != "cuda" or not replicas:
        return None
    lives: list[Running] = [replica.running for replica in replicas]
    kind = SharingSink if spec.colocated else BroadcastSink
    servers = [server for running in lives for server in running.servers]
    return kind("+".join(running.life for running in lives), WIRES[config.name], servers, config.start_timeout)
