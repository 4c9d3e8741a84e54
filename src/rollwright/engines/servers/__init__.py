"""Engines in servers of their own: vLLM, SGLang and LMDeploy."""

from rollwright.core.protocols import Host, Replica
from rollwright.engines.config import EngineConfig
from rollwright.engines.servers.backend import ServerBackend
from rollwright.engines.servers.lmdeploy import Lmdeploy
from rollwright.engines.servers.replica import ServerReplica
from rollwright.engines.servers.sglang import Sglang
from rollwright.engines.servers.spec import ServerSpec
from rollwright.engines.servers.vllm import Vllm

__all__ = ["ServerSpec", "make_replica"]

_BACKENDS: dict[str, type[ServerBackend]] = {"vllm": Vllm, "sglang": Sglang, "lmdeploy": Lmdeploy}


def make_replica(config: EngineConfig, spec: ServerSpec, index: int, host: Host) -> Replica:
    """Attached to `config.urls[index]` if there are urls. Settings that the server cannot serve raise `InputError`."""
    return ServerReplica(_BACKENDS[config.name](config, spec), index, host)
