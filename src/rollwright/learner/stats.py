"""What the learner notes while it works through a step, and the report made of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwright.algorithms.correction import Correction
from rollwright.algorithms.mismatch import measure_mismatch
from rollwright.core.types import NOT_SAMPLED, Mismatch, Segment, Update
from rollwright.learner.batching import Work
from rollwright.models.logprobs import Scores

_MEANS = ("loss/kl", "loss/clipped", "loss/teacher_kl", "loss/value", "policy/value")


@dataclass
class StepStats:
    """Tensors stay on the device until a figure is asked for."""

    version: int
    engine_replays_routes: bool = True
    columns: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    grad_norms: list[float] = field(default_factory=list)
    reference: Mismatch | None = None
    flops: float = 0.0

    @classmethod
    def join(cls, tallies: Sequence["StepStats"]) -> "StepStats":
        """Of the ranks, which all have the same norms."""
        names = dict.fromkeys(name for stats in tallies for name in stats.columns)
        columns = {name: [each for stats in tallies for each in stats.columns.get(name, ())] for name in names}
        return replace(tallies[0], columns=columns, flops=sum(stats.flops for stats in tallies))

    def on_cpu(self) -> "StepStats":
        return replace(self, columns={name: [self._column(name)] for name in self.columns})

    def saw(self, segments: Sequence[Segment], scores: Scores) -> None:
        """Scores under the weights as they were before the step's first update."""
        sampled = np.concatenate([each.logprobs[each.mask] for each in segments])
        self._add(
            current=torch.from_numpy(np.concatenate(list(map(self._current, segments)))),
            sampler=torch.from_numpy(sampled),
        )
        self._add(learner=scores.logprobs, entropy=scores.entropy, rerouted=scores.rerouted)

    def trained(self, loss: Tensor, clipped: Tensor, correction: Correction) -> None:
        """A micro-batch's share of its update's policy loss, and which of its tokens were clipped or reweighted."""
        self._add(loss=loss[None], **correction._asdict())
        self.note("loss/clipped", clipped)

    def note(self, name: str, values: Tensor | None) -> None:
        """Values [tokens], to be reported as a mean over the step's trained tokens."""
        self._add(**{name: None if values is None else values.float().sum()[None]})

    def mismatch(self, *, current_only: bool) -> Mismatch | None:
        which = self._column("current").bool() if current_only else slice(None)
        return measure_mismatch(self._column("learner")[which].numpy(), self._column("sampler")[which].numpy())

    def report(self, lr: float, updates: int, work: Work, possible_flops: float) -> Update:
        metrics: dict[str, float] = {
            "optim/lr": lr,
            "optim/updates": sum(map(math.isfinite, self.grad_norms)),
            "tokens/trained": work.trained,
            "tokens/computed": work.computed,
            "flops/learner": self.flops,
            "flops/utilisation": self.flops / possible_flops,
            "loss/policy": float(self._column("loss").sum()) / updates,
            "loss/kl": 0.0,
            "loss/clipped": 0.0,
            **{name: float(self._column(name).sum()) / max(1, work.trained) for name in _MEANS if name in self.columns},
        }
        if self.grad_norms:
            metrics["optim/grad_norm"] = sum(self.grad_norms) / len(self.grad_norms)
        means = {"routes/differed": "rerouted", "policy/entropy": "entropy", "policy/logprob": "sampler"}
        means |= {"correction/mean_weight": "weights"} | {f"correction/{each}": each for each in Correction._fields[1:]}
        metrics |= {name: float(self._column(of).double().mean()) for name, of in means.items() if of in self.columns}
        if len(weights := self._column("weights").double()):
            metrics["correction/ess"] = float((weights.mean() ** 2 / weights.square().mean()).nan_to_num(0))
        mismatches = self.mismatch(current_only=True), self.mismatch(current_only=False)
        return Update(metrics, *mismatches, all(map(math.isfinite, self.grad_norms)), self.reference)

    def _current(self, segment: Segment) -> NDArray[np.bool_]:
        """A server routes older tokens anew under new weights, so what follows them was not computed as it is here."""
        is_mixed = ((segment.versions != NOT_SAMPLED) & (segment.versions != self.version)).any()
        is_rerouted = is_mixed and segment.routes is not None and not self.engine_replays_routes
        current: NDArray[np.bool_] = (segment.versions[segment.mask] == self.version) & (not is_rerouted)
        return current

    def _add(self, **columns: Tensor | None) -> None:
        for name, values in columns.items():
            if values is not None:
                self.columns[name].append(values.detach())

    def _column(self, name: str) -> Tensor:
        return torch.cat(self.columns[name]).cpu() if name in self.columns else torch.empty(0)
