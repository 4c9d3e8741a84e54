"""A micro-batch's loss, from the policy and the models beside it: the reference, the teacher and the value head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollwright.algorithms import losses
from rollwright.algorithms.advantages import gae, whitened
from rollwright.algorithms.correction import correct
from rollwright.algorithms.mismatch import measure_mismatch
from rollwright.core.types import Mismatch, Segment
from rollwright.learner.batching import MicroBatch
from rollwright.learner.config import LearnerSettings
from rollwright.learner.stats import StepStats
from rollwright.models.costs import Flops
from rollwright.models.language_model import LanguageModel
from rollwright.models.logprobs import Scores

Gather = Callable[[Any], list[Any]]
"""From this rank's value to those of all the shares of the batch."""


@dataclass
class Prior:
    """What is known of a micro-batch from before the step's first update. Each is [trained tokens]."""

    logprobs: Tensor
    values: Tensor | None = None
    kl: Tensor | None = None
    """To the reference, where that is a penalty in the reward."""
    advantages: Tensor | None = None
    """Where they differ from token to token."""
    returns: Tensor | None = None


class Objective:
    def __init__(
        self,
        settings: LearnerSettings,
        policy: LanguageModel,
        reference: LanguageModel | None,
        teacher: LanguageModel | None,
    ) -> None:
        self._settings, self._algorithm = settings, settings.algorithm
        self._policy, self._reference, self._teacher = policy, reference, teacher
        self._loss = losses.load_loss(self._algorithm)
        self._costs = {id(each): Flops(each) for each in (policy, reference, teacher) if each is not None}
        self.flops = 0.0
        """Of all its passes so far."""
        self.value_head = _value_head(policy) if self._algorithm.advantage == "gae" else None

    @torch.no_grad()
    def compare_with_reference(self, segment: Segment) -> Mismatch | None:
        """Both replay the segment's routes, or a near tie in a router could pass for a difference in the weights."""
        if self._reference is None:
            return None
        sides = [each.score([segment], self._settings.temperature) for each in (self._policy, self._reference)]
        return measure_mismatch(*(side.logprobs.cpu().numpy() for side in sides))

    @torch.no_grad()
    def survey(self, micro: MicroBatch, stats: StepStats) -> Prior:
        scores = self._score(micro)
        stats.saw(micro.segments, scores)
        reference = self._opinion(self._reference, micro) if self._algorithm.credits_tokens else None
        return Prior(scores.logprobs, scores.values, self._kl(scores.logprobs, reference))

    def credit_tokens(self, surveyed: Sequence[tuple[MicroBatch, Prior]], gather: Gather) -> None:
        """Fill in the advantages and the returns. They are whitened together, so this takes the whole step."""
        algorithm, advantages = self._algorithm, []
        smoothing = 1.0 if self.value_head is None else algorithm.gae_lambda
        for micro, prior in surveyed:
            zeros = torch.zeros_like(prior.logprobs)
            values, kl = (zeros if each is None else each for each in (prior.values, prior.kl))
            columns = (each.cpu().split(micro.lengths) for each in (algorithm.kl_coef * kl, values))
            parts = [
                gae(example.advantage, penalties.numpy(), own_values.numpy(), algorithm.gamma, smoothing)
                for example, penalties, own_values in zip(micro.examples, *columns, strict=True)
            ]
            advantages.append(np.concatenate(parts))
            prior.returns = values + zeros.new_tensor(advantages[-1])
        own = [each for (micro, _), each in zip(surveyed, advantages, strict=True) if not micro.is_filler]
        everyones = [each for share in gather(own) for each in share]
        for (_, prior), each in zip(surveyed, whitened(advantages, among=everyones), strict=True):
            prior.advantages = prior.logprobs.new_tensor(each)

    def loss(self, micro: MicroBatch, prior: Prior | None, stats: StepStats) -> Tensor:
        """The micro-batch's share of its update's loss. Without a prior, the weights are those the step began with."""
        algorithm = self._algorithm
        # The other models go first, while the policy's activations do not yet take up memory.
        reference = None if algorithm.credits_tokens else self._opinion(self._reference, micro)
        teacher = self._opinion(self._teacher, micro)
        scores = self._score(micro)
        if prior is None:
            stats.saw(micro.segments, scores)
            prior = Prior(scores.logprobs.detach())
        old = prior.logprobs

        def per_token(values: Sequence[float]) -> Tensor:
            return old.new_tensor(np.repeat(values, micro.lengths))

        advantages = prior.advantages
        if advantages is None:
            advantages = per_token([example.advantage for example in micro.examples])
        if teacher is not None:
            advantages = advantages - algorithm.teacher_coef * (old - teacher)
            stats.note("loss/teacher_kl", old - teacher)
        sampled = old.new_tensor(np.concatenate([each.logprobs[each.mask] for each in micro.segments]))
        correction = correct(old, sampled, micro.lengths, self._settings.correction)
        policy_loss, clipped = losses.per_token(
            self._loss, scores.logprobs, old, advantages, scores.entropy, lengths=micro.lengths, config=algorithm
        )
        policy_loss = (policy_loss * correction.weights / per_token(micro.denominators)).sum()
        stats.trained(policy_loss, clipped, correction)

        others = self._other_terms(scores, prior, reference, stats)
        # Under "sign" each sign has a mean of its own, which would count these terms two or three times.
        shares = micro.update_tokens if algorithm.normalize == "sign" else per_token(micro.denominators)
        return policy_loss + (others / shares).sum()

    def _other_terms(self, scores: Scores, prior: Prior, reference: Tensor | None, stats: StepStats) -> Tensor:
        algorithm, total = self._algorithm, torch.zeros_like(prior.logprobs)
        if (kl := self._kl(scores.logprobs, reference)) is not None:
            total = total + algorithm.kl_coef * kl
        stats.note("loss/kl", prior.kl if kl is None else kl)
        if algorithm.entropy_coef:
            total = total - algorithm.entropy_coef * scores.entropy
        if scores.values is not None:
            assert prior.values is not None and prior.returns is not None
            error = losses.value_loss(scores.values, prior.values, prior.returns, algorithm.value_clip)
            total = total + algorithm.value_coef * error
            stats.note("loss/value", error)
            stats.note("policy/value", prior.values)
        return total

    def _count(self, model: LanguageModel, micro: MicroBatch, segments: Sequence[Segment]) -> None:
        if not micro.is_filler:
            self.flops += self._costs[id(model)].of_scoring(segments, learns=torch.is_grad_enabled())

    def _score(self, micro: MicroBatch) -> Scores:
        self._count(self._policy, micro, micro.segments)
        return self._policy.score(micro.segments, self._settings.temperature, self.value_head)

    def _kl(self, logprobs: Tensor, reference: Tensor | None) -> Tensor | None:
        return None if reference is None else losses.kl(logprobs, reference, self._algorithm.kl_estimator)

    @torch.no_grad()
    def _opinion(self, model: LanguageModel | None, micro: MicroBatch) -> Tensor | None:
        """Another model's logprobs of the same tokens. It chooses its own routes."""
        if model is None:
            return None
        unrouted = [replace(segment, routes=None) for segment in micro.segments]
        self._count(model, micro, unrouted)
        return model.score(unrouted, self._settings.temperature).logprobs


def _value_head(policy: LanguageModel) -> nn.Module:
    """It starts at 0, so that no noise reaches the policy before it has learned something."""
    width = policy.model.get_output_embeddings().weight.shape[1]
    head: nn.Module = nn.utils.skip_init(nn.Linear, width, 1, device=policy.model.device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head
