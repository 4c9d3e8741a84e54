"""Load the training and the held-out data, and keep the prompts that the reward, the agent and the model can take."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rollwright.agents.program import Program
from rollwright.core.errors import InputError, NoAnswerError
from rollwright.core.prompts import Prompt, as_messages
from rollwright.data.columns import ABSENT, lookup
from rollwright.data.config import DataConfig, NamedReading, Reading
from rollwright.data.equality import TaskColumns
from rollwright.data.layouts import label_names
from rollwright.data.order import permutation
from rollwright.data.prompts import PromptSet, load_prompts
from rollwright.data.readers import source_name
from rollwright.data.responses import is_empty
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.config import EvalConfig

if TYPE_CHECKING:
    from rollwright.agents.demonstration import Demonstrator
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)

MEASURED_AT_START = 4000
"""How many of each training source's longest prompts are measured at the start. The others are when they are drawn."""
DEMONSTRATED_AT_START = 200
"""The same for supervised data, each of whose rows must be tokenized to be measured."""
MAX_EVALUATED_ROLLOUTS = 1_000_000
_REFUSED_FROM = {"are empty": 0.1, "give no answer": 0.5}
"""From this share of the rows on, the label is more likely in another column, and the data is refused."""


@dataclass
class SourceLoader:
    """Loads sets of prompts, and checks each row against the reward and the agent.

    A row that could never be scored is refused. Public sets have proofs and empty labels, which are left out.
    """

    data: DataConfig
    scorer: RewardScorer
    program: Program | None
    with_keys: bool = False
    task_columns: TaskColumns | None = None
    supervised: bool = False
    """The rows have responses to learn from, and need no reward."""
    _counts: Counter[str] = field(default_factory=Counter)
    """How many rows there are, and how many have each fault of `_REFUSED_FROM`."""
    _first_errors: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The id and the error of the first row with each fault."""

    def training_sets(self, *, held_out: bool = False) -> list[PromptSet]:
        """With `held_out`, a data set gives its test split, and a generator other rows than it does for training."""
        if not self.data.sources:
            return [self._load(self.data, "data", None, held_out=held_out)]
        return self._load_named(self.data.sources, self.data, "data.sources", held_out=held_out)

    def held_out_sets(self, config: EvalConfig) -> list[PromptSet]:
        """They are read as the training data is, but never from its split or its generator's seed."""
        options = {name: value for name, value in self.data.task_options.items() if name not in ("size", "seed")}
        defaults = self.data.model_copy(update={"path": config.data, "split": None, "task_options": options})
        if config.data is not None:
            return [self._load(defaults, "eval", None, held_out=True)]
        return self._load_named(config.sets, defaults, "eval.sets", held_out=True)

    def report(self) -> None:
        """Call it once all the sets are loaded. It refuses the data if too many rows have no answer."""
        rows, what = self._counts["rows"], "responses" if self.supervised else "labels"
        for fault, (where, error) in sorted(self._first_errors.items()):
            if self._counts[fault] / rows >= _REFUSED_FROM[fault]:
                raise InputError(error)
            count, first = self._counts[fault], f"{where}." if fault == "are empty" else error
            log.warning("Left out %d of %d rows whose %s %s. The first is %s", count, rows, what, fault, first)

    def skip_reason(self, prompt: Prompt) -> str | None:
        """Training rows without an answer keep their places, and are skipped when they are drawn."""
        try:
            if self._first_errors:
                self._require_answer(prompt)
        except NoAnswerError as error:
            return str(error)
        return None

    def answered(self, prompts: PromptSet) -> PromptSet:
        """Select the prompts that have an answer. It is for held-out sets, which are scored whole and not drawn."""
        if not self._first_errors:
            return prompts
        reasons = list(map(self.skip_reason, prompts))
        if all(reasons):
            raise InputError(reasons[0])
        return prompts.select(np.array([reason is None for reason in reasons]))

    def _load_named(
        self, tables: Sequence[NamedReading], defaults: Reading, key: str, *, held_out: bool
    ) -> list[PromptSet]:
        names = [table.name or source_name(table.path, f"{key}[{index}]") for index, table in enumerate(tables)]
        if doubled := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two of {key} are called {doubled[0]!r}. Give each a name of its own.")
        pairs = zip(tables, names, strict=True)
        return [self._load(table.over(defaults), name, name, held_out=held_out) for table, name in pairs]

    def _load(self, reading: Reading, fallback_name: str, source: str | None, *, held_out: bool) -> PromptSet:
        return load_prompts(
            reading,
            fallback_name,
            source=source,
            held_out=held_out,
            check=partial(self.check, reading),
            supervised=self.supervised,
            with_keys=self.with_keys,
            task_columns=self.task_columns,
        )

    def _require_answer(self, prompt: Prompt) -> None:
        if not self.supervised:
            self.scorer.check(prompt)
        elif prompt.response is not None and is_empty(prompt.response):
            raise NoAnswerError(
                f"{prompt.id} has an empty response. If it is in another column, set data.response_key."
            )

    def check(self, reading: Reading, prompt: Prompt) -> None:
        self._counts["rows"] += 1
        try:
            self._require_answer(prompt)
        except NoAnswerError as error:
            label_keys = [reading.label_key] if reading.label_key else label_names(reading)
            has_column = any(lookup(prompt.columns, name) is not ABSENT for name in label_keys)
            if prompt.label is None and not (has_column or self.supervised):
                raise
            is_blank = self.supervised or prompt.label is None or not str(prompt.label).strip()
            fault = "are empty" if is_blank else "give no answer"
            self._counts[fault] += 1
            self._first_errors.setdefault(fault, (prompt.id, str(error)))
        if self.program is None or self.supervised:
            return
        self.program.check(prompt)
        if as_messages(prompt.content)[-1]["role"] == "assistant" and not self.program.takes_begun_turn:
            raise InputError(
                f"{prompt.id} ends in a begun turn of the assistant, which an environment or a command cannot go on "
                "from. Remove that message."
            )


def evaluated_rollouts(config: EvalConfig, sets: Sequence[PromptSet]) -> int:
    """Count the rollouts of one evaluation. Raises `InputError` beyond the limit, where a slip is far more likely."""
    total = sum(len(each) * config.chosen_for(each.config).get("samples", 1) for each in sets)
    if total > MAX_EVALUATED_ROLLOUTS:
        raise InputError(
            f"An evaluation would have {total:,} rollouts, and the limit is {MAX_EVALUATED_ROLLOUTS:,}. Lower "
            "eval.samples or a set's own samples, or evaluate fewer rows (eval.data, eval.sets or eval.holdout)."
        )
    return total


@dataclass(frozen=True)
class LengthLimit:
    """Finds the prompts that are too long. One is never cut: it is refused, or left out if the user set a limit."""

    chat: "Chat"
    max_tokens: int | None
    demonstrator: "Demonstrator | None" = None
    """With one, a row's responses count too."""

    @property
    def limit(self) -> int | None:
        room = None if self.chat.context is None else self.chat.context - 1
        return min((each for each in (room, self.max_tokens) if each is not None), default=None)

    def skip_reason(self, prompt: Prompt) -> str | None:
        try:
            length = self._length_over(prompt)
        except InputError as error:
            return str(error)
        if not length:
            return None
        return f"The {self._what} at {prompt.id} has {length:,} tokens, and the limit is {self.limit:,}."

    def apply(self, prompts: PromptSet, most_measured: int | None = None) -> PromptSet:
        measured = np.sort(np.argsort(-prompts.sizes, kind="stable")[:most_measured]).tolist()
        lengths = {index: self._length_over(prompts[index]) for index in measured}
        over = [index for index in measured if lengths[index]]
        if not over:
            return prompts
        where, length = prompts[over[0]].id, lengths[over[0]]
        if self.max_tokens is None:
            others = f" So do {len(over) - 1:,} more." if len(over) > 1 else ""
            problem = "does not fit" if self.demonstrator else "leaves no room for a response in"
            raise InputError(
                f"The {self._what} at {where} has {length:,} tokens, and {problem} the model's context of "
                f"{self.chat.context:,}.{others} Shorten it, or set data.max_prompt_tokens to leave long "
                f"{self._what}s out."
            )
        if len(over) == len(prompts):
            raise InputError(
                f"Every {self._what} in {prompts.name} has more than {self.limit:,} tokens (data.max_prompt_tokens)."
            )
        share = f"{len(over)} of {len(prompts)} {self._what}s"
        log.warning("Left out %s for having more than %d tokens. The first is %s.", share, self.limit, where)
        return prompts.select(np.delete(np.arange(len(prompts)), over))

    @property
    def _what(self) -> str:
        return "row" if self.demonstrator else "prompt"

    def _length_over(self, prompt: Prompt) -> int | None:
        return (self.demonstrator or self.chat).length_over(prompt, self.limit)


def at_most(prompts: PromptSet, limit: int | None) -> PromptSet:
    """Choose so many at random, since a file may be sorted. The choice is the same for every run."""
    return prompts if limit is None else prompts.select(np.sort(permutation(len(prompts), "eval.limit")[:limit]))
