"""One reward function, ready to be called."""

import asyncio
import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from rollwright.core.errors import CallFailed, InputError, NoAnswerError, RolloutError, suggest
from rollwright.core.prompts import Prompt
from rollwright.core.redaction import masked, remember
from rollwright.core.types import Reward, Rollout
from rollwright.rewards.builtins import REWARD_MODEL, builtin_of
from rollwright.rewards.config import Grading
from rollwright.rewards.conventions import CONVENTIONS, CallInputs, infer_convention
from rollwright.rewards.graders.reward_model import RewardModel
from rollwright.rewards.loading import load_function, load_in_worker
from rollwright.rewards.on_error import ErrorScores
from rollwright.rewards.own_arguments import columns_meant
from rollwright.rewards.slime import stand_in_for_slime
from rollwright.runtime.executor import Executor, Limits, NeedsMainThread
from rollwright.runtime.plugins import Parameters, code_fingerprint, code_of, is_async, name_of
from rollwright.runtime.printing import limited_printing
from rollwright.runtime.worker_pool import WorkerPool

_ERRORS_OF_TEXT = {"TypeError", "AttributeError", "IndexError"}
"""What a function raises that takes a text for a list of messages."""
_MOST_PROBES = 64
"""For so many groups, a TRL function that has not yet told texts apart is also tried with messages."""


class Grader:
    """A plain function that is given by name runs in workers. Any other runs here, so that closures work."""

    def __init__(self, config: Grading) -> None:
        name = config.name
        assert name is not None
        self._config = config
        self._builtin = builtin = builtin_of(name)
        self._is_model = builtin is REWARD_MODEL
        remember(config.options)
        self._settings = options = config.options | ({"strict": True} if config.strict else {})
        if self._is_model and config.completions != "auto":
            options["completions"] = config.completions
        self.function = function = load_function(name, options) if isinstance(name, str) else name
        self.name = name.rpartition(":")[2] if isinstance(name, str) else name_of(name)
        self._code = "built in" if builtin else code_fingerprint(function)
        self.place = ""
        """Where it runs, if that is a choice of the user's."""
        if isinstance(function, RewardModel):
            self.name, self.place = Path(str(name)).name, function.device
            self._code = f"the reward model with the hash {function.verify()}"
        self.is_own = builtin is None
        self.is_remote = builtin is not None and builtin.is_remote
        self.is_local_builtin = not (self.is_own or self.is_remote or self._is_model)
        self.gives_accuracy = builtin is None or builtin.gives_accuracy

        self._parameters = Parameters(function)
        self._options = {} if builtin else options
        convention = infer_convention(self._parameters) if config.convention == "auto" else config.convention
        self.convention = CONVENTIONS[convention]
        self._check_signature()
        self._is_slimes = convention.startswith("slime")
        if self._is_slimes:
            stand_in_for_slime()
        # TRL's own rewards all read messages, and one of them looks for the tag that opens the reasoning.
        self._is_trls = str(getattr(function, "__module__", "")).startswith("trl.rewards")
        self._completions = "messages" if self._is_trls and config.completions == "auto" else config.completions
        self._probes_left = _MOST_PROBES if convention == "trl" and self._completions == "auto" else 0
        self._first_row_columns: tuple[str, set[str]] | None = None
        self._check_row = getattr(function, "check", builtin.check) if builtin else None
        self._on_error = ErrorScores(config.on_error, "reward.on_error")

        timeout = config.timeout or (120.0 if self.is_own else 10.0 if self.is_local_builtin else 900.0)
        self._limits = Limits(timeout, "reward.timeout", may_use_main=(config.workers or 1) == 1)
        self._executor = Executor(function, "reward", self._limits, watches_signals=True)
        self._turns = asyncio.Semaphore(config.workers or (64 if is_async(function) else 2))
        self._workers: WorkerPool | None = None
        if isinstance(name, str) and not is_async(function):
            self.use_workers()

    @property
    def fingerprint(self) -> str:
        """Once the rows have been checked, it also tells which arguments are columns."""
        columns = sorted(self._first_row_columns[1]) if self._first_row_columns else []
        return self._code + "".join(f", with the column {name}" for name in columns)

    def use_workers(self) -> None:
        """Run the function in worker processes from now on. One that has no name is copied to them."""
        config = self._config
        if self._workers is None:
            try:
                source = config.name if isinstance(config.name, str) else cloudpickle.dumps(config.name)
            except Exception as error:  # pickling runs the objects' own code
                raise RolloutError(
                    f"The reward {self.name} must run in a worker, since it uses signals or cluster.scorers is set, "
                    f"and cannot be copied there ({error}). Give it by name, as file.py:function."
                ) from error
            load = partial(load_in_worker, source, self._settings, self._is_slimes)
            limits, size, memory_gb = self._limits, config.workers or 2, 8.0 if self.is_own else 2.0
            if self._is_model:  # it is held once, and a cancelled call may finish, or it would have to be loaded again
                limits, size, memory_gb = replace(limits, grace=math.inf), 1, math.inf
            self._workers = WorkerPool(load, f"reward {self.name}", limits, size, config.memory_gb or memory_gb)

    def check(self, prompt: Prompt) -> None:
        """Refuse, before any training, a row that could never be scored."""
        if prompt.label is None and "label" in self._parameters.required:
            raise NoAnswerError(
                f"The reward needs a label, and {prompt.id} has none. Its columns are "
                f"{', '.join(map(repr, prompt.columns))}. Fill it in, or name its column with data.label_key."
            )
        if self.is_own:
            self._check_meanings(prompt)
        for name in self._columns:
            if name not in prompt.columns:
                known = list(dict.fromkeys([*self.convention.arguments, *map(str, prompt.columns)]))
                hint = suggest(name, known) or " If it is of another framework, set reward.convention."
                raise InputError(
                    f"The reward has an argument {name!r}, and {prompt.id} has no such column. It can ask for: "
                    f"{', '.join(known)}.{hint}"
                )
        try:
            if self._check_row is not None:
                self._check_row(prompt)
        except ValueError as error:
            kind = NoAnswerError if isinstance(error, NoAnswerError) else InputError
            raise kind(f"{prompt.id}: {str(error).removesuffix('.')}.") from None

    async def __call__(
        self, prompt: Prompt, rollouts: Sequence[Rollout], total_steps: int
    ) -> Sequence[Reward | CallFailed | None]:
        """Make one call, and return a result for each rollout. None says that the function does not apply to it."""
        inputs = self._inputs(prompt, rollouts, total_steps)
        may_need_messages = self._probes_left > 0 and not inputs.is_chat
        try:
            rewards = await self._call(inputs)
        except CallFailed as failure:
            if may_need_messages and _ERRORS_OF_TEXT.intersection(failure.kinds):
                await self._refuse_if_messages_work(inputs, failure)
            return [self._finish(failure)] * len(rollouts)
        if may_need_messages:  # it may have caught its own exception
            self._probes_left = 0 if _varies(rewards) or not _mentions_content(self.function) else self._probes_left - 1
            await self._refuse_if_messages_work(inputs, None)
        return [each and self._finish(each) for each in rewards]

    async def close(self) -> None:
        if self._workers is not None:
            await self._workers.close()

    def example_call(self, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        """Return the value that each of the function's arguments would have, by its name."""
        call = self.convention.make_call(replace(self._inputs(prompt, [rollout], 0), options=masked(self._options)))
        return dict(zip(self._parameters.named, call.args, strict=False)) | dict(call.kwargs)

    def _inputs(self, prompt: Prompt, rollouts: Sequence[Rollout], total_steps: int) -> CallInputs:
        return CallInputs(
            prompt,
            rollouts,
            self._parameters,
            self._options,
            total_steps,
            is_users=self.is_own,
            completions=self._completions,
            wants_whole_reasoning=self._is_trls,
        )

    async def _call(self, inputs: CallInputs) -> list[Reward | CallFailed | None]:
        call = self.convention.make_call(inputs)
        if self._workers is None:
            try:
                async with self._turns:
                    with limited_printing():
                        return call.read_each(await self._executor.call(*call.args, **call.kwargs))
            except NeedsMainThread:  # each worker has one
                self.use_workers()
        assert self._workers is not None
        return list(await self._workers.call(call))

    def _finish(self, result: Reward | CallFailed) -> Reward | CallFailed:
        if isinstance(result, CallFailed):
            result = self._score_failure(result)
        if isinstance(result, Reward) and not self.gives_accuracy:
            return Reward(result.score, {**result.parts, "accuracy": None})
        return result

    def _score_failure(self, failure: CallFailed) -> Reward | CallFailed:
        score = self._on_error.score(failure.kinds)
        # A local built-in overruns only on what the model wrote, such as a tower of powers: a wrong answer.
        if score is None and failure.is_overrun and self._builtin is not None and self.is_local_builtin:
            score = self._builtin.wrong
        if score is None:
            self._on_error.warn_if_missed(failure.kinds)
            return failure
        return Reward(score, {"accuracy": 0.0, "raised": failure.kinds[0]})

    async def _refuse_if_messages_work(self, inputs: CallInputs, failure: CallFailed | None) -> None:
        """A function that gets nowhere with text, and tells the same responses apart as messages, is for those."""
        try:
            rewards = await self._call(replace(inputs, completions="messages")) if self._probes_left > 0 else []
        except CallFailed:
            return
        if self._probes_left > 0 and (failure or _varies(rewards)):
            raise RolloutError(
                f"The reward {self.name} needs messages. {inputs.prompt.id} is plain text, so it was given text, "
                f'as in TRL. Set reward.completions = "messages". {failure or "It scored all texts alike."}'
            )

    def _check_meanings(self, prompt: Prompt) -> None:
        """An argument must not be a column in one row and the model's text in another."""
        if self.convention not in (CONVENTIONS["rollwright"], CONVENTIONS["group"]):
            return
        meant = columns_meant(self._parameters, prompt, plural=self.convention.takes_group)
        named = {name for name in meant if name in self._parameters.named and name not in self._options}
        if empty := [name for name in named if prompt.columns[meant[name]] is None]:
            raise InputError(f"The reward needs the column {meant[empty[0]]!r}, and it is empty in {prompt.id}.")
        first, of_first = self._first_row_columns = self._first_row_columns or (prompt.id, named)
        if differing := sorted(named ^ of_first):
            raise InputError(
                f"The reward's argument {differing[0]!r} is a column, which only one of {first} and {prompt.id} has."
            )

    def _check_signature(self) -> None:
        parameters, convention = self._parameters, self.convention
        self._columns: list[str] = []
        if not convention.arguments:  # slime's are positional, and its options go into `args`
            return
        if convention is CONVENTIONS["verl"] and "solution_str" not in parameters.named:  # by position
            return
        parameters.require_keywords("reward")
        if unknown := [name for name in self._options if name not in parameters.named and not parameters.takes_all]:
            raise InputError(f"The reward {self.name!r} has no argument {unknown[0]!r}, which its settings give it.")
        self._columns = [name for name in parameters.required if name not in (*convention.arguments, *self._options)]
        if self._columns and not convention.offers_columns:
            raise InputError(
                f"The reward {self.name!r} is called {convention.title}, with {', '.join(convention.arguments)}. "
                f"Give its argument {self._columns[0]!r} in reward.options, or set reward.convention."
            )


def _varies(rewards: Sequence[Reward | CallFailed | None]) -> bool:
    return len({each.score if isinstance(each, Reward) else None for each in rewards}) > 1


def _mentions_content(function: Any) -> bool:
    try:
        return "content" in inspect.getsource(code_of(function) or function)
    except (OSError, TypeError):  # it has no source
        return False
