"""Notice that training has made the model worse: it gives one response to everything, or its score has fallen."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np

WINDOW = 5
"""A step's reward is too noisy to judge by, so that of so many steps is averaged."""
_COLUMNS = ("step", "reward/mean", "reward/std", "accuracy", "response/commonest")
_SAME = 0.95

AFTER_A_COLLAPSE = "Start again with --fresh and a lower optim.lr. If the run kept a best model, that is in its best/."

Rows = Sequence[Mapping[str, Any]]


def collapse_columns(row: Mapping[str, Any]) -> dict[str, float]:
    """Keep of a row of metrics.jsonl only what is read here, so that all the rows of a long run can be held."""
    return {name: row[name] for name in _COLUMNS if row.get(name) is not None}


def find_collapse(metrics: Rows, evaluations: Rows, config: Mapping[str, Any]) -> str | None:
    """Say how the run's latest model has collapsed, if it has. `config` is as run.json has it."""
    if config["batches"]["replay"] or config["batches"]["sample_only"] or config["algorithm"]["preset"] == "sft":
        return None
    sign = _one_response(metrics) or _held_out_fall(evaluations)
    if sign is None and config["data"]["shuffle"]:  # or later prompts may just be harder
        sign = _reward_fall(metrics)
    if sign is None:
        return None
    lower = f"{config['optim']['lr'] / 3:.1g}"
    return (
        f"The run has collapsed: {sign}. Start again with --fresh and a lower rate, such as --optim.lr {lower}, "
        "or with more rollout.prompts_per_step."
    )


def training_score(metrics: Rows) -> dict[str, float] | None:
    """Score the latest model by its last steps' rewards, unless it is no better than it began or gives one response."""
    first, recent = metrics[:WINDOW], metrics[WINDOW:][-WINDOW:]
    if len(recent) < WINDOW or not _mean(recent, "reward/mean") > _mean(first, "reward/mean") or _one_response(metrics):
        return None
    means = {name: _mean(recent, name) for name in ("accuracy", "reward/mean")}
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _one_response(metrics: Rows) -> str | None:
    if len(metrics) <= WINDOW or metrics[0].get("response/commonest", 0.0) >= _SAME:
        return None
    recent = metrics[-WINDOW:]
    share = fmean(row.get("response/commonest", 0.0) for row in recent)
    if share < _SAME:
        return None
    if "accuracy" in recent[-1]:
        is_right_for_all = _mean(recent, "accuracy") >= _SAME
    else:  # the reward has risen, and hardly depends on the prompt
        has_risen = _mean(recent, "reward/mean") > _mean(metrics[:1], "reward/mean")
        is_right_for_all = has_risen and _mean(recent, "reward/std") <= _mean(metrics[:1], "reward/std") / 2
    if is_right_for_all:
        return None
    return f"since step {recent[0]['step']}, {share:.0%} of the responses are the same, whatever the prompt"


def _held_out_fall(evaluations: Rows) -> str | None:
    """The fall must be three standard errors, since the best of many evaluations has been lucky."""
    known = [row for row in evaluations if row.get("accuracy_stderr") is not None]
    of_set = itemgetter("dataset", "prompts")
    for (name, _), rows in groupby(sorted(known, key=of_set), of_set):
        *earlier, last = rows
        best = max(earlier, key=itemgetter("accuracy"), default=last)
        fall, error = best["accuracy"] - last["accuracy"], math.hypot(best["accuracy_stderr"], last["accuracy_stderr"])
        if last["step"] == evaluations[-1]["step"] and fall > max(3 * error, best["accuracy"] / 5):
            return (
                f"the held-out accuracy on {name} fell from {best['accuracy']:.1%} at step {best['step']} to "
                f"{last['accuracy']:.1%} at step {last['step']}"
            )
    return None


def _reward_fall(metrics: Rows) -> str | None:
    """The fall must be five standard errors, since it is looked for at every step, and half the rewards' spread."""
    rows = [row for row in metrics if row.get("reward/mean") is not None]
    if len(rows) < 2 * WINDOW:
        return None
    rewards, spreads = (np.array([row[name] for row in rows]) for name in ("reward/mean", "reward/std"))
    means, spread = (np.convolve(each, np.full(WINDOW, 1 / WINDOW), "valid") for each in (rewards, spreads))
    best = int(means[:-WINDOW].argmax())
    error = math.sqrt(np.square(np.diff(rewards)).mean() / WINDOW)  # from step to step, so a trend is no noise
    if means[best] - means[-1] <= max(5 * error, spread.max() / 2, 1e-9):
        return None
    return (
        f"the mean reward fell from {means[best]:.3g} around step {rows[best + WINDOW // 2]['step']} to {means[-1]:.3g}"
    )


def _mean(rows: Rows, name: str) -> float:
    return fmean(math.nan if row.get(name) is None else row[name] for row in rows)
