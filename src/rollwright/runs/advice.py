"""Say what a run's latest steps show to be wrong, and which setting to change. The terminal and the viewer ask."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollwright.core.types import Group
from rollwright.runs.metrics import part_values

WINDOW, FEWEST = 5, 3
"""Advice rests on the last WINDOW steps, once there are FEWEST."""
FILTERABLE = 0.85
"""Where a larger share of the groups has no signal, a filter would often reject too many, and stop the run."""
_WORTH_SECONDS = 2.0
"""Where a step is shorter, nobody minds how it is spent."""


@dataclass(frozen=True)
class _Recent:
    rows: Sequence[Mapping[str, Any]]
    config: Mapping[str, Any]

    def mean(self, name: str) -> float:
        """Average a metric. One that was not measured is NaN, for which no comparison holds."""
        values = [value for row in self.rows if isinstance(value := row.get(name), int | float)]
        return fmean(values) if values else math.nan

    def gain(self, name: str) -> float:
        return _Recent(self.rows[-1:], {}).mean(name) - _Recent(self.rows[:1], {}).mean(name)

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return (self.config.get(section) or {}).get(name)


def advise(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> dict[str, str]:
    """Return the advice by its topic. `rows` are the last of metrics.jsonl, and `config` is as run.json has it."""
    recent = _Recent(rows[-WINDOW:], config)
    if len(rows) < FEWEST or recent.setting("batches.replay"):  # a replay can change nothing of its batches
        return {}
    found = {
        "no signal": _no_signal(recent),
        "cut off": _cut_off(recent),
        "entropy": _collapsed(recent),
        "failures": _failing(recent),
        "expiry": _expiring(recent),
        "waiting": _waiting(recent),
    }
    return {topic: text for topic, text in found.items() if text}


def explain_no_update(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> str | None:
    """If none of a run's steps has changed the weights, say why not and what to do."""
    whole = _Recent(rows, config)
    updated = [row for row in rows if row.get("optim/updates")]
    if any(row.get("optim/grad_norm") != 0 or whole.setting("optim.weight_decay") for row in updated):
        return None
    if whole.mean("reward/no_signal") == 1:
        return f"In every group all rewards were equal. {_way_to_signal(whole)}"
    return "Each update had no gradient or was skipped; the warnings above say why."


def _no_signal(recent: _Recent) -> str | None:
    share = recent.mean("reward/no_signal")
    if not share > 0.5 or recent.setting("algorithm.advantage") in ("gae", "reinforce_pp", "none"):
        return None
    return f"{share:.0%} of the groups have equal rewards, and so teach nothing. {_way_to_signal(recent)}"


def _way_to_signal(recent: _Recent) -> str:
    accuracy = recent.mean("accuracy")
    if accuracy > 0.75:  # one answer to every yes-or-no question gets half
        way = "Most are scored as right. Read some, and if they are, choose harder prompts in data.path"
    elif recent.mean("response/truncated") > 0.5 and recent.setting("rollout.max_new_tokens") != 1:
        way = "Most responses are cut off, so first raise rollout.max_new_tokens"
    else:
        easier = "" if accuracy > 0.5 else "choose easier prompts or give partial credit, "
        way = f"Read the responses and check the reward, {easier}raise rollout.samples_per_prompt"
    can_filter = not recent.setting("rollout.filter") and recent.mean("reward/no_signal") < FILTERABLE
    return way + (', or set rollout.filter = "dapo".' if can_filter else ".")


def _cut_off(recent: _Recent) -> str | None:
    share = recent.mean("response/truncated")
    if not share > 0.5 or recent.setting("rollout.max_new_tokens") == 1:
        return None
    others = ", agent.max_turn_tokens or agent.max_turns" if recent.mean("agent/turns") > 0 else ""
    return f"{share:.0%} of the rollouts are cut off before they end. Raise rollout.max_new_tokens{others}."


def _collapsed(recent: _Recent) -> str | None:
    entropy = recent.mean("policy/entropy")
    if not entropy < 0.05:
        return None
    return (
        f"The entropy has collapsed to {entropy:.3f}, so a group's samples are nearly the same. Unless the task is "
        "solved, lower optim.lr, or raise algorithm.entropy_coef or rollout.temperature."
    )


def _failing(recent: _Recent) -> str | None:
    share = recent.mean("reward/failures") / (recent.mean("response/count") or 1)
    if not share > 0.1:
        return None
    way = "If an exception means a wrong answer, score it in reward.on_error; if it is slow, raise reward.timeout."
    if recent.mean("agent/failures") > recent.mean("reward/failures") / 2:
        way = "It is the agent that fails. If it is slow, raise rollout.timeout."
    return f"{share:.0%} of the rollouts get no reward, and are left out. Read their errors. {way}"


def _expiring(recent: _Recent) -> str | None:
    expired = recent.gain("groups/expired")
    share = expired / (expired + recent.gain("groups/trained") or 1)
    if not share > 0.25:
        return None
    way = "Raise rollout.max_staleness, or lower rollout.oversample."
    return f"{share:.0%} of the groups expire before they are trained, and their tokens are wasted. {way}"


def _waiting(recent: _Recent) -> str | None:
    step = recent.mean("time/step")
    if not step > _WORTH_SECONDS:
        return None
    sampling, generating, learning = (recent.mean(f"time/{phase}") / step for phase in ("rollout", "generate", "learn"))
    if sampling - generating > 0.5:
        agents = ", agent.max_open" if recent.mean("agent/turns") > 0 else ""
        way = f"Raise reward.workers{agents} or rollout.oversample."
        return f"For {sampling - generating:.0%} of each step, engine and learner both wait for rewards or tools. {way}"
    is_apart = recent.setting("engine.urls") or recent.setting("cluster.colocate") is False
    if not is_apart or recent.setting("batches.sample_only"):
        return None
    if sampling > 0.7:
        way = "Raise cluster.engines or rollout.oversample."
        return f"For {sampling:.0%} of each step, the learner waits for the engines. {way}"
    if learning > 0.7 and 1 - generating > 0.7:
        way = "Raise cluster.learners, or lower cluster.engines."
        return f"For {1 - generating:.0%} of each step, the engines wait for the learner. {way}"
    return None


class ConstantParts:
    """Notices the parts of a summed reward that never vary. They teach nothing, and as a rule they are broken."""

    def __init__(self, names: Collection[str]) -> None:
        self._watched = set(names)
        self._seen: dict[str, tuple[float, int]] = {}
        """The one value of each part that has had no other, and how often it had it."""

    def add(self, groups: Sequence[Group]) -> None:
        if not self._watched:
            return
        for name, values in part_values(groups).items():
            value, count = self._seen.pop(name, (values[0], 0))
            if name in self._watched and all(each == value for each in values):
                self._seen[name] = value, count + len(values)
            else:
                self._watched.discard(name)

    def report(self) -> list[str]:
        """Describe the parts that have not varied, each only once."""
        seen, self._seen = self._seen, {}
        self._watched -= seen.keys()
        return [
            f"The reward's part {name} never varies: it was {value:g} for all {count:,} rollouts, "
            "so it teaches nothing. Check it against some responses."
            for name, (value, count) in seen.items()
        ]
