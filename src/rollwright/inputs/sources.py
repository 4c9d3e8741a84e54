"""Read the training and the held-out data, and keep the prompts that the model can take."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.data.config import DataConfig, NamedReading, Reading
from rollwright.data.layouts import label_names
from rollwright.data.prompts import PromptSet, load_prompts
from rollwright.data.readers import source_name
from rollwright.data.rows import PromptRow
from rollwright.inputs.row_check import RowCheck
from rollwright.rollout.config import EvalConfig, EvalSampling

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)

R = TypeVar("R", bound=NamedReading)

MEASURED_AT_START = 4000
"""How many of each training source's longest prompts are measured at the start. The others are when they are drawn."""
MAX_EVALUATED_ROLLOUTS = 1_000_000


@dataclass(frozen=True)
class HeldOut:
    prompts: PromptSet
    settings: EvalSampling = field(default_factory=EvalSampling)


@dataclass(frozen=True)
class SourceLoader:
    data: DataConfig
    check: RowCheck
    keys_of: Callable[[PromptRow], bytes] | None = None
    """It hashes each prompt, if the prompts are to be compared."""

    def training_sets(self, *, held_out: bool = False) -> list[PromptSet]:
        """With `held_out`, a data set gives its test split, and a generator other rows than it does for training."""
        if not self.data.sources:
            return [self._load(self.data, None, held_out=held_out)]
        named = _by_name(self.data.sources, "data.sources")
        return [self._load(each.over(self.data), name, held_out=held_out) for name, each in named.items()]

    def held_out_sets(self, config: EvalConfig) -> list[HeldOut]:
        """They are read as the training data is, but never from its split or its generator's seed."""
        options = {name: value for name, value in self.data.task_options.items() if name not in ("size", "seed")}
        defaults = self.data.model_copy(update={"split": None, "task_options": options})
        if config.data is not None:
            reading = defaults.model_copy(update={"path": config.data})
            return [HeldOut(self._load(reading, None, held_out=True, fallback_name="eval"))]
        named = _by_name(config.sets, "eval.sets")
        return [HeldOut(self._load(each.over(defaults), name, held_out=True), each) for name, each in named.items()]

    def _load(self, reading: Reading, source: str | None, *, held_out: bool, fallback_name: str = "data") -> PromptSet:
        label_keys = [reading.label_key] if reading.label_key else label_names(reading)
        check = partial(self.check, label_keys=label_keys)
        return load_prompts(reading, fallback_name, source=source, held_out=held_out, check=check, keys_of=self.keys_of)


def evaluated_rollouts(config: EvalConfig, sets: Sequence[HeldOut]) -> int:
    """Count the rollouts of one evaluation. Raises `InputError` beyond the limit, where a slip is far more likely."""
    total = sum(len(each.prompts) * (each.settings.samples or config.samples or 1) for each in sets)
    if total > MAX_EVALUATED_ROLLOUTS:
        raise InputError(
            f"An evaluation would have {total:,} rollouts, and the limit is {MAX_EVALUATED_ROLLOUTS:,}. Lower "
            "eval.samples or a set's own samples, or evaluate fewer rows (eval.data, eval.sets or eval.holdout)."
        )
    return total


@dataclass(frozen=True)
class LengthLimit:
    """A prompt is never cut. It is refused, or left out and counted if the user set a limit."""

    chat: "Chat"
    max_tokens: int | None

    @property
    def limit(self) -> int | None:
        room = None if self.chat.context is None else self.chat.context - 1
        return min((each for each in (room, self.max_tokens) if each is not None), default=None)

    def skip_reason(self, prompt: Prompt) -> str | None:
        try:
            length = self.chat.length_over(prompt, self.limit)
        except InputError as error:
            return str(error)
        return f"The prompt at {prompt.id} has {length:,} tokens, and the limit is {self.limit:,}." if length else None

    def apply(self, prompts: PromptSet, most_measured: int | None = None) -> PromptSet:
        measured = np.sort(np.argsort(-prompts.sizes, kind="stable")[:most_measured]).tolist()
        lengths = {index: self.chat.length_over(prompts[index], self.limit) for index in measured}
        over = [index for index in measured if lengths[index]]
        if not over:
            return prompts
        where, length = prompts[over[0]].id, lengths[over[0]]
        if self.max_tokens is None:
            others = f" So do {len(over) - 1:,} more." if len(over) > 1 else ""
            raise InputError(
                f"The prompt at {where} has {length:,} tokens, and leaves no room for a response in the model's "
                f"context of {self.chat.context:,}.{others} Shorten it, or set data.max_prompt_tokens to leave long "
                "prompts out."
            )
        if len(over) == len(prompts):
            raise InputError(
                f"Every prompt in {prompts.name} has more than {self.limit:,} tokens (data.max_prompt_tokens)."
            )
        share = f"{len(over)} of {len(prompts)}"
        log.warning("Left out %s prompts for having more than %d tokens. The first is %s.", share, self.limit, where)
        return prompts.select(np.delete(np.arange(len(prompts)), over))


def _by_name(readings: Sequence[R], key: str) -> dict[str, R]:
    named: dict[str, R] = {}
    for index, reading in enumerate(readings):
        name = reading.name or source_name(reading.path, f"{key}[{index}]")
        if name in named:
            raise InputError(f"Two of {key} are called {name!r}. Give each a name of its own.")
        named[name] = reading
    return named
