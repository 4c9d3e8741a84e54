"""The [algorithm], [correction] and [guard] sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rollwright.core.section import Function, MayChange, Section

PRESETS: dict[str, dict[str, object]] = {
    "grpo": {},
    "dapo": {"algorithm.clip_high": 0.28, "algorithm.dual_clip": 10.0, "rollout.filter": "dapo"},
    "dr_grpo": {"algorithm.advantage": "dr_grpo", "algorithm.normalize": "constant"},
    "rloo": {"algorithm.advantage": "rloo", "algorithm.normalize": "constant"},
    "opo": {"algorithm.advantage": "opo"},
    "pass_at_k": {"algorithm.advantage": "pass_at_k"},
    "reinforce_pp": {"algorithm.advantage": "reinforce_pp", "algorithm.kl_coef": 0.01, "algorithm.kl_estimator": "k1"},
    "ppo": {"algorithm.advantage": "gae", "algorithm.kl_estimator": "k1"},
    "gspo": {
        "algorithm.loss": "gspo",
        "algorithm.normalize": "rollout",
        "algorithm.clip_low": 3e-4,
        "algorithm.clip_high": 4e-4,
    },
    "cispo": {"algorithm.loss": "cispo", "algorithm.clip_low": 1.0, "algorithm.clip_high": 4.0},
    "oreal": {"algorithm.advantage": "rloo", "algorithm.loss": "oreal", "algorithm.normalize": "sign"},
    "distill": {"algorithm.advantage": "none"},
    "sft": {
        "algorithm.advantage": "none",
        "algorithm.loss": "cross_entropy",
        "correction.level": "none",
        "rollout.samples_per_prompt": 1,
        "optim.lr": 2e-5,
        "optim.schedule": "linear",
    },
}


Normalization = Literal["token", "rollout", "constant", "sign"]
KlEstimator = Literal["k1", "k2", "k3"]
_POLICY_GRADIENT_LOSSES = ("clipped", "gspo", "cispo", "oreal")


def _check_preset(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(f"should be one of {', '.join(PRESETS)}")
    return name


class AlgorithmConfig(Section):
    """The objective. The defaults are those of the preset `grpo`."""

    preset: Annotated[str, AfterValidator(_check_preset)] = "grpo"
    """Sets other keys' defaults: `grpo`, `dapo`, `dr_grpo`, `rloo`, `opo`, `pass_at_k`, `reinforce_pp`, `ppo`,
    `gspo`, `cispo`, `oreal` or `distill`. `rollwright sft` sets `sft`."""
    advantage: Function = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `opo`, `pass_at_k`, `reinforce_pp`, `gae`, `none`, or your own function."""
    loss: Function = "clipped"
    """`clipped`, `gspo`, `cispo`, `oreal`, or your own function."""
    timeout: Annotated[float, MayChange] = Field(default=600.0, gt=0)
    """Seconds for one call of your own advantage or loss."""
    normalize: Normalization = "token"
    """The loss is a mean over an update's tokens, a mean of its rollouts' means, a sum over rollouts x
    `rollout.max_new_tokens`, or one mean over the tokens of each sign of advantage."""
    mask_truncated: bool = False
    """Responses that were cut off get no loss. Their rewards still count in their group's baseline."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: float = Field(default=0.2, ge=0)
    """The probability ratio is clipped above at 1 + clip_high."""
    dual_clip: float = Field(default=3.0, gt=1)
    """Where the advantage is negative, the ratio counts up to this value and no further."""
    kl_coef: float = Field(default=0.0, ge=0)
    """Weight of the KL to the initial model: in the reward for `reinforce_pp` and `gae`, else in the loss.
    Above 0, a frozen copy of that model is kept, except under LoRA."""
    kl_estimator: KlEstimator = "k3"
    """With x = logprob - the reference's: x, x²/2, or exp(-x) + x - 1."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """Weight of a bonus for the policy's entropy."""
    pass_k: int = Field(default=4, ge=1)
    """The k of `pass_at_k`."""
    gamma: float = Field(default=1.0, gt=0, le=1)
    """The discount per token, for `reinforce_pp` and `gae`."""
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    """Below 1, `gae` trusts the value head more and the final score less."""
    value_coef: float = Field(default=0.5, ge=0)
    """Weight of the value head's loss."""
    value_clip: float = Field(default=0.2, gt=0)
    """How far a value may usefully move within a step."""
    teacher: str | None = Field(default=None, min_length=1)
    """A model with the policy's vocabulary, by hub name or folder, for on-policy distillation."""
    teacher_coef: float = Field(default=1.0, gt=0)
    """Each token's advantage gains this times (the teacher's logprob - the policy's)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.advantage == "none" and self.teacher is None and self.loss in _POLICY_GRADIENT_LOSSES:
            raise ValueError("algorithm.advantage is 'none', so there is nothing to learn without algorithm.teacher")
        if self.normalize == "sign" and (self.credits_tokens or self.teacher):
            raise ValueError("algorithm.normalize = 'sign' needs one advantage for a whole rollout, not for each token")
        return self

    @property
    def is_supervised(self) -> bool:
        return self.preset == "sft"

    @property
    def credits_tokens(self) -> bool:
        """The learner turns a rollout's score into an advantage for each token."""
        return self.advantage in ("reinforce_pp", "gae")

    @property
    def min_scored(self) -> int:
        """The fewest scored rollouts from which a group's advantages can be made."""
        if self.advantage == "pass_at_k":
            return self.pass_k + 1
        return 2 if self.advantage in ("grpo", "dr_grpo", "rloo", "opo") else 1

    @property
    def needs_advantage(self) -> bool:
        """A rollout whose advantage is 0 gives no gradient, and need not be computed."""
        other_terms = self.kl_coef or self.entropy_coef or self.teacher or self.credits_tokens
        return not other_terms and self.loss in _POLICY_GRADIENT_LOSSES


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

    @model_validator(mode="after")
    def _bounds_are_used(self) -> Self:
        unused = {"truncate": "mask_", "mask": "truncate_"}.get(self.mode)
        for name, field in type(self).model_fields.items():
            if unused and name.startswith(unused) and getattr(self, name) != field.default:
                raise ValueError(f"correction.{name} does nothing while correction.mode is {self.mode!r}")
        return self


class GuardConfig(Section):
    """The check that sampler and learner agree."""

    max_mismatch_kl: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """Above this k3 KL the step's update is skipped, and three such steps in a row stop the run.
    Unset: 1e-4 in float32, 0.05 in bfloat16 and float16."""

    def limit(self, *, float32: bool) -> float:
        return self.max_mismatch_kl or (1e-4 if float32 else 0.05)
