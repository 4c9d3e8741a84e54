"""Engines in servers of their own: vLLM, SGLang and LMDeploy."""

from collections.abc import Sequence

from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.spec import ServerSpec
from rollwright.protocols import Host, Replica, WeightSink

__all__ = ["ServerSpec", "make_replica", "stream_sink"]


def make_replica(config: EngineConfig, spec: ServerSpec, index: int, host: Host) -> Replica:
    """Attached to `config.urls[index]` if there are urls. Settings that the server cannot serve raise `InputError`."""
    raise NotImplementedError


def stream_sink(config: EngineConfig, spec: ServerSpec, replicas: Sequence[Replica]) -> WeightSink | None:
    """For these replicas as they are now, so ask again for each publication. None where nothing can be streamed."""
    return None
