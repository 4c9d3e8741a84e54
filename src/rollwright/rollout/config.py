"""The [rollout] and [eval] sections."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from rollwright.data.config import Source
from rollwright.section import MayChange, Section
from rollwright.types import Sampling


class RolloutConfig(Section):
    """How a step's responses are sampled."""

    prompts_per_step: int = Field(default=8, ge=1)
    """Groups in each step."""
    samples_per_prompt: int = Field(default=8, ge=2)
    """Rollouts in each group."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The longest response. The model's context may cut one shorter."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy, which gives a group nothing to learn from."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw only from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(default=0, ge=0)
    """Draw only from so many of the likeliest tokens. 0 keeps them all."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end a response. The token that completes one is kept and trained."""
    stop_ids: tuple[NonNegativeInt, ...] = ()
    """Token ids that end a response, besides the model's own."""

    def sampling(self, model_stop_ids: frozenset[int]) -> Sampling:
        stop_ids = model_stop_ids.union(self.stop_ids)
        return Sampling(self.max_new_tokens, self.temperature, self.top_p, self.top_k, stop_ids, self.stop)


class EvalConfig(Section):
    """Scoring on held-out prompts: before the first step, now and then, and after the last."""

    data: Source | None = None
    """A file like the training data's. From Python, also a list of rows or a `Dataset`."""
    holdout: float | None = Field(default=None, gt=0, lt=1)
    """Instead of `data`: the share of the training data to set aside."""
    every: Annotated[int, MayChange] = Field(default=10, ge=0)
    """Steps between evaluations. 0 leaves only the first and the last."""
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy. The other sampling settings are those of `[rollout]`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.data is not None and self.holdout is not None:
            raise ValueError("set eval.data or eval.holdout, not both")
        return self
