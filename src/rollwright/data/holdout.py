"""Choose the prompts that `eval.holdout` sets aside, and find the same ones again when a run is resumed."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollwright.core.errors import InputError
from rollwright.data.equality import Hashes, Keys, with_task
from rollwright.data.order import permutation
from rollwright.data.prompts import PromptSet

Mask = NDArray[np.bool_]
"""True for each prompt of a set that is held out."""

_SHARED = 0
"""It replaces a bare key that a training prompt has too, and by which a held-out one thus cannot be known."""
_STORED = np.dtype([("shown", "<u8"), ("bare", "<u8")])


@dataclass(frozen=True, eq=False)
class Holdout:
    """What a run stores of its holdout: 20 bytes for each row, and none of its text."""

    rows: str
    """The fingerprint of the training data."""
    setup: str
    """The fingerprint of the settings that make a prompt of a row."""
    places: Sequence[NDArray[np.uint32]]
    """The indices of the held-out rows in each source. They are valid while the rows stay the same."""
    keys: NDArray[np.void]
    """Two hashes of each of those rows, by which they are found among other rows."""
    absent: NDArray[np.void]
    """The keys of prompts that were held out once and are not in the data at present. They may come back."""

    @classmethod
    def of(cls, sources: Sequence[PromptSet], masks: Sequence[Mask], setup: str) -> Self:
        all_keys, is_held = _stored(_keys_of(sources)), np.concatenate(masks)
        keys = all_keys[is_held]
        keys["bare"][np.isin(keys["bare"], all_keys["bare"][~is_held])] = _SHARED
        places = [source.places[mask].astype(np.uint32) for source, mask in zip(sources, masks, strict=True)]
        return cls(rows_fingerprint(sources), setup, places, keys, np.empty(0, _STORED))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        places = [_decode(each, "<u4") for each in stored["places"]]
        keys, absent = _decode(stored["keys"], _STORED), _decode(stored["absent"], _STORED)
        return cls(stored["rows"], stored["setup"], places, keys, absent)

    def to_json(self) -> dict[str, Any]:
        places = [_encode(each.astype("<u4")) for each in self.places]
        keys = {"keys": _encode(self.keys), "absent": _encode(self.absent)}
        return {"rows": self.rows, "setup": self.setup, "places": places, **keys}

    def find_in(self, sources: Sequence[PromptSet], setup: str) -> tuple[list[Mask], "Holdout"]:
        """Return the held-out prompts among the present ones, and what the run is to store from now on."""
        if rows_fingerprint(sources) == self.rows:
            pairs = list(zip(sources, self.places, strict=True))
            masks = [np.isin(source.places, places) for source, places in pairs]
            keys = Holdout.of(sources, masks, setup).keys
            # Rows that are too long at present stay held out too.
            too_long = [source.stored_keys[np.setdiff1d(places, source.places)] for source, places in pairs]
            unused = _stored(np.concatenate(too_long))
            unused["bare"] = _SHARED
            return masks, Holdout(self.rows, setup, self.places, np.concatenate([keys, unused]), self.absent)

        wanted, present = np.concatenate([self.keys, self.absent]), _keys_of(sources)
        moved = wanted[~np.isin(wanted["shown"], _either_way(present, "shown"))]
        absent = moved[~np.isin(moved["bare"], _either_way(present, "bare"))]
        if setup != self.setup and np.isin(absent["shown"], self.keys["shown"]).any():
            raise InputError(
                "The folder holds a different run: both the rows and the way in which they become prompts have "
                "changed, so its held-out prompts cannot all be found. Choose a new out, or resume with one change "
                "at a time."
            )
        masks = [_has_one_of(each.keys, wanted, "shown") | _has_one_of(each.keys, moved, "bare") for each in sources]
        return masks, replace(Holdout.of(sources, masks, setup), absent=absent)


def draw_prompts(sources: Sequence[PromptSet], share: float, seed: int) -> list[Mask]:
    """Draw a share of each source's distinct prompts, with every row in any source that has one of them."""
    held = seen = np.empty(0, np.uint64)
    for source in sources:
        questions = with_task(source.keys, "question")
        distinct = questions[np.sort(np.unique(questions, return_index=True)[1])]
        undecided = distinct[~np.isin(distinct, seen)]
        count = max(0, _count(len(distinct), share) - int(np.isin(distinct, held).sum()))
        held = np.concatenate([held, undecided[permutation(len(undecided), seed, "holdout")[:count]]])
        seen = np.concatenate([seen, undecided])
    return [np.isin(with_task(source.keys, "question"), held) for source in sources]


def draw_rows(source: PromptSet, share: float, seed: int) -> Mask:
    """Draw a share of the rows, whatever they hold. Where no prompt is repeated, `draw_prompts` takes the same."""
    mask = np.zeros(len(source), bool)
    mask[permutation(len(source), seed, "holdout")[: _count(len(source), share)]] = True
    return mask


def rows_fingerprint(sources: Sequence[PromptSet]) -> str:
    return ", ".join(source.fingerprint for source in sources)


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
