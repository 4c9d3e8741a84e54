"""The [rollout], [eval] and [batches] sections."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from rollwright.core.requests import Sampling
from rollwright.core.section import Function, MayChange, Section
from rollwright.data.config import NamedReading, Reading, Source

MAX_SAMPLES_PER_PROMPT = 16_384
MAX_NEW_TOKENS, MAX_NEW_TOKENS_TO_THINK = 512, 4096


class RolloutConfig(Section):
    """How a step's responses are sampled."""

    prompts_per_step: int = Field(default=8, ge=1)
    """Groups in each step. For `sft`, rows."""
    samples_per_prompt: int = Field(default=8, ge=1, le=MAX_SAMPLES_PER_PROMPT)
    """Rollouts in each group."""
    max_new_tokens: int = Field(default=MAX_NEW_TOKENS, ge=1)
    """The longest response. Unset, it is 4096 where the chat template has the model think. The model's context
    may cut one shorter."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy, which gives a group nothing to learn from."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw only from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(default=0, ge=0)
    """Draw only from so many of the likeliest tokens. 0 keeps them all."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Draw only from the tokens that have at least this share of the likeliest one's probability."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Texts that end a response. The token that completes one is kept and trained."""
    stop_ids: tuple[NonNegativeInt, ...] = ()
    """Token ids that end a response, besides the model's own."""
    oversample: float = Field(default=0.0, ge=0)
    """Extra groups in flight, as a share of `prompts_per_step`: 1.0 doubles them. A step ends once enough are
    complete, and the rest are held over. 0 is synchronous."""
    synchronous_steps: Annotated[int | None, MayChange] = Field(default=None, ge=0)
    """So many of the run's first batches are neither over-sampled nor sampled ahead, since that is where
    [stale batches](learning.md#stale-batches) cost most. Unset: a third of the run, up to 10."""
    partial: bool = False
    """An interrupted rollout goes on from its last token, and does not start again."""
    max_staleness: int | None = Field(default=None, ge=0)
    """A group expires once its oldest token is more versions old than this. Unset: twice `oversample`, rounded up,
    plus `sync_interval` - 1, plus 1 where generation overlaps learning."""
    max_token_staleness: int | None = Field(default=None, ge=0)
    """Older tokens stay in the context and get no loss. Unset: every token is trained."""
    tail_batch_size: int | None = Field(default=None, ge=1)
    """Once so many prompts have expired, a step draws them again and waits for them. Unset: half a step's prompts."""
    screen_samples: int | None = Field(default=None, ge=2)
    """A prompt gets so many samples first, and the rest of its group only if their rewards differ. Unset: the whole
    group at once."""
    skip_epochs: int = Field(default=0, ge=0, le=64)
    """A prompt whose rewards were all equal is skipped for a random number of epochs, and at most this many."""
    filter: Function | None = None
    """`dapo` replaces each group whose rewards are all equal, and `none` keeps all. Or your own function, named as a
    reward is, which takes a group and returns whether to train it."""
    filter_timeout: Annotated[float, MayChange] = Field(default=120.0, gt=0)
    """Seconds for one call of your own filter."""
    max_filtered: Annotated[int | None, MayChange] = Field(default=None, ge=1)
    """The run stops if the filter rejects more groups in one step. Unset: 16 for each of a step's prompts."""
    sync_interval: int = Field(default=1, ge=1)
    """Steps between publications of the weights to the engine. An evaluation publishes them too."""
    retries: Annotated[int, MayChange] = Field(default=1, ge=0)
    """Further tries for a rollout whose generation or reward fails."""
    timeout: Annotated[float, MayChange] = Field(default=14400.0, gt=0)
    """Seconds for one try at generating a rollout, its wait for the engine included."""

    @model_validator(mode="after")
    def _fresh_tokens_can_be_trained(self) -> Self:
        for name in ("max_staleness", "max_token_staleness"):
            if (limit := getattr(self, name)) is not None and limit < self.sync_interval - 1:
                raise ValueError(
                    f"rollout.sync_interval is {self.sync_interval}, so even new tokens can be "
                    f"{self.sync_interval - 1} versions old, but rollout.{name} is {limit}"
                )
        return self

    @model_validator(mode="after")
    def _screening_is_a_part(self) -> Self:
        if self.screen_samples is not None and self.screen_samples >= self.samples_per_prompt:
            raise ValueError(
                f"rollout.screen_samples is {self.screen_samples}, and must be below rollout.samples_per_prompt, "
                f"which is {self.samples_per_prompt}"
            )
        return self

    @property
    def selects_prompts(self) -> bool:
        return bool(self.screen_samples or self.skip_epochs)

    @property
    def groups_in_flight(self) -> int:
        return self.prompts_per_step + math.ceil(round(self.oversample * self.prompts_per_step, 9))

    @property
    def staleness_limit(self) -> int:
        usual = math.ceil(2 * self.oversample) + self.sync_interval - 1
        return usual if self.max_staleness is None else self.max_staleness

    @property
    def tail_trigger(self) -> int:
        return self.tail_batch_size or math.ceil(self.prompts_per_step / 2)

    @property
    def filter_budget(self) -> int:
        return self.max_filtered or 16 * self.prompts_per_step

    def overlapped(self) -> Self:
        """The settings under overlap, where each publication interrupts rollouts and each batch is a version older."""
        limit = self.staleness_limit + (self.max_staleness is None)
        return self.model_copy(update={"partial": True, "max_staleness": limit})

    def sampling(self, model_stop_ids: frozenset[int]) -> Sampling:
        stop_ids = model_stop_ids.union(self.stop_ids)
        return Sampling(self.max_new_tokens, self.temperature, self.top_p, self.top_k, stop_ids, self.stop, self.min_p)


class EvalSampling(Section):
    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES_PER_PROMPT)
    """Rollouts for each prompt. Above 1, pass@k is reported. Unset: 1."""
    temperature: float | None = Field(default=None, ge=0)
    """Unset: 0, which is greedy, or that of `[rollout]` where there are several samples."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Unset: that of `[rollout]`."""
    top_k: int | None = Field(default=None, ge=0)
    """Unset: that of `[rollout]`."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Unset: that of `[rollout]`."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """Unset: that of `[rollout]`."""

    def chosen(self) -> dict[str, Any]:
        return {name: value for name in EvalSampling.model_fields if (value := getattr(self, name)) is not None}


class EvalSet(NamedReading, EvalSampling):
    pass


class EvalConfig(EvalSampling):
    """Scoring on held-out prompts: before the first step, now and then, and after the last."""

    data: Source | None = None
    """A source like `data.path`, which is read in the same way."""
    sets: tuple[EvalSet, ...] = ()
    """Instead of `data`: several tables, each with a `path`, and perhaps a `name` and its own values of the sampling
    keys above and of the keys that a source in `data.sources` has."""
    holdout: float | None = Field(default=None, gt=0, lt=1)
    """Instead of either: the share of the training data to set aside."""
    allow_overlap: bool = False
    """Train also on the rows whose prompts are held out. The held-out score then says little of new prompts."""
    every: Annotated[int, MayChange] = Field(default=10, ge=0)
    """Steps between evaluations. 0 leaves only the first and the last."""
    limit: int | None = Field(default=None, ge=1)
    """Score at most so many rows of each set. They are a random choice that is the same in every run."""
    keep_best: Annotated[bool, MayChange] = True
    """Keep the model of the best evaluation so far in `best/`. With no held-out data, that of the checkpoint with the
    best training reward."""
    patience: Annotated[int | None, MayChange] = Field(default=None, ge=1)
    """End the run once so many evaluations in a row have not been better than the best."""

    @property
    def is_set(self) -> bool:
        return self.data is not None or self.holdout is not None or bool(self.sets)

    def chosen_for(self, source: Reading) -> dict[str, Any]:
        """Return the sampling keys that are set for a held-out source. A table of `sets` may have its own."""
        return self.chosen() | (source.chosen() if isinstance(source, EvalSet) else {})

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(ways := [name for name in ("data", "sets", "holdout") if getattr(self, name) not in (None, ())]) > 1:
            raise ValueError(f"set eval.{ways[0]} or eval.{ways[1]}, not both")
        return self


class BatchesConfig(Section):
    """Saved batches, with which [either half of a run](debugging.md#either-half-alone) works alone."""

    save: Annotated[bool, MayChange] = False
    """Save each step's batch in the run folder, with all that the learner needs."""
    sample_only: bool = False
    """Save them, and build no learner."""
    replay: Path | None = None
    """Learn from the batches that this run folder has saved, and start no engine."""

    @property
    def is_whole_run(self) -> bool:
        return not self.sample_only and self.replay is None

    @model_validator(mode="after")
    def _one_half(self) -> Self:
        if self.replay is not None and self.sample_only:
            raise ValueError("set batches.sample_only or batches.replay, not both")
        return self
