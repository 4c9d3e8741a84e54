"""Say what a run's latest steps show to be wrong, and which setting to change."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from statistics import fmean
from typing import Any

from rollwright.core.types import Reward
from rollwright.runs.collapse import WINDOW
from rollwright.runs.metrics import part_values

MIN_STEPS = 3
"""Advice rests on the last WINDOW steps, once there are MIN_STEPS."""
NEARLY_ALL = 0.8
"""If a larger share of the rollouts is cut off, that is said from the first step on."""
MAX_FILTERED = 0.85
"""Where a larger share of the groups has no signal, a filter would often reject too many, and stop the run."""
WARM_START = (
    "A model that is never right cannot learn from the reward. Give it a warm start with `rollwright sft`, on "
    "responses of your own or on a stronger model's right ones, which `rollwright select` picks from its `eval --save`."
)
_NO_SIGNAL = 0.8
"""Runs in which up to this share of the groups has equal rewards have still learned well."""
_RARELY_RIGHT = 0.03
_SOLVED = 0.75
"""An accuracy well above the half that a constant answer gets on yes-or-no questions."""
_SHORT_STEP_SECONDS = 2.0
"""Where a step is shorter, nobody minds how it is spent."""


@dataclass(frozen=True)
class _Steps:
    """Some rows of metrics.jsonl, and the config as run.json has it."""

    rows: Sequence[Mapping[str, Any]]
    config: Mapping[str, Any]

    def mean(self, name: str) -> float:
        """Average a metric. One that was not measured is NaN, for which no comparison holds."""
        values = [row[name] for row in self.rows if isinstance(row.get(name), int | float)]
        return fmean(values) if values else math.nan

    def increase(self, name: str) -> float:
        return _Steps(self.rows[-1:], {}).mean(name) - _Steps(self.rows[:1], {}).mean(name)

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return self.config.get(section, {}).get(name)


def advise(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any], thinking_advice: str = "") -> dict[str, str]:
    """Return the advice by its topic. `rows` are the last of metrics.jsonl, and `config` is as run.json has it.

    `thinking_advice` says how to have the model think less, if it thinks.
    """
    steps = _Steps(rows[-WINDOW:], config)
    if steps.setting("batches.replay") or steps.setting("algorithm.preset") == "sft":  # these sample no batch
        return {}
    is_early = len(rows) < MIN_STEPS
    cut_off = _cut_off(steps, NEARLY_ALL if is_early else 0.5, thinking_advice)
    if is_early:
        return {"cut off": cut_off} if cut_off else {}
    found = {
        "no signal": _no_signal(steps),
        "cut off": cut_off,
        "entropy": _entropy_collapse(steps),
        "failures": _failing(steps),
        "expiry": _expiring(steps),
        "waiting": _waiting(_after_synchronous_start(steps)),
    }
    return {topic: text for topic, text in found.items() if text}


def explain_no_update(rows: Sequence[Mapping[str, Any]], config: Mapping[str, Any]) -> str | None:
    """If none of a run's steps has changed the weights, say why not and what to do."""
    whole = _Steps(rows, config)
    updated = [row for row in rows if row.get("optim/updates")]
    if any(row.get("optim/grad_norm") != 0 or whole.setting("optim.weight_decay") for row in updated):
        return None
    if whole.mean("reward/no_signal") == 1:
        return f"In every group all rewards were equal. {_remedy_for_no_signal(whole)}"
    return "Each update had no gradient or was skipped; the warnings above say why."


def _no_signal(steps: _Steps) -> str | None:
    share = steps.mean("reward/no_signal")
    if not share > _NO_SIGNAL or steps.setting("algorithm.advantage") in ("gae", "reinforce_pp", "none"):
        return None
    return f"{share:.0%} of the groups have equal rewards, and so teach nothing. {_remedy_for_no_signal(steps)}"


def _remedy_for_no_signal(steps: _Steps) -> str:
    accuracy = steps.mean("accuracy")
    if accuracy > _SOLVED:
        remedy = "Most are scored as right. Read some, and if they are, choose harder prompts in data.path"
    elif steps.mean("response/truncated") > 0.5 and steps.setting("rollout.max_new_tokens") != 1:
        remedy = "Most responses are cut off, so first raise rollout.max_new_tokens"
    else:
        easier = "" if accuracy > 0.5 else "choose easier prompts or give partial credit, "
        remedy = f"Read the responses and check the reward, {easier}raise rollout.samples_per_prompt"
    can_filter = not steps.setting("rollout.filter") and steps.mean("reward/no_signal") < MAX_FILTERED
    remedy += ', or set rollout.filter = "dapo".' if can_filter else "."
    return f"{remedy} {WARM_START}" if accuracy < _RARELY_RIGHT else remedy


def _cut_off(steps: _Steps, most: float, thinking_advice: str) -> str | None:
    share, limit = steps.mean("response/truncated"), steps.setting("rollout.max_new_tokens")
    if not share > most or limit == 1:
        return None
    if steps.mean("agent/turns") > 0:
        remedy = "Raise rollout.max_new_tokens, agent.max_turn_tokens or agent.max_turns."
    elif limit and steps.mean("response/max_length") < limit:
        remedy = "They fill the model's context, so lower data.max_prompt_tokens, or ask for brevity in the prompt."
    else:
        remedy = "Raise rollout.max_new_tokens, or ask for brevity in data.system_prompt."
    rerun = "A change needs --fresh or --accept-changes."
    said = f"{share:.0%} of the rollouts are cut off before they end. {remedy} {rerun}"
    return f"{said} Unfinished thinking has no answer. {thinking_advice}" if thinking_advice else said


def _entropy_collapse(steps: _Steps) -> str | None:
    entropy = steps.mean("policy/entropy")
    if not entropy < 0.05 or steps.mean("accuracy") > _SOLVED:
        return None
    return (
        f"The entropy has collapsed to {entropy:.3f}, so a group's samples are nearly the same. Unless the task is "
        "solved, lower optim.lr, or raise algorithm.entropy_coef or rollout.temperature."
    )


def _failing(steps: _Steps) -> str | None:
    share = steps.mean("reward/failures") / (steps.mean("response/count") or 1)
    if not share > 0.1:
        return None
    remedy = "If an exception means a wrong answer, score it in reward.on_error; if it is slow, raise reward.timeout."
    if steps.mean("agent/failures") > steps.mean("reward/failures") / 2:
        remedy = "It is the agent that fails. If it is slow, raise rollout.timeout."
    return f"{share:.0%} of the rollouts get no reward, and are left out. Read their errors. {remedy}"


def _expiring(steps: _Steps) -> str | None:
    expired = steps.increase("groups/expired")
    share = expired / (expired + steps.increase("groups/trained") or 1)
    if not share > 0.25:
        return None
    remedy = "Raise rollout.max_staleness, or lower rollout.oversample."
    return f"{share:.0%} of the groups expire before they are trained, and their tokens are wasted. {remedy}"


def _after_synchronous_start(steps: _Steps) -> _Steps:
    """Leave out the steps in which an asynchronous run has not yet begun to over-sample or to overlap."""
    is_asynchronous = steps.setting("rollout.oversample") or steps.setting("cluster.colocate") is False
    if not is_asynchronous or steps.setting("rollout.max_staleness") == 0 or steps.setting("batches.sample_only"):
        return steps
    later = list(dropwhile(lambda row: row.get("staleness/max") == 0, steps.rows))
    return _Steps(later if len(later) >= MIN_STEPS else [], steps.config)


def _waiting(steps: _Steps) -> str | None:
    step = steps.mean("time/step")
    if not step > _SHORT_STEP_SECONDS:
        return None
    sampling, generating, learning = (steps.mean(f"time/{phase}") / step for phase in ("rollout", "generate", "learn"))
    idle = sampling - generating
    if idle > 0.5:
        agents = ", agent.max_open" if steps.mean("agent/turns") > 0 else ""
        remedy = f"Raise reward.workers{agents} or rollout.oversample."
        return f"For {idle:.0%} of each step, engine and learner both wait for rewards or tools. {remedy}"
    is_disaggregated = steps.setting("engine.urls") or steps.setting("cluster.colocate") is False
    if not is_disaggregated or steps.setting("batches.sample_only"):
        return None
    if sampling > 0.7:
        remedy = "Raise cluster.engines or rollout.oversample."
        return f"For {sampling:.0%} of each step, the learner waits for the engines. {remedy}"
    if learning > 0.7 and generating < 0.3:
        remedy = "Raise cluster.learners, or lower cluster.engines."
        return f"For {1 - generating:.0%} of each step, the engines wait for the learner. {remedy}"
    return None


def constant_parts(rewards: Sequence[Reward], names: Collection[str]) -> dict[str, str]:
    """Describe the parts of a summed reward that never vary. They teach nothing, and as a rule they are broken."""
    return {
        f"part {name}": f"The reward's part {name} never varies: it was {values[0]:g} for all {len(values):,} "
        "rollouts, so it teaches nothing. Check it against some responses."
        for name, values in part_values(rewards).items()
        if name in names and len(set(values)) == 1
    }
