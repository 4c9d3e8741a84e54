"""One reward function, ready to be called."""

import logging
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from rollwright.core.errors import InputError, NoAnswerError, RolloutError, suggest
from rollwright.core.redaction import masked, remember
from rollwright.core.types import Prompt, Reward, Rollout
from rollwright.rewards.builtins import BUILTINS
from rollwright.rewards.call import Failure, Outcome
from rollwright.rewards.callers import NEEDS_SIGNALS, Caller, InProcess, waits
from rollwright.rewards.config import Grading
from rollwright.rewards.conventions import CONVENTIONS, Asked, infer_convention
from rollwright.rewards.loading import load_function
from rollwright.rewards.on_error import ErrorScores
from rollwright.rewards.own_arguments import columns_meant
from rollwright.rewards.worker import Assignment
from rollwright.rewards.worker_pool import InWorkers
from rollwright.runtime.plugins import Parameters, code_fingerprint, is_async, name_of

log = logging.getLogger(__name__)

_MOST_DOUBTS = 64
"""For so many groups, a TRL function that has not yet told texts apart is also tried with messages."""


class Grader:
    def __init__(self, config: Grading) -> None:
        name = config.name
        assert name is not None
        self._config = config
        self._builtin = builtin = BUILTINS.get(name) if isinstance(name, str) else None
        remember(config.options)
        options = config.options | ({"strict": True} if config.strict else {})
        function = load_function(name, options) if isinstance(name, str) else name
        self.name = name.rpartition(":")[2] if isinstance(name, str) else name_of(name)
        self._code = "built in" if builtin else code_fingerprint(function)
        self.function = function
        self.is_own, self.is_remote = builtin is None, builtin is not None and builtin.is_remote
        self.is_local_builtin = not (self.is_own or self.is_remote)

        self._parameters, self._options = Parameters(function), {} if builtin else options
        inferred = config.convention == "auto"
        self.convention = CONVENTIONS[infer_convention(self._parameters) if inferred else config.convention]
        self._check_signature()
        # TRL's own rewards all read messages, and one of them looks for the tag that opens the reasoning.
        self._is_trls = str(getattr(function, "__module__", "")).startswith("trl.rewards")
        self._completions = "messages" if self._is_trls and config.completions == "auto" else config.completions
        self._doubts = _MOST_DOUBTS
        self._first_meanings: tuple[str, set[str]] | None = None
        self._check_row = getattr(function, "check", builtin.check) if builtin else None
        self._on_error = ErrorScores(config.on_error, "reward.on_error")
        self._timeout = config.timeout or (120.0 if self.is_own else 900.0 if self.is_remote else 10.0)
        # slime makes every reward async. One that never awaits would hold up the event loop, where none can stop it.
        self._call: Caller = (
            self._in_workers(name, options)
            if isinstance(name, str) and not waits(function)
            else InProcess(function, self._timeout, config.workers or (64 if is_async(function) else 2))
        )

    @property
    def fingerprint(self) -> str:
        """Once the rows have been checked, it also tells which arguments are columns."""
        columns = sorted(self._first_meanings[1]) if self._first_meanings else []
        return self._code + "".join(f", with the column {name}" for name in columns)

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

    async def __call__(self, prompt: Prompt, rollouts: Sequence[Rollout], total_steps: int) -> Outcome:
        asked = self._asked(prompt, rollouts, total_steps)
        outcome = await self._call(self.convention.make_call(asked))
        if outcome is NEEDS_SIGNALS and self._move_to_workers():
            outcome = await self._call(self.convention.make_call(asked))
        if self.convention is CONVENTIONS["trl"] and self._completions == "auto" and not asked.is_chat:
            await self._require_reader_of_text(asked, outcome)
        if not isinstance(outcome, Failure):
            return outcome
        score = self._on_error.score(outcome.kinds)
        # A local built-in overruns only on what the model wrote, such as a tower of powers: a wrong answer.
        if score is None and outcome.is_overrun and self._builtin is not None and self.is_local_builtin:
            score = self._builtin.wrong
        if score is None:
            self._on_error.warn_if_missed(outcome.kinds)
            return outcome
        return [Reward(score, {"accuracy": 0.0, "raised": outcome.kinds[0]})] * len(rollouts)

    async def close(self) -> None:
        await self._call.close()

    def example_call(self, prompt: Prompt, rollout: Rollout) -> dict[str, Any]:
        """The value that each of the function's arguments would have, by its name."""
        call = self.convention.make_call(replace(self._asked(prompt, [rollout], 0), options=masked(self._options)))
        return dict(zip(self._parameters.named, call.args, strict=False)) | dict(call.kwargs)

    def _asked(self, prompt: Prompt, rollouts: Sequence[Rollout], total_steps: int) -> Asked:
        function = self._parameters, self._options
        return Asked(prompt, rollouts, *function, total_steps, self.is_own, self._completions, self._is_trls)

    async def _require_reader_of_text(self, asked: Asked, outcome: Outcome) -> None:
        """A function that gets nowhere with text, and tells the same responses apart as messages, is for those."""
        if isinstance(outcome, Failure):
            is_suspect = bool({"TypeError", "AttributeError", "IndexError"}.intersection(outcome.kinds))
        else:  # it may have caught its own exception
            is_suspect = not _varies(outcome) and "content" in self._parameters.constants
            self._doubts = self._doubts - 1 if is_suspect else 0
        if not is_suspect or self._doubts <= 0:
            return
        other = await self._call(self.convention.make_call(replace(asked, completions="messages")))
        if isinstance(other, Failure) or self._doubts <= 0:
            return
        if isinstance(outcome, Failure) or _varies(other):
            seen = f"It failed with:\n{outcome.text}" if isinstance(outcome, Failure) else "It scored all texts alike."
            raise RolloutError(
                f"The reward {self.name} needs messages. {asked.prompt.id} is plain text, so it was given text, "
                f'as in TRL. Set reward.completions = "messages". {seen}'
            )

    def _check_meanings(self, prompt: Prompt) -> None:
        """An argument must not be a column in one row and the model's text in another."""
        if self.convention not in (CONVENTIONS["rollwright"], CONVENTIONS["group"]):
            return
        meant = columns_meant(self._parameters, prompt, plural=self.convention.takes_group)
        named = {name for name in meant if name in self._parameters.named and name not in self._options}
        if empty := [name for name in named if prompt.columns[meant[name]] is None]:
            raise InputError(f"The reward needs the column {meant[empty[0]]!r}, and it is empty in {prompt.id}.")
        first, of_first = self._first_meanings = self._first_meanings or (prompt.id, named)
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

    def _in_workers(self, function: str | bytes, options: dict[str, Any]) -> InWorkers:
        config, assignment = self._config, Assignment(function, options, self._timeout, list(sys.path))
        return InWorkers(assignment, config.workers or 2, config.memory_gb or (8.0 if self.is_own else 2.0))

    def _move_to_workers(self) -> bool:
        if isinstance(self._call, InProcess):
            try:
                self._call = self._in_workers(cloudpickle.dumps(self._config.name), {})
            except (pickle.PicklingError, TypeError):
                return False
            log.warning("The reward %s uses signals, so a copy of it runs in worker processes from now on.", self.name)
        return True


def _varies(rewards: Sequence[Reward | None]) -> bool:
    return len({each and each.score for each in rewards}) > 1
