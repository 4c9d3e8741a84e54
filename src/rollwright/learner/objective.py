"""A micro-batch's loss, from the policy and the models beside it: the reference, the teacher and the value head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollwright.algorithms import losses
from rollwright.algorithms.advantages import gae, whitened
from rollwright.algorithms.correction import Correction, correct
from rollwright.algorithms.mismatch import measure_mismatch
from rollwright.core.types import Mismatch, Segment
from rollwright.learner.batching import MicroBatch
from rollwright.learner.config import LearnerSettings
from rollwright.learner.parallel.ranks import Gather
from rollwright.learner.stats import StepStats
from rollwright.models.costs import Flops
from rollwright.models.language_model import LanguageModel
from rollwright.models.logprobs import Scores


class Objective:
    """Scores micro-batches with the policy and the models beside it, and computes their loss."""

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
        self._flops = {id(model): Flops(model) for model in (policy, reference, teacher) if model is not None}
        self.value_head = _value_head(policy) if self._algorithm.advantage == "gae" else None

    def use(self, policy: LanguageModel) -> None:
        """Compute with another view of the same policy."""
        self._flops[id(policy)] = self._flops.pop(id(self._policy))
        self._policy = policy

    def loss(self, micro: MicroBatch, stats: StepStats) -> Tensor:
        """Return the micro-batch's share of its update's loss."""
        algorithm = self._algorithm
        # The other models go first, while the policy's activations do not yet take up memory.
        reference = None if algorithm.credits_tokens else self._logprobs_of(self._reference, micro, stats)
        teacher = self._logprobs_of(self._teacher, micro, stats)
        scores = self._score_policy(micro, stats)
        if micro.old is None:  # the weights are still those that the step began with
            stats.record_scores(micro.segments, scores)
        before = micro.old or scores
        old = before.logprobs.detach()

        def per_token(values: Sequence[float]) -> Tensor:
            return old.new_tensor(np.repeat(values, micro.lengths))

        advantages = per_token(micro.advantages) if micro.token_advantages is None else micro.token_advantages
        if teacher is not None:
            advantages = advantages - algorithm.teacher_coef * (old - teacher)
            stats.record("loss/teacher_kl", old - teacher)
        correction, drawn, old_drawn = self._correction(micro, before), scores.as_drawn, before.as_drawn.detach()
        policy_loss, clipped = losses.per_token(
            self._loss, drawn, old_drawn, advantages, scores.entropy, lengths=micro.lengths, config=algorithm
        )
        policy_loss = (policy_loss * correction.weights / per_token(micro.denominators)).sum()
        stats.record("loss/policy", policy_loss[None])
        stats.record("loss/clipped", clipped)
        stats.record("correction/mean_weight", correction.weights)
        stats.record("correction/truncated", correction.truncated)
        stats.record("correction/masked", correction.masked)
        stats.record("correction/vetoed", correction.vetoed)

        others = self._other_terms(micro, scores, reference, stats)
        # Under "sign" each sign has a mean of its own, which would count these terms two or three times.
        denominators = micro.update_tokens if algorithm.normalize == "sign" else per_token(micro.denominators)
        return policy_loss + (others / denominators).sum()

    @torch.no_grad()
    def score_old(self, micro: MicroBatch, stats: StepStats) -> None:
        """Give a micro-batch the scores of the weights that the step begins with."""
        micro.old = self._score_policy(micro, stats)
        stats.record_scores(micro.segments, micro.old)
        if self._algorithm.credits_tokens:
            micro.kl_penalty = self._kl(micro.old.logprobs, self._logprobs_of(self._reference, micro, stats))

    def credit_tokens(self, batches: Sequence[MicroBatch], gather: Gather) -> None:
        """Give each token an advantage and a return. Advantages are whitened together, so this takes the whole step."""
        algorithm, advantages = self._algorithm, {}
        gae_lambda = 1.0 if self.value_head is None else algorithm.gae_lambda
        for micro in batches:
            assert micro.old is not None
            zeros = torch.zeros_like(micro.old.logprobs)
            values = zeros if micro.old.values is None else micro.old.values
            penalties = zeros if micro.kl_penalty is None else algorithm.kl_coef * micro.kl_penalty
            columns = micro.advantages, penalties.cpu().split(micro.lengths), values.cpu().split(micro.lengths)
            by_segment = [
                gae(score, penalty.numpy(), value.numpy(), algorithm.gamma, gae_lambda)
                for score, penalty, value in zip(*columns, strict=True)
            ]
            advantages[micro] = np.concatenate(by_segment)
            micro.returns = values + zeros.new_tensor(advantages[micro])
        own = [advantages[micro] for micro in batches if not micro.is_filler]
        of_all_ranks = [each for share in gather(own) for each in share]
        for micro, each in zip(batches, whitened(list(advantages.values()), among=of_all_ranks), strict=True):
            micro.token_advantages = torch.tensor(each, device=self._policy.model.device)

    @torch.no_grad()
    def compare_with_reference(self, segment: Segment) -> Mismatch | None:
        """Return how far the policy's logprobs of a segment are from the reference's, if there is a reference.

        Both replay the segment's routes, or a near tie in a router could pass for a difference in the weights.
        """
        if self._reference is None:
            return None
        own = self._policy.score([segment], self._settings.temperature).logprobs
        reference = self._reference.score([segment], self._settings.temperature).logprobs
        return measure_mismatch(own.cpu().numpy(), reference.cpu().numpy())

    def _correction(self, micro: MicroBatch, old: Scores) -> Correction:
        """Return the importance weights.

        Under a grammar, each side's probability is a share of what that side gave to the allowed tokens.
        """
        learner = old.logprobs.detach()
        sampler = learner.new_tensor(np.concatenate([each.logprobs[each.mask] for each in micro.segments]))
        if old.allowed is not None:
            of_sets = [each.logprob if each else 0.0 for segment in micro.segments for each in segment.trained_allowed]
            learner, sampler = learner - old.allowed, sampler - sampler.new_tensor(of_sets)
        return correct(learner, sampler, micro.lengths, self._settings.correction)

    def _other_terms(self, micro: MicroBatch, scores: Scores, reference: Tensor | None, stats: StepStats) -> Tensor:
        """Return the sum [tokens] of the KL term, the entropy bonus and the value loss."""
        algorithm, total = self._algorithm, torch.zeros_like(scores.logprobs)
        kl = self._kl(scores.logprobs, reference)
        if kl is not None:
            total = total + algorithm.kl_coef * kl
        stats.record("loss/kl", micro.kl_penalty if kl is None else kl)
        if algorithm.entropy_coef:
            total = total - algorithm.entropy_coef * scores.entropy
        if scores.values is not None:
            assert micro.old is not None and micro.old.values is not None and micro.returns is not None
            error = losses.value_loss(scores.values, micro.old.values, micro.returns, algorithm.value_clip)
            total = total + algorithm.value_coef * error
            stats.record("loss/value", error)
            stats.record("policy/value", micro.old.values)
        return total

    def _kl(self, logprobs: Tensor, reference: Tensor | None) -> Tensor | None:
        return None if reference is None else losses.kl(logprobs, reference, self._algorithm.kl_estimator)

    @torch.no_grad()
    def _logprobs_of(self, model: LanguageModel | None, micro: MicroBatch, stats: StepStats) -> Tensor | None:
        """Return another model's logprobs of the same tokens. That model chooses its own routes."""
        if model is None:
            return None
        return self._score(model, [replace(segment, routes=None) for segment in micro.segments], stats).logprobs

    def _score_policy(self, micro: MicroBatch, stats: StepStats) -> Scores:
        truncation = self._settings.truncation
        return self._score(self._policy, micro.segments, stats, value_head=self.value_head, truncation=truncation)

    def _score(self, model: LanguageModel, segments: Sequence[Segment], stats: StepStats, **options: Any) -> Scores:
        scores = model.score(segments, self._settings.temperature, **options)
        stats.flops += self._flops[id(model)].of_scoring(segments, learns=torch.is_grad_enabled())
        return scores


def _value_head(policy: LanguageModel) -> nn.Module:
    """Return a head of zeros, so that no noise reaches the policy before the head has learned something."""
    head: nn.Module = nn.utils.skip_init(nn.Linear, policy.width, 1, device=policy.model.device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head
