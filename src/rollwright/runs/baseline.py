"""Compare an evaluation with the run's first one prompt by prompt, which cancels the prompts' own difficulty."""

import hashlib
from collections.abc import Sequence
from statistics import fmean

from rollwright.core.types import Group
from rollwright.runs.logs import Logs
from rollwright.runs.metrics import EvalResult, Metrics, standard_error


def change_since_first(logs: Logs, step: int, result: EvalResult) -> Metrics:
    """Return the changes with their paired standard errors. The first evaluation of some prompts is kept instead."""
    if not result.groups:
        return {}
    prompts = hashlib.sha256(repr([(each.prompt.id, each.prompt.content) for each in result.groups]).encode())
    key, values = f"{result.name} {prompts.hexdigest()[:12]}", _by_prompt(result.groups)
    first = next((row for row in logs.read("baseline") if row["prompts"] == key and row["step"] < step), None)
    if first is None:
        logs.append("baseline", [{"step": step, "prompts": key, **values}])
        return {}
    metrics: Metrics = {}
    for name in values.keys() & first.keys():
        changes = [after - before for after, before in zip(values[name], first[name], strict=True)]
        if (error := standard_error(result.groups, changes)) is not None:
            metrics |= {f"{name}_change": fmean(changes), f"{name}_change_stderr": error, "change_since": first["step"]}
    return dict(sorted(metrics.items()))


def _by_prompt(groups: Sequence[Group]) -> dict[str, list[float]]:
    """A rollout with no reward counts as wrong. It has no score, so with any such the rewards are not compared."""
    values = {}
    if all(group.has_accuracy for group in groups):
        values["accuracy"] = [sum(group.accuracies) / len(group.rollouts) for group in groups]
    if all(len(group.scores) == len(group.rollouts) for group in groups):
        values["reward"] = [fmean(group.scores) for group in groups]
    return values
