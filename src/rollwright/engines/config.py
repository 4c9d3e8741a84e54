"""The [engine] section, and what else an engine must know of the run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rollwright.core.requests import Sampling
from rollwright.core.section import Function, MayChange, Section
from rollwright.core.types import Segment
from rollwright.models.config import ModelConfig
from rollwright.runtime.plugins import name_of

if TYPE_CHECKING:
    from rollwright.models.routing import RouteShape

TOKEN_VARIABLE = "ROLLWRIGHT_ENGINE_TOKEN"
_SERVERS = ("vllm", "sglang", "lmdeploy")
_KINDS = ("builtin", *_SERVERS)
_FOR_LAUNCHING = ("python", "options", "prefill", "decode")
_FOR_SERVERS = (*_FOR_LAUNCHING, "urls", "tp", "ep")


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        raise ValueError(f"should be like http://host:8000, with any token in {TOKEN_VARIABLE}")
    return url.rstrip("/")


def _check_kind(kind: Any) -> Any:
    if isinstance(kind, str) and kind not in _KINDS and ":" not in kind:
        raise ValueError(f"should be {', '.join(map(repr, _KINDS))}, or your own as 'file.py:Class'")
    return kind


class EngineConfig(Section):
    """The sampler."""

    kind: Annotated[Function, AfterValidator(_check_kind), MayChange] = "builtin"
    """`builtin` runs in the trainer's process, on the learner's weights. `vllm`, `sglang` and `lmdeploy` are
    [servers](engines.md), which the run launches. Or [your own class](extending.md#engine), named as a reward is."""
    urls: Annotated[tuple[Annotated[str, AfterValidator(_check_url)], ...], MayChange] = ()
    """Servers that are already running, to use and not to launch. Their token is read from
    `ROLLWRIGHT_ENGINE_TOKEN`."""
    python: Annotated[str | None, MayChange] = Field(default=None, min_length=1)
    """The interpreter of the environment that holds the server. Unset: the run's own."""
    tp: Annotated[int, MayChange] = Field(default=1, ge=1)
    """GPUs that a server splits each layer over."""
    ep: Annotated[int, MayChange] = Field(default=1, ge=1)
    """GPUs that a server spreads the experts over: 1, or a multiple of `tp`."""
    prefill: Annotated[int, MayChange] = Field(default=0, ge=0)
    """With `decode`: each engine is so many servers that only read prompts, behind the engine's own router."""
    decode: Annotated[int, MayChange] = Field(default=0, ge=0)
    """With `prefill`: and so many that only generate."""
    deterministic: Annotated[bool, MayChange] = False
    """Turn on a server's batch-invariant kernels and seed each request, so that a rerun samples the same tokens.
    The built-in engine needs no such setting."""
    options: Annotated[dict[str, Any], MayChange] = Field(default_factory=dict)
    """The server's own flags, without the dashes, such as `{"gpu_memory_utilization": 0.6}`. For your own engine,
    its keyword arguments."""
    start_timeout: Annotated[float, MayChange] = Field(default=1800.0, gt=0)
    """Seconds that a server has to start, or to load weights."""
    cache_gb: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Memory for keys, values and recurrent states, in GB on each GPU. Unset: what the [memory plan](gpu.md) leaves.
    A server on GPUs of its own makes its own choice, and vLLM on a CPU takes 2."""
    max_running: Annotated[int, MayChange] = Field(default=256, ge=1)
    """The most rollouts decoded at once, by each engine."""
    timeout: Annotated[float, MayChange] = Field(default=3600.0, gt=0)
    """Seconds that one pass of the model, the engine's or the learner's, may take before the run is stopped."""
    transport: Annotated[Literal["auto", "adapter", "stream", "disk", "restart"], MayChange] = "auto"
    """How weights reach an engine in another process: as the LoRA adapter alone, in buckets straight from the
    learner, as files in the run folder, or by starting it again on those files. `auto` takes the first of these that
    passes a probe."""
    health_interval: Annotated[float, MayChange] = Field(default=10.0, gt=0)
    """Seconds between health checks of such an engine."""
    health_timeout: Annotated[float, MayChange] = Field(default=30.0, gt=0)
    """Seconds that it has to answer one."""
    health_first_wait: Annotated[float, MayChange] = Field(default=30.0, ge=0)
    """Seconds after its start in which a miss is not counted."""
    health_misses: Annotated[int, MayChange] = Field(default=3, ge=1)
    """After so many misses in a row it leaves the pool, and is started again."""
    max_restarts: Annotated[int, MayChange] = Field(default=5, ge=0)
    """Of all engines together. One more failure stops the run."""

    @property
    def is_own(self) -> bool:
        return self.kind not in _KINDS

    @property
    def is_server(self) -> bool:
        return self.kind in _SERVERS

    @property
    def is_external(self) -> bool:
        """Whether the engine is external: on devices that the run does not give out. This is not `colocate = false`."""
        return bool(self.urls) or self.is_own

    @property
    def name(self) -> str:
        return self.kind.rpartition(":")[2] if isinstance(self.kind, str) else name_of(self.kind)

    @property
    def server_gpus(self) -> int:
        return max(self.tp, self.ep)

    @property
    def dp(self) -> int:
        """The data-parallel ranks of a server's attention, each of which has its own requests and cache."""
        return self.server_gpus // self.tp

    @property
    def flags(self) -> dict[str, Any]:
        """A server's `options`, however their names were spelled."""
        return {name.lstrip("-").replace("-", "_"): value for name, value in self.options.items()}

    @property
    def gpus(self) -> int:
        """The GPUs that one replica needs."""
        return self.server_gpus * (self.prefill + self.decode or 1)

    @model_validator(mode="after")
    def _supported(self) -> Self:
        changed = self.model_dump(include=set(_FOR_SERVERS), exclude_defaults=True)
        chosen = [key for key in _FOR_SERVERS if key in changed and not (self.is_own and key == "options")]
        if chosen and not self.is_server:
            raise ValueError(f"engine.{chosen[0]} is for a server, so set engine.kind to vllm, sglang or lmdeploy")
        if self.urls and (idle := [key for key in chosen if key in _FOR_LAUNCHING]):
            raise ValueError(
                f"engine.{idle[0]} is for launching a server, and those of engine.urls are running already"
            )
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("engine.urls names a server twice")
        if self.ep > 1 and self.ep % self.tp:
            raise ValueError(f"engine.ep is {self.ep}, but must be 1 or a multiple of engine.tp, which is {self.tp}")
        if bool(self.prefill) != bool(self.decode):
            raise ValueError("set both engine.prefill and engine.decode, or neither")
        return self


@dataclass(frozen=True)
class CacheSize:
    """What the memory plan gives each data-parallel rank of a server."""

    nbytes: int
    """On each of its GPUs, for the tokens and the states together."""
    tokens: int
    states: int
    """Slots for a recurrent state. A model without linear attention has none."""
    running: int
    prefill_tokens: int
    """The most that one pass reads."""


@dataclass(frozen=True)
class AdapterShape:
    rank: int
    targets: frozenset[str]
    """The last part of each adapted module's name, or `vision` for one outside the decoder."""


@dataclass(frozen=True)
class EngineSpec:
    """What an engine in another process must know of the run, beyond the [engine] section."""

    model: ModelConfig
    """Its device and its dtype are never `auto`."""
    sampling: Sampling
    """The training's settings, which decide the kind of logprobs that a server is launched to give."""
    logs: Path
    routes: "RouteShape | None" = None
    """The learner's `routers`, if routes are to be recorded."""
    colocated: bool = False
    """Whether the learner uses the same devices, so that sleeping must free their memory."""
    seed: int = 0
    image_options: dict[str, Any] | None = None
    """The settings of the image processor, if the model has one."""
    sample_image: Segment | None = None
    family: str = ""
    """The `model_type` of the model's config."""
    is_hybrid: bool = False
    """Whether some layers have linear attention."""
    adapter: AdapterShape | None = None
    cache: CacheSize | None = None
    """Unset: a server sizes its own."""
    nccl_variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables in which the two ends of a broadcast must agree. The learner is given them too."""

    @property
    def on_gpu(self) -> bool:
        return self.model.device.startswith("cuda")
