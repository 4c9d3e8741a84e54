"""The [algorithm] and [guard] sections."""

from typing import Annotated, Literal

from pydantic import Field

from rollwright.section import MayChange, Section


class AlgorithmConfig(Section):
    """The objective. The loss is a mean over all the response tokens of an update."""

    preset: Literal["grpo"] = "grpo"
    """A rollout's advantage is its reward less its group's mean, over the group's standard deviation."""
    clip_low: float = Field(default=0.2, ge=0, lt=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: float = Field(default=0.2, ge=0)
    """The probability ratio is clipped above at 1 + clip_high. DAPO uses 0.28."""
    dual_clip: float = Field(default=3.0, gt=1)
    """Where the advantage is negative, the ratio counts up to this value and no further."""
    kl_coef: float = Field(default=0.0, ge=0)
    """Weight of the k3 KL to the initial model. Above 0, a frozen copy of that model is kept."""


class GuardConfig(Section):
    """The check that sampler and learner agree."""

    max_mismatch_kl: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Above this k3 KL the step's update is skipped, and three such steps in a row stop the run.
    Unset: 1e-4 in float32, 0.05 in bfloat16."""

    def limit(self, *, float32: bool) -> float:
        return self.max_mismatch_kl or (1e-4 if float32 else 0.05)
