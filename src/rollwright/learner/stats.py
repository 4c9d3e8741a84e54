"""What the learner records while it works through a step, and the metrics made of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwright.algorithms.mismatch import measure_mismatch
from rollwright.core.types import NOT_SAMPLED, Mismatch, Segment, Update
from rollwright.learner.config import OptimConfig
from rollwright.learner.parallel.ranks import Gather
from rollwright.models.logprobs import Scores

_SUMS = ("loss/kl", "loss/clipped", "loss/teacher_kl", "loss/value", "policy/value")
"""These are divided by all the step's trained tokens, even those that had no gradient and were not computed."""


@dataclass
class StepStats:
    version: int = 0
    """The version of the weights that the step begins with."""
    engine_replays_routes: bool = True
    computed_tokens: int = 0
    flops: float = 0.0
    grad_norms: list[float] = field(default_factory=list)
    reference: Mismatch | None = None
    columns: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """A tensor for each micro-batch, by the name of its metric. They stay on the device until they are read."""

    def record(self, name: str, values: Tensor | None) -> None:
        """Keep values [tokens] whose mean is a metric."""
        if values is not None:
            values = values.float().sum()[None] if name in _SUMS else values
            self.columns[name].append(values.detach())

    def record_scores(self, segments: Sequence[Segment], scores: Scores) -> None:
        """Keep the scores of the weights that the step began with, beside the sampler's."""
        sampled = np.concatenate([segment.logprobs[segment.mask] for segment in segments])
        is_current = np.concatenate([self._is_current(segment) for segment in segments])
        self.record("is_current", torch.from_numpy(is_current))
        self.record("learner_logprob", scores.logprobs)
        self.record("policy/logprob", torch.from_numpy(sampled))
        self.record("policy/entropy", scores.entropy)
        self.record("routes/differed", scores.rerouted)
        if any(segment.allowed for segment in segments):
            sets = [each.logprob for segment in segments for each in segment.trained_allowed if each]
            self.record("policy/grammar_mass", torch.tensor(sets).exp() if sets else None)

    def savepoint(self) -> Callable[[], None]:
        """Return a function that forgets all that is recorded from now on, for work that must be done again."""
        columns, flops = {name: list(tensors) for name, tensors in self.columns.items()}, self.flops

        def roll_back() -> None:
            self.columns = defaultdict(list, {name: list(tensors) for name, tensors in columns.items()})
            self.flops = flops

        return roll_back

    def of_all_ranks(self, gather: Gather) -> "StepStats":
        """Join the records of all shares of the batch, which have the same gradient norms. It is a collective."""
        on_cpu = replace(self, columns={name: [self._column(name)] for name in self.columns})
        shares: list[StepStats] = gather(on_cpu)
        joined = replace(shares[0], columns=defaultdict(list), computed_tokens=0, flops=0.0)
        for share in shares:
            joined.computed_tokens += share.computed_tokens
            joined.flops += share.flops
            for name, tensors in share.columns.items():
                joined.columns[name] += tensors
        return joined

    def mismatch(self, *, current_only: bool) -> Mismatch | None:
        which = self._column("is_current").bool() if current_only else slice(None)
        learner, sampler = self._column("learner_logprob"), self._column("policy/logprob")
        return measure_mismatch(learner[which].numpy(), sampler[which].numpy())

    def report(self, lr: float, optim: OptimConfig, trained_tokens: int, possible_flops: float) -> Update:
        finite = [math.isfinite(norm) for norm in self.grad_norms]
        metrics: dict[str, float] = {
            "optim/lr": lr,
            "optim/updates": sum(finite),
            "tokens/trained": trained_tokens,
            "tokens/computed": self.computed_tokens,
            "flops/learner": self.flops,
            "flops/utilisation": self.flops / possible_flops,
            "loss/policy": float(self._column("loss/policy").sum()) / (optim.updates_per_step * optim.passes_per_step),
            "loss/kl": 0.0,
            "loss/clipped": 0.0,
        }
        for name in self.columns:
            if name in _SUMS:
                metrics[name] = float(self._column(name).sum()) / max(1, trained_tokens * optim.passes_per_step)
            elif name not in ("is_current", "learner_logprob", "loss/policy"):
                metrics[name] = float(self._column(name).double().mean())
        if self.grad_norms:
            metrics["optim/grad_norm"] = sum(self.grad_norms) / len(self.grad_norms)
        weights = self._column("correction/mean_weight").double()
        if len(weights):
            metrics["correction/ess"] = float((weights.mean() ** 2 / weights.square().mean()).nan_to_num(0))
        mismatch, offpolicy = self.mismatch(current_only=True), self.mismatch(current_only=False)
        return Update(metrics, mismatch, offpolicy, all(finite), self.reference)

    def _is_current(self, segment: Segment) -> NDArray[np.bool_]:
        """Return for each trained token whether it was sampled as the learner computes it, at the step's version.

        A server routes older tokens anew under new weights, so what follows them was not computed as it is here.
        """
        is_mixed = ((segment.versions != NOT_SAMPLED) & (segment.versions != self.version)).any()
        is_rerouted = is_mixed and segment.routes is not None and not self.engine_replays_routes
        current: NDArray[np.bool_] = (segment.versions[segment.mask] == self.version) & (not is_rerouted)
        return current

    def _column(self, name: str) -> Tensor:
        return torch.cat(self.columns[name]).cpu() if name in self.columns else torch.empty(0)
