"""What the learner notes while it works through a step, and the report made of it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwright.algorithms.correction import Correction
from rollwright.algorithms.mismatch import measure_mismatch
from rollwright.models.logprobs import Scores
from rollwright.types import Mismatch, Segment, Update


class Tally:
    """Tensors stay on the device until a figure is asked for."""

    def __init__(self, version: int) -> None:
        self._version = version
        self._segments: list[Segment] = []
        self._scores: list[Scores] = []
        self._losses: list[Tensor] = []
        self._sums: dict[str, list[Tensor]] = {"loss/kl": [], "loss/clipped": []}
        self._corrections: list[Correction] = []
        self.grad_norms: list[float] = []
        self.reference: Mismatch | None = None

    def saw(self, segments: Sequence[Segment], scores: Scores) -> None:
        """Scores under the weights as they were before the step's first update."""
        self._segments += segments
        self._scores.append(Scores(scores.logprobs.detach(), scores.entropy.detach(), scores.rerouted))

    def trained(self, loss: Tensor, clipped: Tensor, correction: Correction) -> None:
        """A micro-batch's share of its update's policy loss, and which of its tokens were clipped or reweighted."""
        self._losses.append(loss.detach())
        self.note("loss/clipped", clipped)
        self._corrections.append(correction)

    def note(self, name: str, values: Tensor | None) -> None:
        """Values [tokens], to be reported as a mean over the step's trained tokens."""
        if values is not None:
            self._sums.setdefault(name, []).append(values.detach().float().sum())

    def mismatch(self, *, current_only: bool) -> Mismatch | None:
        if not self._segments:
            return None
        learner, sampler = Scores.join(self._scores).logprobs.cpu().numpy(), self._sampled()
        if current_only:
            current = np.concatenate([each.versions[each.mask] for each in self._segments]) == self._version
            learner, sampler = learner[current], sampler[current]
        return measure_mismatch(learner, sampler)

    def report(self, *, lr: float, updates: int, trained: int, computed: int) -> Update:
        metrics: dict[str, float] = {
            "optim/lr": lr,
            "optim/updates": sum(map(math.isfinite, self.grad_norms)),
            "tokens/trained": trained,
            "tokens/computed": computed,
            "loss/policy": float(sum(self._losses)) / updates,
            **{name: float(sum(sums)) / max(1, trained) for name, sums in self._sums.items()},
        }
        if self.grad_norms:
            metrics["optim/grad_norm"] = sum(self.grad_norms) / len(self.grad_norms)
        if self._segments:
            scores = Scores.join(self._scores)
            if scores.rerouted is not None:
                metrics["routes/differed"] = float(scores.rerouted.mean())
            metrics["policy/entropy"] = float(scores.entropy.mean())
            metrics["policy/logprob"] = float(self._sampled().mean())
        finite = all(map(math.isfinite, self.grad_norms))
        mismatches = self.mismatch(current_only=True), self.mismatch(current_only=False)
        return Update(metrics | self._correction_metrics(), *mismatches, finite, self.reference)

    def _correction_metrics(self) -> dict[str, float]:
        if not self._corrections:
            return {}
        weights, *flags = (torch.cat(column).float().cpu().double() for column in zip(*self._corrections, strict=True))
        return {
            "correction/mean_weight": float(weights.mean()),
            "correction/ess": float((weights.mean() ** 2 / weights.square().mean()).nan_to_num(0)),
            **{
                f"correction/{name}": float(each.mean())
                for name, each in zip(Correction._fields[1:], flags, strict=True)
            },
        }

    def _sampled(self) -> NDArray[np.float32]:
        return np.concatenate([segment.logprobs[segment.mask] for segment in self._segments])
