"""Turn a step's or an evaluation's results into one row. docs/metrics.md explains each name."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, pstdev

from rollwright.algorithms.advantages import grpo
from rollwright.types import Group, Harvest, Mismatch, Update

Metrics = dict[str, float]


class Stopwatch:
    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._phases: Metrics = {}

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._phases[f"time/{phase}"] = time.perf_counter() - began

    def read(self) -> Metrics:
        return {"time/step": time.perf_counter() - self._began, **self._phases}


def step_metrics(step: int, harvest: Harvest, update: Update, mismatch: Mismatch, watch: Stopwatch) -> Metrics:
    drawn, times = [fate.group for fate in harvest.fates], watch.read()
    generated = sum(rollout.length for group in drawn for rollout in group.rollouts)
    scores = [[each.reward.score for each in group.rollouts if each.reward is not None] for group in harvest.groups]
    return {
        "step": step,
        **rollout_metrics(drawn),
        "reward/no_signal": fmean(not any(grpo(group)) for group in scores),
        **update.metrics,
        **_mismatch_metrics("mismatch", mismatch),
        "mismatch/probed": int(update.mismatch is None),
        **_mismatch_metrics("offpolicy", update.offpolicy),
        "weights/version": step,
        **{f"groups/{term}": count for term, count in harvest.ledger.items()},
        "tokens/generated": generated,
        "tokens/per_second": generated / times["time/step"],
        **times,
    }


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    """Rewards are averaged over the rollouts that have one, and there must be some."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    parts = defaultdict(list)
    for reward in rewards:
        for name, value in reward.parts.items():
            if name != "accuracy" and isinstance(value, int | float) and math.isfinite(value):
                parts[name].append(value)
    return {
        "reward/mean": fmean(reward.score for reward in rewards),
        "reward/std": pstdev(reward.score for reward in rewards),
        "accuracy": fmean(reward.accuracy for reward in rewards),
        "reward/failures": len(rollouts) - len(rewards),
        **{f"reward/parts/{name}": fmean(values) for name, values in parts.items()},
        "response/count": len(rollouts),
        "response/mean_length": fmean(rollout.length for rollout in rollouts),
        "response/max_length": max(rollout.length for rollout in rollouts),
        "response/truncated": fmean(rollout.finish_reason == "length" for rollout in rollouts),
    }


def _mismatch_metrics(prefix: str, mismatch: Mismatch | None) -> Metrics:
    return {} if mismatch is None else {f"{prefix}/{name}": value for name, value in vars(mismatch).items()}
