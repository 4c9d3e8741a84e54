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
