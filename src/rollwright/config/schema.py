"""The config's top level, which gathers each part's section, and the list of all its keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rollwright.agents.config import AgentConfig, has_prefix
from rollwright.algorithms.config import AlgorithmConfig, CorrectionConfig, GuardConfig
from rollwright.cluster.config import ClusterConfig
from rollwright.core.section import MayChange, Section
from rollwright.data.config import VERIFIERS_PREFIX, DataConfig
from rollwright.engines.backends import SERVERS
from rollwright.engines.config import EngineConfig
from rollwright.learner.config import LearnerConfig, OptimConfig
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.rewards.config import RewardConfig
from rollwright.rollout.config import BatchesConfig, EvalConfig, RolloutConfig
from rollwright.runs.config import CallbacksConfig, CheckpointConfig, LogConfig

SHORT_FORMS = {"model": "name", "data": "path", "reward": "name", "agent": "name"}
"""A section given as a single value sets this key of it."""

# The driver holds 10 kB for each rollout, and all its tokens. A count beyond this is far more likely a slip.
MAX_ROLLOUTS_IN_FLIGHT = 500_000


class Config(Section):
    """The run."""

    out: Annotated[Path | None, MayChange] = None
    """The run folder. Unset: `runs/MODEL-DATA`, named after those two."""
    steps: Annotated[int | None, MayChange] = Field(default=None, ge=1)
    """The run's length. A larger value extends a finished run."""
    epochs: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """The length in passes over the data instead, rounded up to whole steps. With neither set: one pass."""
    seed: int = 0
    """Fixes the order of the data and every sample."""

    model: ModelConfig
    lora: LoraConfig = Field(default_factory=LoraConfig)
    data: DataConfig
    reward: RewardConfig = Field(default_factory=RewardConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    agent: AgentConfig = Field(default_factory=AgentConfig)
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    correction: CorrectionConfig = Field(default_factory=CorrectionConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    engine: EngineConfig = Field(default_factory=EngineConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)
    guard: GuardConfig = Field(default_factory=GuardConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    batches: BatchesConfig = Field(default_factory=BatchesConfig)
    callbacks: CallbacksConfig = Field(default_factory=CallbacksConfig)

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.is_supervised

    @property
    def has_engine(self) -> bool:
        """Supervised training samples only to evaluate by a reward."""
        return self.has_grader and self.eval.is_set if self.is_supervised else self.batches.replay is None

    @property
    def is_colocated(self) -> bool:
        """Whether engines and learner take turns on the same devices."""
        return (
            (self.cluster.colocate or self.cluster.learners is None)
            and not self.engine.is_external
            and self.batches.is_whole_run
            and self.has_engine
        )

    @property
    def overlaps(self) -> bool:
        """Whether the next batch is generated while this one is learned, which makes it one version stale."""
        limits = self.rollout.max_staleness, self.rollout.max_token_staleness
        is_allowed = all(limit is None or limit >= self.rollout.sync_interval for limit in limits)
        samples_and_learns = self.batches.is_whole_run and not self.is_supervised
        return self.cluster.learners is not None and not self.is_colocated and is_allowed and samples_and_learns

    @property
    def evaluates_in_a_pause(self) -> bool:
        """Whether unfinished training rollouts stay open while an evaluation runs."""
        return self.eval.is_set and bool(self.rollout.oversample or self.overlaps)

    @property
    def has_grader(self) -> bool:
        return bool(self.reward.is_set or self.reward.by_source)

    @property
    def agent_must_reward(self) -> bool:
        return not (self.has_grader or self.algorithm.teacher or self.is_supervised)

    def total_steps(self, prompts: int) -> int:
        return self.steps or math.ceil(round((self.epochs or 1) * prompts / self.rollout.prompts_per_step, 9))

    def in_one_process(self) -> Self:
        """Return this config with the built-in engine, and no cluster."""
        engine = EngineConfig(**self.engine.model_dump(include={"cache_gb", "max_running", "timeout"}))
        return self.model_copy(update={"engine": engine, "cluster": ClusterConfig()})

    @model_validator(mode="after")
    def _quantized_in_one_process(self) -> Self:
        if self.model.quantize and self.lora.rank is None:
            raise ValueError("model.quantize freezes the weights, so it needs a lora.rank")
        if self.model.quantize and (self.engine.kind != "builtin" or self.cluster.learners is not None):
            raise ValueError(
                "model.quantize needs the built-in engine and no [cluster], since an engine in another process would "
                "not sample from the learner's 4-bit weights"
            )
        return self

    @model_validator(mode="after")
    def _schedule_is_possible(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set steps or epochs, not both")
        if self.eval.patience is not None and not (self.eval.is_set and self.eval.every):
            raise ValueError("eval.patience needs held-out data, such as eval.holdout, and an eval.every above 0")
        if self.optim.updates_per_step > self.rollout.prompts_per_step:
            raise ValueError(
                f"optim.updates_per_step is {self.optim.updates_per_step}, but each update needs a group and "
                f"rollout.prompts_per_step is {self.rollout.prompts_per_step}"
            )
        return self

    @model_validator(mode="after")
    def _engine_fits_its_placement(self) -> Self:
        if self.cluster.learners is not None and self.model.device not in ("auto", "cpu", "cuda"):
            raise ValueError(f"model.device is {self.model.device!r}, but on a cluster it must be auto, cpu or cuda")
        if self.engine.kind != "builtin" and self.is_colocated and self.model.device.partition(":")[2] not in ("", "0"):
            raise ValueError("a server takes the first GPU, so choose one with CUDA_VISIBLE_DEVICES")
        if self.rollout.sync_interval > 1 and self.engine.kind != "builtin" and self.is_colocated:
            raise ValueError("a colocated server drops its weights as it sleeps, so rollout.sync_interval must be 1")
        if self.engine.is_server:
            SERVERS[self.engine.name].check_config(self.engine)
        return self

    @model_validator(mode="after")
    def _agent_settings_agree(self) -> Self:
        if self.cluster.agents and not self.agent.is_set:
            raise ValueError("cluster.agents is set, but there is no [agent]")
        if self.agent.is_set and self.agent.max_open == 1 and self.evaluates_in_a_pause:
            raise ValueError("agent.max_open must be at least 2, since a rollout may stay open during an evaluation")
        return self

    @model_validator(mode="after")
    def _groups_are_large_enough(self) -> Self:
        key = "screen_samples" if self.rollout.screen_samples else "samples_per_prompt"
        if (smallest_group := getattr(self.rollout, key)) < self.algorithm.min_scored:
            raise ValueError(
                f"rollout.{key} is {smallest_group}, but the advantage "
                f"{self.algorithm.advantage!r} compares at least {self.algorithm.min_scored}"
                + (" (one more than algorithm.pass_k)" if self.algorithm.advantage == "pass_at_k" else "")
            )
        return self

    @model_validator(mode="after")
    def _equal_rewards_teach_nothing(self) -> Self:
        algorithm, rollout = self.algorithm, self.rollout
        if rollout.selects_prompts and (algorithm.credits_tokens or algorithm.teacher or algorithm.advantage == "none"):
            cause = "a teacher" if algorithm.teacher else f"the advantage {algorithm.advantage!r}"
            raise ValueError(
                "rollout.screen_samples and rollout.skip_epochs pass over prompts whose rewards are all equal, but "
                f"with {cause} those are learned from too"
            )
        return self

    @model_validator(mode="after")
    def _verifiers_writes_the_prompts(self) -> Self:
        if has_prefix(self.agent.environment, VERIFIERS_PREFIX):
            for key in ("system_prompt", "template", "raw"):
                if getattr(self.data, key):
                    raise ValueError(f"data.{key} has no effect, since a verifiers environment writes its own prompts")
        return self

    @model_validator(mode="after")
    def _rollouts_within_limits(self) -> Self:
        rollout = self.rollout
        per_step = rollout.prompts_per_step * rollout.samples_per_prompt
        if per_step > MAX_ROLLOUTS_IN_FLIGHT / (1 + rollout.oversample):
            extra = f" x (1 + rollout.oversample = {rollout.oversample:g})" if rollout.oversample else ""
            raise ValueError(
                f"a step has rollout.prompts_per_step = {rollout.prompts_per_step:,} x rollout.samples_per_prompt = "
                f"{rollout.samples_per_prompt:,}{extra} rollouts in flight, and the limit is {MAX_ROLLOUTS_IN_FLIGHT:,}"
            )
        return self


@dataclass(frozen=True)
class Key:
    """One setting, by its dotted name."""

    name: str
    field: FieldInfo

    @property
    def help(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def may_change(self) -> bool:
        return MayChange in self.field.metadata

    @property
    def default(self) -> Any:
        """The default as JSON would hold it, or None if the key is required."""
        if self.field.is_required():
            return None
        return to_jsonable_python(self.field.get_default(call_default_factory=True))


def sections() -> dict[str, type[Section]]:
    annotations = {name: field.annotation for name, field in Config.model_fields.items()}
    return {name: kind for name, kind in annotations.items() if isinstance(kind, type) and issubclass(kind, Section)}


def keys() -> Iterator[Key]:
    for name, field in Config.model_fields.items():
        if section := sections().get(name):
            yield from (Key(f"{name}.{inner}", each) for inner, each in section.model_fields.items())
        else:
            yield Key(name, field)
