"""The backend of each server that `engine.kind` can name."""

from rollwright.engines.lmdeploy import Lmdeploy
from rollwright.engines.servers.backend import ServerBackend
from rollwright.engines.sglang import Sglang
from rollwright.engines.vllm import Vllm

SERVERS: dict[str, type[ServerBackend]] = {"vllm": Vllm, "sglang": Sglang, "lmdeploy": Lmdeploy}
