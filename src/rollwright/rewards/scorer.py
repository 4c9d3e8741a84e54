"""Give rollouts their rewards: choose by the row's source, and add up the parts."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rollwright.core.errors import CallFailed, InputError, suggest
from rollwright.core.prompts import Prompt
from rollwright.core.redaction import scrubbed
from rollwright.core.types import Reward, Rollout
from rollwright.data.columns import own_source
from rollwright.rewards.accuracy import FORMAT_CHECKS, AccuracyRule
from rollwright.rewards.call import MAX_SCORE
from rollwright.rewards.config import Grading, RewardConfig, Sum
from rollwright.rewards.grader import Grader
from rollwright.runtime.plugins import is_async

G = TypeVar("G", bound=Grading)
T = TypeVar("T")

_STRICT = (None, "math", "gsm8k", "geo3k", "dapo")
"""The rewards that inherit `strict`. None is the name of a sum, which hands it on to its parts."""


class RewardScorer:
    """With no reward set at all, as in distillation, every score is 0."""

    def __init__(self, config: RewardConfig) -> None:
        self._by_source = {source: _Sum(_inheriting(each, config)) for source, each in config.by_source.items()}
        self._default = _Sum(config) if config.is_set or not config.by_source else None
        self.sources_seen: set[str | None] = set()
        self.total_steps = 0
        """The length of the run, for rewards that change over it."""

    @property
    def fingerprint(self) -> str:
        return " ".join(grader.fingerprint for _, grader in self._graders())

    def describe(self) -> Iterator[str]:
        for source, grader in self._graders():
            called = f", called {grader.convention.title}" if grader.convention.title else ""
            place = f", on {grader.place}" if grader.place else ""
            yield f"{grader.name}{called}{place}" + (f", for {source}" if source else "")

    def describe_accuracy(self) -> Iterator[str]:
        for source, each in self._sums():
            yield each.describe_accuracy() + (f", for {source}" if source else "")

    @property
    def part_names(self) -> set[str]:
        return {name for _, each in self._sums() if len(each.names) > 1 for name in each.names}

    @property
    def own_functions(self) -> list[Callable[..., Any]]:
        return [grader.function for _, grader in self._graders() if grader.is_own]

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
        chosen, scored = self._sum_for(prompt), []
        for rollout, result in zip(rollouts, await chosen(prompt, rollouts, self.total_steps), strict=True):
            if isinstance(result, Reward):
                result = _in_range(chosen.add_agents_reward(result, rollout))
            # A worker's process does not know the run's secrets, so they are taken out here.
            if isinstance(result, CallFailed):
                scored.append(replace(rollout, error=str(result)))
            else:
                scored.append(replace(rollout, reward=Reward(result.score, scrubbed(result.parts))))
        return scored

    def use_workers(self) -> None:
        """Copy plain callables to worker processes, for a process whose main thread cannot serve them."""
        for _, grader in self._graders():
            if not is_async(grader.function):
                grader.use_workers()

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

    def _sums(self) -> list[tuple[str | None, "_Sum"]]:
        sums = [(None, self._default), *self._by_source.items()]
        return [(source, each) for source, each in sums if each is not None]

    def _graders(self) -> list[tuple[str | None, Grader]]:
        return [(source, grader) for source, each in self._sums() for grader in each.graders]


class _Sum:
    """The graders of one source, and the weighted sum of their scores. A lone reward is a sum with no parts."""

    def __init__(self, config: Sum) -> None:
        self._parts = [_inheriting(part, config) for part in config.parts]
        self.graders = [Grader(config)] if config.name is not None else list(map(Grader, self._parts))
        names = [part.log_as or grader.name for part, grader in zip(self._parts, self.graders, strict=False)]
        self.names = [
            f"{name}_{names[: at + 1].count(name)}" if name in names[:at] else name for at, name in enumerate(names)
        ]
        for part, grader in zip(self._parts, self.graders, strict=False):
            if part.is_accuracy and not grader.gives_accuracy:
                raise InputError(
                    f"The part {grader.name} has is_accuracy, but its score does not say whether a response is right. "
                    "Take that key out."
                )
        self._accuracy = AccuracyRule(self._parts, self.names, [each.is_local_builtin for each in self.graders])
        self._checks_form = config.name in FORMAT_CHECKS

    def describe_accuracy(self) -> str:
        if self.graders and not any(each.gives_accuracy for each in self.graders):
            return "none from the reward, whose scores only compare responses"
        if len(self._parts) > 1 or any(part.is_accuracy for part in self._parts):
            return self._accuracy.describe()
        if self.graders and self.graders[0].is_local_builtin:
            return f"from {self.graders[0].name}"
        return "the `accuracy` that is returned, or else the share of 1s where every score is 1, 0 or -1"

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout], steps: int) -> list[Reward | CallFailed]:
        if not self.graders:
            return [Reward(0.0, {"accuracy": None})] * len(rollouts)
        columns = await _all([_grade(grader, prompt, rollouts, steps) for grader in self.graders])
        return [self._add(results) for results in zip(*columns, strict=True)]

    def _add(self, results: Sequence[Reward | CallFailed | None]) -> Reward | CallFailed:
        if failures := [each for each in results if isinstance(each, CallFailed)]:
            return failures[0]
        if not (given := {at: each for at, each in enumerate(results) if isinstance(each, Reward)}):
            return CallFailed("The reward is None, which says that it does not apply to this response.")
        if not self._parts:
            return given[0]
        parts: dict[str, Any] = {"accuracy": self._accuracy(given)}
        for at, reward in given.items():
            name = self.names[at]
            parts[name] = reward.score
            parts |= {f"{name}/{key}": value for key, value in reward.parts.items() if key != "accuracy"}
        return Reward(sum(self._parts[at].weight * reward.score for at, reward in given.items()), parts)

    def add_agents_reward(self, reward: Reward, rollout: Rollout) -> Reward:
        """An agent's or an environment's own reward is added to the run's."""
        if rollout.episode is None or (own := rollout.episode.reward) is None:
            return reward
        if not self.graders:
            return own
        parts = {f"agent/{name}": value for name, value in own.parts.items() if name != "accuracy"}
        judges = [own] if self._checks_form else [own, reward]
        accuracy = next((each.accuracy for each in judges if each.states_accuracy), None)
        return Reward(own.score + reward.score, {**reward.parts, "agent": own.score, **parts, "accuracy": accuracy})


def _in_range(reward: Reward) -> Reward | CallFailed:
    if abs(reward.score) <= MAX_SCORE:
        return reward
    return CallFailed(
        f"With its weights and on_error, the reward is {reward.score:g}. It must be within ±{MAX_SCORE:g}."
    )


def _inheriting(inner: G, outer: Grading) -> G:
    """What is set beside several rewards, such as a timeout, holds for each that does not set its own."""
    keys = {"completions", "on_error", "timeout", "memory_gb", "workers"}
    keys |= {"strict"} if inner.name in _STRICT else set()
    return inner.model_copy(
        update={key: getattr(outer, key) for key in keys & outer.model_fields_set - inner.model_fields_set}
    )


async def _grade(
    grader: Grader, prompt: Prompt, rollouts: Sequence[Rollout], steps: int
) -> list[Reward | CallFailed | None]:
    calls = [rollouts] if grader.convention.takes_group else [[rollout] for rollout in rollouts]
    outcomes = await _all([grader(prompt, each, steps) for each in calls])
    return [result for outcome in outcomes for result in outcome]


async def _all(work: Sequence[Awaitable[T]]) -> list[T]:
    """Await them all. There is usually just one, which needs no task of its own."""
    return [await work[0]] if len(work) == 1 else await asyncio.gather(*work)
