"""Read the training and the held-out data, and keep the prompts that the model can take."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.data.config import DataConfig, NamedReading, Reading
from rollwright.data.layouts import label_names
from rollwright.data.prompts import PromptSet, load_prompts
from rollwright.data.readers import source_name
from rollwright.data.rows import PromptRow
from rollwright.rollout.config import EvalSet

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

log = logging.getLogger(__name__)

MEASURED_AT_START = 4000
"""Of each training source, so many of the longest prompts. Any other is measured when it is drawn."""

Check = Callable[[Prompt, Sequence[str]], None]
"""It is given each prompt, and the names that its source's label column may have."""
KeysOf = Callable[[PromptRow], bytes]


@dataclass(frozen=True)
class HeldOut:
    prompts: PromptSet
    settings: EvalSet


def image_fingerprints(train: Sequence[PromptSet], held_out: Sequence[HeldOut]) -> dict[str, str]:
    """For the run's identity. The rows' own fingerprint knows an image file only by its name."""
    sets = (*train, *(each.prompts for each in held_out))
    found = ", ".join(each.image_fingerprint for each in sets if each.has_images)
    return {"the images": found} if found else {}


def training_sets(
    config: DataConfig, check: Check, *, held_out: bool = False, keys_of: KeysOf | None = None
) -> list[PromptSet]:
    load = partial(_load, held_out=held_out, check=check, keys_of=keys_of)
    if not config.sources:
        return [load(config)]
    names = _names(config.sources, "data.sources")
    return [load(each.over(config), source=name) for name, each in zip(names, config.sources, strict=True)]


def held_out_sets(config: Config, check: Check, keys_of: KeysOf | None = None) -> list[HeldOut]:
    """They are read as the training data is, but never from its split or its generator's seed."""
    options = {name: value for name, value in config.data.task_options.items() if name not in ("size", "seed")}
    defaults = config.data.model_copy(update={"split": None, "task_options": options})
    load = partial(_load, held_out=True, check=check, keys_of=keys_of)
    if config.eval.data is not None:
        only = EvalSet.model_construct(path=config.eval.data)
        return [HeldOut(load(only.over(defaults), "eval"), only)]
    return [
        HeldOut(load(each.over(defaults), source=name), each)
        for name, each in zip(_names(config.eval.sets, "eval.sets"), config.eval.sets, strict=True)
    ]


@dataclass(frozen=True)
class LengthLimit:
    """A prompt is never cut. It is refused, or left out and counted if the user set a limit."""

    chat: "Chat"
    max_tokens: int | None

    @property
    def limit(self) -> int | None:
        room = None if self.chat.context is None else self.chat.context - 1
        return min((each for each in (room, self.max_tokens) if each is not None), default=None)

    def objection(self, prompt: Prompt) -> str | None:
        try:
            length = self.chat.length_over(prompt, self.limit)
        except InputError as error:
            return str(error)
        return f"The prompt at {prompt.id} has {length:,} tokens, and the limit is {self.limit:,}." if length else None

    def apply(self, prompts: PromptSet, most_measured: int | None = None) -> PromptSet:
        measured = np.sort(np.argsort(-prompts.sizes, kind="stable")[:most_measured]).tolist()
        over = {index: length for index in measured if (length := self.chat.length_over(prompts[index], self.limit))}
        if not over:
            return prompts
        where, length = prompts[min(over)].id, over[min(over)]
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
        counts = len(over), len(prompts), self.limit
        log.warning("Left out %d of %d prompts for having more than %d tokens. The first is %s.", *counts, where)
        return prompts.select(np.delete(np.arange(len(prompts)), list(over)))


def _load(reading: Reading, fallback_name: str = "data", *, check: Check, **options: Any) -> PromptSet:
    names = [reading.label_key] if reading.label_key else label_names(reading)
    return load_prompts(reading, fallback_name, check=lambda prompt: check(prompt, names), **options)


def _names(readings: Sequence[NamedReading], key: str) -> list[str]:
    names = [each.name or source_name(each.path, f"{key}[{index}]") for index, each in enumerate(readings)]
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two of {key} are called {doubled[0]!r}. Give each a name of its own.")
    return names
