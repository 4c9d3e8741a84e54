"""Keep the held-out prompts apart from those that are trained on, for the whole life of a run."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rollwright.agents.programs import Program
from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.data.config import Reading
from rollwright.data.equality import Keys, TaskColumns, first_copies, is_among, row_keys, settle_generic, with_task
from rollwright.data.holdout import Holdout, Mask, draw_prompts, draw_rows, rows_fingerprint
from rollwright.data.prompts import PromptSet
from rollwright.inputs.sources import HeldOut, KeysOf
from rollwright.rollout.config import EvalSet

log = logging.getLogger(__name__)

Record = Mapping[str, Any]
"""The content of a run's run.json."""

_SETUP = ("prompt_key", "choices_key", "assistant_turn", "system_prompt", "template", "image_key")
_ALLOW = "eval.allow_overlap = true"


@dataclass(frozen=True)
class Split:
    train: list[PromptSet]
    held_out: list[HeldOut]
    stored: dict[str, Any]
    """For run.json, under the key `split`."""


def split_data(
    config: Config, train: list[PromptSet], held_out: list[HeldOut], earlier: Record | None, columns: TaskColumns | None
) -> Split:
    """`held_out` are the sets of `eval.data` or `eval.sets`. `earlier` is the record of the run that is resumed.

    A replay must count the same rows as the run that it replays, so for a replay `earlier` is the record of that.
    """
    # Runs without a stored split were begun when prompts were not compared, and their cursor counts on every row.
    keeps_overlap = earlier is not None and earlier.get("split", {"keeps_overlap": True})["keeps_overlap"]
    allows_overlap = config.eval.allow_overlap or keeps_overlap
    if _compares(config, earlier):
        train, held_out = _with_generic_settled(train, held_out)
    setup = _setup(config, columns)
    if earlier is None or config.batches.replay is not None:
        masks, holdout = _draw(config, train, setup, allows_overlap=allows_overlap)
    else:
        masks, holdout = _find_again(config, train, setup, earlier)

    compared = [each.prompts for each in held_out]
    if masks is not None:
        aside = [_held_part(config, source, mask) for source, mask in zip(train, masks, strict=True) if mask.any()]
        train = [_trained_part(source, mask) for source, mask in zip(train, masks, strict=True)]
        compared += aside
        if config.eval.holdout is not None:
            scored = aside if keeps_overlap else [each.select(first_copies(each.keys)) for each in aside]
            held_out = [HeldOut(each, EvalSet(path=[])) for each in scored]
    if compared and not config.eval.allow_overlap:
        keys = np.concatenate([each.keys for each in compared])
        train = [_without_overlap(source, keys, keeps_overlap=keeps_overlap) for source in train]
    stored = {
        "keeps_overlap": keeps_overlap,
        "holdout": holdout and holdout.to_json(),
        "task_columns": columns and asdict(columns),
    }
    return Split(train, held_out, stored)


def task_columns(program: Program | None, replayed: Record | None) -> TaskColumns | None:
    """A replay loads no agent, so it takes them from the record of the run that it replays."""
    if program is not None:
        return program.task_columns
    stored = replayed.get("split", {}).get("task_columns") if replayed else None
    return TaskColumns(tuple(stored["named"]), stored["reads_any"]) if stored else None


def comparison(config: Config, earlier: Record | None, columns: TaskColumns | None) -> KeysOf | None:
    """How the prompts are to be compared. None where nothing is held out, which saves hashing them."""
    return partial(row_keys, columns=columns) if _compares(config, earlier) else None


def _compares(config: Config, earlier: Record | None) -> bool:
    evaluates = config.eval.data is not None or config.eval.holdout is not None or bool(config.eval.sets)
    return evaluates or (earlier is not None and _has_holdout(earlier))


def _with_generic_settled(train: list[PromptSet], held_out: list[HeldOut]) -> tuple[list[PromptSet], list[HeldOut]]:
    sets = [*train, *(each.prompts for each in held_out)]
    settled = settle_generic([each.stored_keys for each in sets])
    sets = [replace(each, stored_keys=keys) for each, keys in zip(sets, settled, strict=True)]
    train, evaluated = sets[: len(train)], sets[len(train) :]
    return train, [replace(each, prompts=prompts) for each, prompts in zip(held_out, evaluated, strict=True)]


def _has_holdout(earlier: Record) -> bool:
    """A run that has one keeps it out of training, even once `eval.holdout` is unset."""
    return (earlier["split"] if "split" in earlier else earlier["config"]["eval"])["holdout"] is not None


def _draw(
    config: Config, train: list[PromptSet], setup: str, *, allows_overlap: bool
) -> tuple[list[Mask] | None, Holdout | None]:
    if (share := config.eval.holdout) is None:
        return None, None
    if allows_overlap:
        masks = [draw_rows(source, share, config.seed) for source in train]
    else:
        masks = draw_prompts(train, share, config.seed)
    return masks, Holdout.of(train, masks, setup)


def _find_again(
    config: Config, train: list[PromptSet], setup: str, earlier: Record
) -> tuple[list[Mask] | None, Holdout | None]:
    share = config.eval.holdout
    if not _has_holdout(earlier):
        if share is not None:
            raise InputError(
                f"{config.out} holds a different run, which has no eval.holdout and may have trained on any row. "
                "Name rows that it has not seen with eval.data, or choose a new out."
            )
        return None, None
    if "split" in earlier:
        holdout = Holdout.from_json(earlier["split"]["holdout"])
    else:
        holdout = _from_config(config, train, setup, earlier)
    masks, found = holdout.find_in(train, setup)
    if share != earlier["config"]["eval"]["holdout"]:
        log.warning("A run keeps its holdout out of training, so the change to eval.holdout moves no prompt.")
    if len(found.absent) > len(holdout.absent):
        gone = len(found.absent) - len(holdout.absent)
        log.warning(
            "%d held-out rows are gone from the data, so the scores before and after differ in their rows.", gone
        )
    return masks, found


def _from_config(config: Config, train: Sequence[PromptSet], setup: str, earlier: Record) -> Holdout:
    """The holdout of a run that stored only its config. It was drawn by position, so the rows must be the same."""
    was, now = earlier["config"]["data"], config.data.model_dump(mode="json")
    has_limit = was["max_prompt_tokens"] is not None or now["max_prompt_tokens"] is not None
    changed = [f"data.{key}" for key in ("max_prompt_tokens", *_SETUP) if has_limit and was.get(key) != now[key]]
    if rows_fingerprint(train) != earlier["identity"]["data.path"]:
        changed.insert(0, "data.path")
    if changed:
        raise InputError(
            f"{config.out} holds a different run: {changed[0]} has changed, and the run has not recorded which rows it "
            "holds out. Choose a new out, or resume once without that change, which records them."
        )
    share, seed = earlier["config"]["eval"]["holdout"], earlier["config"]["seed"]
    return Holdout.of(train, [draw_rows(source, share, seed) for source in train], setup)


def _setup(config: Config, columns: TaskColumns | None) -> str:
    readings: list[Reading] = [source.over(config.data) for source in config.data.sources] or [config.data]
    settings = {repr([getattr(reading, key) for key in _SETUP]) for reading in readings}
    return hashlib.sha256(repr([sorted(settings), columns]).encode()).hexdigest()[:12]


def _held_part(config: Config, source: PromptSet, mask: Mask) -> PromptSet:
    return replace(source.select(mask), name=f"{source.name} holdout" if config.data.sources else "holdout")


def _trained_part(source: PromptSet, mask: Mask) -> PromptSet:
    if mask.all():
        repeats = f" Equal prompts fall on one side, unless {_ALLOW}."
        raise InputError(
            f"eval.holdout leaves none of the {len(source):,} prompts of {source.name} to train on."
            + (repeats if len(np.unique(with_task(source.keys, "question"))) < len(source) else "")
        )
    return source.select(~mask)


def _without_overlap(source: PromptSet, held_out_keys: Keys, *, keeps_overlap: bool) -> PromptSet:
    overlap = is_among(source.keys, held_out_keys)
    if not overlap.any():
        return source
    found = f"{overlap.sum():,} of the {len(source):,} training rows of {source.name}"
    if keeps_overlap:
        log.warning("%s have a held-out prompt. This run goes on training on them; a new one would not.", found)
        return source
    if overlap.all():
        raise InputError(
            f"Every prompt of {source.name} is held out too, which leaves none to train on. Evaluate on other rows, "
            f"or set {_ALLOW} to score the prompts that are trained on."
        )
    first = source[int(overlap.argmax())].id
    log.warning("Left out %s, whose prompts are held out. The first is %s. To keep them, set %s.", found, first, _ALLOW)
    return source.select(~overlap)
