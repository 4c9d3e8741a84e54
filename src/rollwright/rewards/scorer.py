"""Give rollouts their rewards: choose by the row's source, and add up the parts."""

import asyncio
import re
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rollwright.data.columns import own_source
from rollwright.errors import InputError, suggest
from rollwright.rewards.call import Failure
from rollwright.rewards.config import Grading, RewardConfig, Sum
from rollwright.rewards.grader import Grader
from rollwright.types import Prompt, Reward, Rollout

G = TypeVar("G", bound=Grading)
T = TypeVar("T")

_STRICT = (None, "math", "gsm8k", "geo3k", "dapo")


class RewardScorer:
    """With no reward set at all, as in distillation, every score is 0."""

    def __init__(self, config: RewardConfig) -> None:
        self._by_source = {source: _Sum(_inheriting(each, config)) for source, each in config.by_source.items()}
        self._default = _Sum(config) if config.is_set or not config.by_source else None
        self.sources_seen: set[str | None] = set()
        self.total_steps = 0
        """For rewards that change over a run."""

    @property
    def fingerprint(self) -> str:
        return " ".join(grader.fingerprint for _, grader in self._graders())

    def describe(self) -> Iterator[str]:
        for source, grader in self._graders():
            called = f", called {grader.convention.title}" if grader.convention.title else ""
            yield f"{grader.name}{called}" + (f", for {source}" if source else "")

    def check(self, prompt: Prompt) -> None:
        """Refuse, before any training, a row that could never be scored."""
        for grader in self.graders_of(prompt):
            grader.check(prompt)

    def unused_sources(self) -> list[str]:
        return [source for source in self._by_source if source not in self.sources_seen]

    def graders_of(self, prompt: Prompt) -> Sequence[Grader]:
        return self._sum_for(prompt).graders

    def takes_group(self, prompt: Prompt) -> bool:
        return any(grader.convention.takes_group for grader in self.graders_of(prompt))

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout]) -> list[Rollout]:
        results = await self._sum_for(prompt)(prompt, rollouts, self.total_steps)
        return [
            replace(rollout, error=result.text)
            if isinstance(result, Failure)
            else replace(rollout, reward=_with_agents(result, rollout, alone=not self.graders_of(prompt)))
            for rollout, result in zip(rollouts, results, strict=True)
        ]

    async def aclose(self) -> None:
        for _, grader in self._graders():
            await grader.close()

    def _sum_for(self, prompt: Prompt) -> "_Sum":
        for source in (prompt.source, own_source(prompt.columns)) if self._by_source else ():
            if source in self._by_source:
                self.sources_seen.add(source)
                return self._by_source[source]
        if self._default is None:
            raise InputError(
                f"{prompt.id} has the source {prompt.source!r}, and reward.by_source has only "
                f"{', '.join(map(repr, self._by_source))}. Add it, or set reward.name for all other rows."
                + suggest(prompt.source or "", self._by_source)
            )
        return self._default

    def _graders(self) -> list[tuple[str | None, Grader]]:
        sums = [(None, self._default), *self._by_source.items()]
        return [(source, grader) for source, each in sums if each is not None for grader in each.graders]


class _Sum:
    def __init__(self, config: Sum) -> None:
        self._parts = [_inheriting(part, config) for part in config.parts]
        self.graders = [Grader(config)] if config.name is not None else list(map(Grader, self._parts))
        names = [part.log_as or grader.name for part, grader in zip(self._parts, self.graders, strict=False)]
        self._names = [
            f"{name}_{names[: at + 1].count(name)}" if name in names[:at] else name for at, name in enumerate(names)
        ]

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout], steps: int) -> list[Reward | Failure]:
        if not self.graders:
            return [Reward(0.0)] * len(rollouts)
        columns = await _all([_grade(grader, prompt, rollouts, steps) for grader in self.graders])
        return [self._add(results) for results in zip(*columns, strict=True)]

    def _add(self, results: Sequence[Reward | Failure | None]) -> Reward | Failure:
        if failures := [each for each in results if isinstance(each, Failure)]:
            return failures[0]
        if not (given := {at: each for at, each in enumerate(results) if isinstance(each, Reward)}):
            return Failure("The reward is None, which says that it does not apply to this response.")
        if not self._parts:
            return given[0]
        parts: dict[str, Any] = {"accuracy": self._accuracy(given)}
        for at, reward in given.items():
            parts[name := self._names[at]] = reward.score
            parts |= {f"{name}/{key}": value for key, value in reward.parts.items() if key != "accuracy"}
        return Reward(sum(self._parts[at].weight * reward.score for at, reward in given.items()), parts)

    def _accuracy(self, given: dict[int, Reward]) -> float:
        """That of the part that tells right from wrong. If none is known to, all must be full, so no bonus can pass."""
        marked = [at for at, part in enumerate(self._parts) if part.is_accuracy]
        stated = [at for at, reward in given.items() if "accuracy" in reward.parts and "raised" not in reward.parts]
        named = [at for at, name in enumerate(self._names) if re.search("accura|correct", name, re.IGNORECASE)]
        if telling := marked + stated + named:
            return given[telling[0]].accuracy if telling[0] in given else 0.0
        return min(reward.accuracy for reward in given.values()) * (len(given) == len(self._parts))


def _with_agents(reward: Reward, rollout: Rollout, *, alone: bool) -> Reward:
    """An agent's or an environment's own reward is added to the run's."""
    if rollout.episode is None or (own := rollout.episode.reward) is None:
        return reward
    if alone:
        return own
    parts = {f"agent/{name}": value for name, value in own.parts.items() if name != "accuracy"}
    stated = [each.accuracy for each in (own, reward) if "accuracy" in each.parts]
    accuracy = stated[0] if stated else min(own.accuracy, reward.accuracy)
    return Reward(own.score + reward.score, {**reward.parts, "agent": own.score, **parts, "accuracy": accuracy})


def _inheriting(inner: G, outer: Grading) -> G:
    """What is set beside several rewards, such as a timeout, holds for each that does not set its own."""
    keys = {"on_error", "timeout", "memory_gb", "workers"} | ({"strict"} if inner.name in _STRICT else set())
    return inner.model_copy(
        update={key: getattr(outer, key) for key in keys & outer.model_fields_set - inner.model_fields_set}
    )


async def _grade(
    grader: Grader, prompt: Prompt, rollouts: Sequence[Rollout], steps: int
) -> list[Reward | Failure | None]:
    calls = [rollouts] if grader.convention.takes_group else [[rollout] for rollout in rollouts]
    results: list[Reward | Failure | None] = []
    for call, outcome in zip(calls, await _all([grader(prompt, each, steps) for each in calls]), strict=True):
        results += [outcome] * len(call) if isinstance(outcome, Failure) else outcome
    return results


async def _all(work: Sequence[Awaitable[T]]) -> list[T]:
    """There is usually one, which needs no task of its own."""
    return [await work[0]] if len(work) == 1 else await asyncio.gather(*work)
