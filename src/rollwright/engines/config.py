"""The [engine] section."""

from typing import Annotated, Literal

from pydantic import Field

from rollwright.section import MayChange, Section


class EngineConfig(Section):
    """The sampler."""

    kind: Annotated[Literal["builtin"], MayChange] = "builtin"
    """The built-in engine runs in the trainer's process, on the learner's weights."""
    cache_gb: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Memory for keys and values, in GB. Unset: 30% of what is free once the model is loaded."""
    max_running: Annotated[int, MayChange] = Field(default=256, ge=1)
    """The most rollouts decoded at once."""
    timeout: Annotated[float, MayChange] = Field(default=3600.0, gt=0)
    """Seconds that one pass of the model, the engine's or the learner's, may take before the run is stopped."""
    transport: Annotated[Literal["auto", "disk", "stream", "restart"], MayChange] = "auto"
    """How weights reach an engine in another process: as files in the run folder, in buckets straight from the
    learner, or by starting it again on those files. `auto` takes the fastest that passes a probe."""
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
