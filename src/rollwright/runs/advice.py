"""What a run's latest steps show to be wrong, each with the setting to change. The terminal and the page both ask."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

WINDOW = 5
FILTERABLE = 0.85
"""Where a larger share of the groups has no signal, a filter would often reject too many, and stop the run."""
FEWEST = 3
_WORTH_SECONDS = 2.0
"""Where a step is shorter, nobody minds how it is spent."""


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str


@dataclass(frozen=True)
class _Recent:
    rows: Sequence[Mapping[str, Any]]
    config: Mapping[str, Any]

    def mean(self, name: str) -> float:
        """NaN, which no comparison holds for, if it was not measured."""
        values = [value for row in self.rows if isinstance(value := row.get(name), int | float)]
        return fmean(values) if values else math.nan

    def gain(self, name: str) -> float:
        return _Recent(self.rows[-1:], {}).mean(name) - _Recent(self.rows[:1], {}).mean(name)

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return (self.config.get(section) or {}).get(name)


def advise(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> list[Advice]:
    """`rows` are the last of metrics.jsonl, and `config` is as run.json has it."""
    recent = _Recent(rows[-WINDOW:], config)
    if len(rows) < FEWEST or recent.setting("batches.replay"):  # a replay can change nothing of its batches
        return []
    found = ((topic, rule(recent)) for topic, rule in _RULES.items())
    return [Advice(topic, text) for topic, text in found if text]


def explain_no_update(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> str | None:
    """If none of a run's steps has changed the weights: why not, and what to do."""
    whole = _Recent(rows, config)
    updated = [row for row in rows if row.get("optim/updates")]
    if any(row.get("optim/grad_norm") != 0 or whole.setting("optim.weight_decay") for row in updated):
        return None
    if whole.mean("reward/no_signal") == 1:
        return f"In every group all rewards were equal. {_way_to_signal(whole)}"
    return "Each update had no gradient or was skipped; the warnings above say why."


def _no_signal(recent: _Recent) -> str | None:
    compares = recent.setting("algorithm.advantage") not in ("gae", "reinforce_pp", "none")
    if not (compares and (share := recent.mean("reward/no_signal")) > 0.5):
        return None
    return f"{share:.0%} of the groups have equal rewards, and so teach nothing. {_way_to_signal(recent)}"


def _way_to_signal(recent: _Recent) -> str:
    if (accuracy := recent.mean("accuracy")) > 0.75:  # one answer to every yes-or-no question gets half
        way = "Most are scored as right. Read some, and if they are, choose harder prompts in data.path"
    elif recent.mean("response/truncated") > 0.5 and recent.setting("rollout.max_new_tokens") != 1:
        way = "Most responses are cut off, so first raise rollout.max_new_tokens"
    else:
        easier = "" if accuracy > 0.5 else "choose easier prompts or give partial credit, "
        way = f"Read the responses and check the reward, {easier}raise rollout.samples_per_prompt"
    can_filter = not recent.setting("rollout.filter") and recent.mean("reward/no_signal") < FILTERABLE
    return way + (', or set rollout.filter = "dapo".' if can_filter else ".")


def _cut_off(recent: _Recent) -> str | None:
    if not (share := recent.mean("response/truncated")) > 0.5 or recent.setting("rollout.max_new_tokens") == 1:
        return None
    others = ", agent.max_turn_tokens or agent.max_turns" if recent.mean("agent/turns") > 0 else ""
    return f"{share:.0%} of the rollouts are cut off before they end. Raise rollout.max_new_tokens{others}."


def _collapsed(recent: _Recent) -> str | None:
    if not (entropy := recent.mean("policy/entropy")) < 0.05:
        return None
    return (
        f"The entropy has collapsed to {entropy:.3f}, so a group's samples are nearly the same. Unless the task is "
        "solved, lower optim.lr, or raise algorithm.entropy_coef or rollout.temperature."
    )


def _failing(recent: _Recent) -> str | None:
    if not (share := recent.mean("reward/failures") / (recent.mean("response/count") or 1)) > 0.1:
        return None
    way = "If an exception means a wrong answer, score it in reward.on_error; if it is slow, raise reward.timeout."
    if recent.mean("agent/failures") > recent.mean("reward/failures") / 2:
        way = "It is the agent that fails. If it is slow, raise rollout.timeout."
    return f"{share:.0%} of the rollouts get no reward, and are left out. Read their errors. {way}"


def _expiring(recent: _Recent) -> str | None:
    expired = recent.gain("groups/expired")
    if not (share := expired / (expired + recent.gain("groups/trained") or 1)) > 0.25:
        return None
    way = "Raise rollout.max_staleness, or lower rollout.oversample."
    return f"{share:.0%} of the groups expire before they are trained, and their tokens are wasted. {way}"


def _waiting(recent: _Recent) -> str | None:
    if not (step := recent.mean("time/step")) > _WORTH_SECONDS:
        return None
    sampling, learning = recent.mean("time/rollout") / step, recent.mean("time/learn") / step
    if (idle := sampling - recent.mean("time/generate") / step) > 0.5:
        agents = ", agent.max_open" if recent.mean("agent/turns") > 0 else ""
        way = f"Raise reward.workers{agents} or rollout.oversample."
        return f"For {idle:.0%} of each step, engine and learner both wait for rewards or tools. {way}"
    is_apart = recent.setting("engine.urls") or recent.setting("cluster.colocate") is False
    if not is_apart or recent.setting("batches.sample_only"):
        return None
    if sampling > 0.7:
        way = "Raise cluster.engines or rollout.oversample."
        return f"For {sampling:.0%} of each step, the learner waits for the engines. {way}"
    if learning > 0.7 and (idle := 1 - recent.mean("time/generate") / step) > 0.7:
        way = "Raise cluster.learners, or lower cluster.engines."
        return f"For {idle:.0%} of each step, the engines wait for the learner. {way}"
    return None


_RULES: dict[str, Callable[[_Recent], str | None]] = {
    "no signal": _no_signal,
    "cut off": _cut_off,
    "entropy": _collapsed,
    "failures": _failing,
    "expiry": _expiring,
    "waiting": _waiting,
}
