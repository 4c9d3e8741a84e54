"""Keep the held-out prompts apart from those that are trained on, for the whole life of a run."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.data.config import DataConfig, Reading
from rollwright.data.equality import Keys, TaskColumns, first_copies, is_among, settle_generic, with_task
from rollwright.data.holdout import Holdout, Mask, draw_prompts, draw_rows, rows_fingerprint
from rollwright.data.prompts import PromptSet
from rollwright.inputs.sources import HeldOut
from rollwright.rollout.config import EvalConfig

log = logging.getLogger(__name__)

_PROMPT_SETTINGS = ("prompt_key", "choices_key", "assistant_turn", "system_prompt", "template", "image_key")
_ALLOW = "eval.allow_overlap = true"


@dataclass(frozen=True)
class Splitter:
    data: DataConfig
    eval: EvalConfig
    seed: int
    task_columns: TaskColumns | None
    earlier: Mapping[str, Any] | None
    """The run.json of the run that is resumed, or of the one that is replayed, whose rows a replay must count too."""
    is_replay: bool

    @property
    def compares_prompts(self) -> bool:
        """Whether anything is held out. Where nothing is, the prompts need not be hashed."""
        return self.eval.is_set or self._had_holdout

    def split(
        self, train: list[PromptSet], held_out: list[HeldOut]
    ) -> tuple[list[PromptSet], list[HeldOut], dict[str, Any]]:
        """Return the sets to train on, those to evaluate on, and what run.json is to keep under the key `split`."""
        if self.compares_prompts:
            train, held_out = _with_generic_settled(train, held_out)
        if self.earlier is None or self.is_replay:
            masks, holdout = self._draw(train)
        else:
            masks, holdout = self._find_again(train, self.earlier)
        untrained = [each.prompts for each in held_out]
        if holdout is not None:
            pairs = list(zip(train, masks, strict=True))
            aside = [self._held_part(source, mask) for source, mask in pairs if mask.any()]
            train = [_trained_part(source, mask) for source, mask in pairs]
            untrained += aside
            if self.eval.holdout is not None:
                scored = aside if self._keeps_overlap else [each.select(first_copies(each.keys)) for each in aside]
                held_out = list(map(HeldOut, scored))
        if untrained and not self.eval.allow_overlap:
            keys = np.concatenate([each.keys for each in untrained])
            train = [self._without_overlap(source, keys) for source in train]
        columns = self.task_columns
        stored = {
            "keeps_overlap": self._keeps_overlap,
            "holdout": holdout and holdout.to_json(),
            "task_columns": columns and {"named": columns.named, "reads_any": columns.reads_any},
        }
        return train, held_out, stored

    @property
    def _keeps_overlap(self) -> bool:
        """Release 0.1.0 stored no split and compared no prompts, so the data cursor of its runs counts every row."""
        return self.earlier is not None and self.earlier.get("split", {}).get("keeps_overlap", True)

    @property
    def _had_holdout(self) -> bool:
        """A run that has one keeps it out of training, even once `eval.holdout` is unset."""
        return bool(self.earlier and self.earlier.get("split", self.earlier["config"]["eval"])["holdout"])

    @property
    def _setup(self) -> str:
        """The fingerprint of the settings that make a prompt of a row. Stored runs hold it, so it may never change."""
        readings: list[Reading] = [source.over(self.data) for source in self.data.sources] or [self.data]
        settings = sorted({repr([getattr(reading, key) for key in _PROMPT_SETTINGS]) for reading in readings})
        columns = self.task_columns
        task = columns and f"TaskColumns(named={columns.named!r}, reads_any={columns.reads_any})"
        return hashlib.sha256(f"[{settings}, {task}]".encode()).hexdigest()[:12]

    def _draw(self, train: list[PromptSet]) -> tuple[list[Mask], Holdout | None]:
        share = self.eval.holdout
        if share is None:
            return [], None
        if self.eval.allow_overlap or self._keeps_overlap:
            masks = [draw_rows(source, share, self.seed) for source in train]
        else:
            masks = draw_prompts(train, share, self.seed)
        return masks, Holdout.of(train, masks, self._setup)

    def _find_again(self, train: list[PromptSet], earlier: Mapping[str, Any]) -> tuple[list[Mask], Holdout | None]:
        if not self._had_holdout:
            if self.eval.holdout is not None:
                raise InputError(
                    "The folder holds a different run, which has no eval.holdout and may have trained on any row. "
                    "Name rows that it has not seen with eval.data, or choose a new out."
                )
            return [], None
        holdout = Holdout.from_json(earlier["split"]["holdout"]) if "split" in earlier else self._redraw(train, earlier)
        masks, found = holdout.find_in(train, self._setup)
        if self.eval.holdout != earlier["config"]["eval"]["holdout"]:
            log.warning("A run keeps its holdout out of training, so the change to eval.holdout moves no prompt.")
        gone = len(found.absent) - len(holdout.absent)
        if gone > 0:
            log.warning(
                "%d held-out rows are gone from the data, so the scores before and after differ in their rows.", gone
            )
        return masks, found

    def _redraw(self, train: Sequence[PromptSet], earlier: Mapping[str, Any]) -> Holdout:
        """Release 0.1.0 stored only its config. It drew the holdout by position, so the rows must be the same."""
        was, now = earlier["config"]["data"], self.data.model_dump(mode="json")
        has_limit = was["max_prompt_tokens"] is not None or now["max_prompt_tokens"] is not None
        changed = [key for key in ("max_prompt_tokens", *_PROMPT_SETTINGS) if has_limit and was.get(key) != now[key]]
        if rows_fingerprint(train) != earlier["identity"]["data.path"]:
            changed.insert(0, "path")
        if changed:
            raise InputError(
                f"The folder holds a different run: data.{changed[0]} has changed, and the run has not recorded "
                "which rows it holds out. Choose a new out, or resume once without that change, which records them."
            )
        share, seed = earlier["config"]["eval"]["holdout"], earlier["config"]["seed"]
        return Holdout.of(train, [draw_rows(source, share, seed) for source in train], self._setup)

    def _held_part(self, source: PromptSet, mask: Mask) -> PromptSet:
        return replace(source.select(mask), name=f"{source.name} holdout" if self.data.sources else "holdout")

    def _without_overlap(self, source: PromptSet, held_out_keys: Keys) -> PromptSet:
        overlap = is_among(source.keys, held_out_keys)
        if not overlap.any():
            return source
        found = f"{overlap.sum():,} of the {len(source):,} training rows of {source.name}"
        if self._keeps_overlap:
            log.warning("%s have a held-out prompt. This run goes on training on them; a new one would not.", found)
            return source
        if overlap.all():
            raise InputError(
                f"Every prompt of {source.name} is held out too, which leaves none to train on. Evaluate on other "
                f"rows, or set {_ALLOW} to score the prompts that are trained on."
            )
        first = source[int(overlap.argmax())].id
        advice = f"To keep them, set {_ALLOW}."
        log.warning("Left out %s, whose prompts are held out. The first is %s. %s", found, first, advice)
        return source.select(~overlap)


def _with_generic_settled(train: list[PromptSet], held_out: list[HeldOut]) -> tuple[list[PromptSet], list[HeldOut]]:
    sets = [*train, *(each.prompts for each in held_out)]
    settled = settle_generic([each.stored_keys for each in sets])
    sets = [replace(each, stored_keys=keys) for each, keys in zip(sets, settled, strict=True)]
    train, evaluated = sets[: len(train)], sets[len(train) :]
    return train, [replace(each, prompts=prompts) for each, prompts in zip(held_out, evaluated, strict=True)]


def _trained_part(source: PromptSet, mask: Mask) -> PromptSet:
    if mask.all():
        has_repeats = len(np.unique(with_task(source.keys, "question"))) < len(source)
        hint = f" Equal prompts fall on one side, unless {_ALLOW}." if has_repeats else ""
        raise InputError(f"eval.holdout leaves none of the {len(source):,} prompts of {source.name} to train on.{hint}")
    return source.select(~mask)
