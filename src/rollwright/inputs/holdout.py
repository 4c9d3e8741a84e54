"""Keep the held-out prompts apart from those that are trained on, for the whole life of a run."""

import base64
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.core.errors import InputError
from rollwright.data.config import DataConfig
from rollwright.data.equality import Hashes, Keys, TaskColumns, first_copies, is_among, settle_generic, with_task
from rollwright.data.order import permutation
from rollwright.data.prompts import PromptSet, rows_fingerprint
from rollwright.rollout.config import EvalConfig

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]
"""True for each prompt of a set that is held out."""

_PROMPT_SETTINGS = ("prompt_key", "choices_key", "assistant_turn", "system_prompt", "template", "image_key")
_ALLOW = "eval.allow_overlap = true"
_SHARED = 0
"""It replaces a bare key that a training prompt has too, and by which a held-out one thus cannot be known."""
_STORED = np.dtype([("shown", "<u8"), ("bare", "<u8")])


@dataclass(frozen=True, eq=False)
class Holdout:
    """What a run stores of its holdout: 20 bytes for each row, and none of its text."""

    rows: str
    """The fingerprint of the training data."""
    places: Sequence[NDArray[np.uint32]]
    """The indices of the held-out rows in each source. They are valid while the rows stay the same."""
    keys: NDArray[np.void]
    """Two hashes of each of those rows, by which they are found among other rows."""
    absent: NDArray[np.void]
    """The keys of prompts that were held out once and are not in the data at present. They may come back."""

    @classmethod
    def of(cls, sources: Sequence[PromptSet], masks: Sequence[Mask]) -> Self:
        all_keys, is_held = _stored(_keys_of(sources)), np.concatenate(masks)
        keys = all_keys[is_held]
        keys["bare"][np.isin(keys["bare"], all_keys["bare"][~is_held])] = _SHARED
        places = [source.places[mask].astype("<u4") for source, mask in zip(sources, masks, strict=True)]
        return cls(rows_fingerprint(sources), places, keys, np.empty(0, _STORED))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        places = [_decode(each, "<u4") for each in stored["places"]]
        return cls(stored["rows"], places, _decode(stored["keys"], _STORED), _decode(stored["absent"], _STORED))

    def to_json(self) -> dict[str, Any]:
        places = list(map(_encode, self.places))
        return {"rows": self.rows, "places": places, "keys": _encode(self.keys), "absent": _encode(self.absent)}

    def find_in(self, sources: Sequence[PromptSet]) -> tuple[list[Mask], "Holdout"]:
        """Return the held-out prompts among the present ones, and what the run is to store from now on."""
        if rows_fingerprint(sources) == self.rows:
            pairs = list(zip(sources, self.places, strict=True))
            masks = [np.isin(source.places, places) for source, places in pairs]
            # Rows that are too long at present stay held out too.
            too_long = [source.stored_keys[np.setdiff1d(places, source.places)] for source, places in pairs]
            unused = _stored(np.concatenate(too_long))
            unused["bare"] = _SHARED
            return masks, replace(self, keys=np.concatenate([Holdout.of(sources, masks).keys, unused]))

        wanted, present = np.concatenate([self.keys, self.absent]), _keys_of(sources)
        moved = wanted[~np.isin(wanted["shown"], _either_way(present, "shown"))]
        absent = moved[~np.isin(moved["bare"], _either_way(present, "bare"))]
        masks = [_has_one_of(each.keys, wanted, "shown") | _has_one_of(each.keys, moved, "bare") for each in sources]
        return masks, replace(Holdout.of(sources, masks), absent=absent)


@dataclass(frozen=True)
class Splitter:
    """Divides the prompts into those to train on and those to evaluate on, as an earlier run did if there is one."""

    data: DataConfig
    eval: EvalConfig
    seed: int
    task_columns: TaskColumns | None
    earlier: Mapping[str, Any] | None
    """The run.json of the run that is resumed, or of the one that is replayed, whose rows a replay must count too."""
    is_replay: bool
    taught: Hashes
    """The questions that the model has learned the answers to in a warm start, and so cannot be tested on."""

    @property
    def compares_prompts(self) -> bool:
        """Whether anything is held out. Where nothing is, the prompts need not be hashed."""
        return self.eval.is_set or self._had_holdout

    def split(
        self, train: list[PromptSet], held_out: list[PromptSet]
    ) -> tuple[list[PromptSet], list[PromptSet], dict[str, Any]]:
        """Return the sets to train on, those to evaluate on, and what run.json is to keep under the key `split`."""
        settle_generic([each.stored_keys for each in (*train, *held_out)])
        if self.earlier is None or self.is_replay:
            masks, holdout = self._draw(train)
        else:
            masks, holdout = self._find_again(train, self.earlier)
        untrained = held_out
        if holdout is not None:
            pairs = list(zip(train, masks, strict=True))
            aside = [self._held_part(source, mask) for source, mask in pairs if mask.any()]
            train = [_trained_part(source, mask) for source, mask in pairs]
            untrained = held_out + aside
            if self.eval.holdout is not None:
                held_out = aside if self._keeps_overlap else [each.select(first_copies(each.keys)) for each in aside]
        if untrained and not self.eval.allow_overlap:
            train = [self._without_overlap(source, _keys_of(untrained)) for source in train]
        if not self.eval.allow_overlap:
            held_out = list(map(self._without_taught, held_out))
        stored = {
            "keeps_overlap": self._keeps_overlap,
            "holdout": holdout and holdout.to_json(),
            "task_columns": self.task_columns and self.task_columns.to_json(),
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

    def _draw(self, train: list[PromptSet]) -> tuple[list[Mask], Holdout | None]:
        if self.eval.holdout is None:
            return [], None
        if self.eval.allow_overlap or self._keeps_overlap:
            masks = _draw_rows(train, self.eval.holdout, self.seed)
        else:
            masks = _draw_prompts(train, self.eval.holdout, self.seed, self.taught)
        if not any(mask.any() for mask in masks):
            raise InputError(_all_taught("the training data"))
        return masks, Holdout.of(train, masks)

    def _without_taught(self, source: PromptSet) -> PromptSet:
        is_taught = np.isin(with_task(source.keys, "question"), self.taught)
        if is_taught.all():
            raise InputError(_all_taught(source.name))
        if is_taught.any():
            share = f"{is_taught.sum():,} of the {len(source):,} held-out rows of {source.name}"
            log.warning("Left out %s, which the warm start has learned. To score them, set %s.", share, _ALLOW)
        return source.select(~is_taught)

    def _find_again(self, train: list[PromptSet], earlier: Mapping[str, Any]) -> tuple[list[Mask], Holdout | None]:
        if not self._had_holdout:
            if self.eval.holdout is not None:
                raise InputError(
                    "The folder holds a different run, which has no eval.holdout and may have trained on any row. "
                    "Name rows that it has not seen with eval.data, or choose a new out."
                )
            return [], None
        holdout = Holdout.from_json(earlier["split"]["holdout"]) if "split" in earlier else self._redraw(train, earlier)
        masks, found = holdout.find_in(train)
        gone = int(np.isin(found.absent["shown"], holdout.keys["shown"]).sum())
        if gone and (self._changed_settings(earlier) or TaskColumns.of_run(earlier) != self.task_columns):
            raise InputError(
                "The folder holds a different run: both the rows and the way in which they become prompts have "
                "changed, so its held-out prompts cannot all be found. Choose a new out, or resume with one change "
                "at a time."
            )
        if gone:
            log.warning("%d held-out rows are gone from the data, so earlier scores are of other rows.", gone)
        if self.eval.holdout != earlier["config"]["eval"]["holdout"]:
            log.warning("A run keeps its holdout out of training, so the change to eval.holdout moves no prompt.")
        return masks, found

    def _redraw(self, train: Sequence[PromptSet], earlier: Mapping[str, Any]) -> Holdout:
        """Release 0.1.0 stored only its config. It drew the holdout by position, so the rows must be the same."""
        config = earlier["config"]
        changed = ["path"] if rows_fingerprint(train) != earlier["identity"]["data.path"] else []
        if config["data"]["max_prompt_tokens"] != self.data.max_prompt_tokens:
            changed.append("max_prompt_tokens")
        elif self.data.max_prompt_tokens is not None:  # then other prompts may be too long
            changed += self._changed_settings(earlier)
        if changed:
            raise InputError(
                f"The folder holds a different run: data.{changed[0]} has changed, and the run has not recorded "
                "which rows it holds out. Choose a new out, or resume once without that change, which records them."
            )
        return Holdout.of(train, _draw_rows(train, config["eval"]["holdout"], config["seed"]))

    def _changed_settings(self, earlier: Mapping[str, Any]) -> list[str]:
        """Name those of the settings that make a prompt of a row which differ from the earlier run's."""

        def values(data: Mapping[str, Any], key: str) -> set[Any]:
            return {table.get(key) for table in (data, *data["sources"])} - {None}

        was, now = earlier["config"]["data"], self.data.model_dump(mode="json")
        return [key for key in _PROMPT_SETTINGS if values(was, key) != values(now, key)]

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


def _all_taught(name: str) -> str:
    return (
        f"The warm start has learned every prompt of {name}, which leaves none to evaluate on. Name other rows in "
        f"eval.data, or set {_ALLOW}."
    )


def _draw_prompts(sources: Sequence[PromptSet], share: float, seed: int, never: Hashes) -> list[Mask]:
    """Draw a share of each source's distinct prompts, with every row in any source that has one of them."""
    held, seen = np.empty(0, np.uint64), never
    for source in sources:
        questions = with_task(source.keys, "question")
        distinct = questions[np.sort(np.unique(questions, return_index=True)[1])]
        undecided = distinct[~np.isin(distinct, seen)]
        count = max(0, _count(len(distinct), share) - int(np.isin(distinct, held).sum()))
        held = np.concatenate([held, undecided[permutation(len(undecided), seed, "holdout")[:count]]])
        seen = np.concatenate([seen, undecided])
    return [np.isin(with_task(source.keys, "question"), held) for source in sources]


def _draw_rows(sources: Sequence[PromptSet], share: float, seed: int) -> list[Mask]:
    """Draw a share of the rows, whatever they hold. Where no prompt is repeated, `_draw_prompts` takes the same."""
    drawn = [permutation(len(source), seed, "holdout")[: _count(len(source), share)] for source in sources]
    return [np.isin(np.arange(len(source)), rows) for source, rows in zip(sources, drawn, strict=True)]


def _trained_part(source: PromptSet, mask: Mask) -> PromptSet:
    if mask.all():
        has_repeats = len(np.unique(with_task(source.keys, "question"))) < len(source)
        hint = f" Equal prompts fall on one side, unless {_ALLOW}." if has_repeats else ""
        raise InputError(f"eval.holdout leaves none of the {len(source):,} prompts of {source.name} to train on.{hint}")
    return source.select(~mask)


def _count(size: int, share: float) -> int:
    return max(1, round(share * size))


def _keys_of(sources: Sequence[PromptSet]) -> NDArray[np.void]:
    return np.concatenate([source.keys for source in sources])


def _stored(keys: Keys) -> Keys:
    stored = np.empty(len(keys), _STORED)
    stored["shown"], stored["bare"] = with_task(keys, "shown"), with_task(keys, "bare")
    return stored


def _either_way(keys: Keys, field: str) -> Hashes:
    """Return the hashes without the task and with it, since other rows may make other prompts generic."""
    return np.stack([keys[field], keys[field] ^ keys["task"]])


def _has_one_of(keys: Keys, stored: Keys, field: str) -> Mask:
    return np.asarray(np.isin(_either_way(keys, field), stored[field]).any(axis=0))


def _encode(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _decode(text: str, dtype: Any) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)
