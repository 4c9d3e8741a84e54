"""The [algorithm], [correction] and [guard] sections."""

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
    """Weight of the k3 KL to the initial model. Above 0, a frozen copy of that model is kept, except under LoRA."""


class CorrectionConfig(Section):
    """Importance weights on the loss: the learner's probability before the step's updates, over the sampler's."""

    level: Literal["token", "sequence", "geometric", "none"] = "token"
    """A token's weight is its own ratio, the product over its sequence, that product's geometric mean, or 1."""
    mode: Literal["truncate", "mask", "both"] = "truncate"
    """A weight out of bounds is moved to the bound, or set to 0, or each by its own bounds."""
    truncate_low: float = Field(default=0.0, ge=0, le=1)
    """A smaller weight is raised to this."""
    truncate_high: float = Field(default=2.0, ge=1)
    """A larger weight is lowered to this."""
    mask_low: float = Field(default=0.5, ge=0, lt=1)
    """A smaller weight becomes 0."""
    mask_high: float = Field(default=5.0, gt=1)
    """A larger weight becomes 0."""
    veto_low: float = Field(default=0.0, ge=0, lt=1)
    """A whole sequence gets the weight 0 if any of its tokens has a smaller ratio."""
    veto_high: float | None = Field(default=None, gt=1)
    """The same for a larger ratio."""


class GuardConfig(Section):
    """The check that sampler and learner agree."""

    max_mismatch_kl: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Above this k3 KL the step's update is skipped, and three such steps in a row stop the run.
    Unset: 1e-4 in float32, 0.05 in bfloat16."""

    def limit(self, *, float32: bool) -> float:
        return self.max_mismatch_kl or (1e-4 if float32 else 0.05)
