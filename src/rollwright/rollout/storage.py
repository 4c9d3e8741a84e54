"""The buffer in a checkpoint: one safetensors file, whose tensor `index` is JSON that refers to the other tensors."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from rollwright.data.order import PromptOrder
from rollwright.errors import InputError
from rollwright.rollout.buffer import Buffer, Draft
from rollwright.rollout.ledger import Ledger
from rollwright.runs.files import whole_file
from rollwright.types import Episode, Pixels, Reward, Rollout, Segment

FILE = "buffer.safetensors"


def write_buffer(folder: Path, buffer: Buffer) -> None:
    """A single file, so that a newer buffer can replace it whole. Images that rollouts share are written once."""
    writer = _Writer()
    drafts = [
        _fields(draft) | {"prompt": draft.prompt.id, "rollouts": list(map(writer.rollout, draft.rollouts))}
        for draft in buffer.drafts
    ]
    index = {
        "totals": buffer.ledger.totals,
        "cursor": buffer.cursor,
        "expired": buffer.expired,
        "skipped": buffer.skipped,
    }
    text = json.dumps(index | {"drafts": drafts, "pixels": list(writer.pixels.values())})
    with whole_file(folder / FILE) as draft:
        try:
            save_file(writer.arrays | {"index": np.frombuffer(text.encode(), np.uint8)}, draft)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_buffer(folder: Path, order: PromptOrder) -> Buffer:
    try:
        arrays = load_file(folder / FILE)
        index = json.loads(arrays["index"].tobytes())
        reader = _Reader(arrays, index["pixels"])
        drafts = [Draft(**each) for each in index["drafts"]]
        for draft, each in zip(drafts, index["drafts"], strict=True):
            draft.prompt = replace(order[draft.place], id=each["prompt"])
            draft.rollouts = list(map(reader.rollout, each["rollouts"]))
        return Buffer(Ledger(index["totals"]), index["cursor"], drafts, index["expired"], index.get("skipped", 0))
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / FILE} is damaged ({error!r}).") from error


def _fields(value: Any, *left_out: str) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value) if each.name not in left_out}


def _with_reward(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"reward": stored["reward"] and Reward(**stored["reward"])}


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.pixels: dict[Pixels, dict[str, Any]] = {}

    def rollout(self, rollout: Rollout | None) -> dict[str, Any] | None:
        if rollout is None:
            return None
        return asdict(replace(rollout, segments=())) | {"segments": list(map(self._segment, rollout.segments))}

    def _segment(self, segment: Segment) -> dict[str, Any]:
        if (pixels := segment.pixels) is not None and pixels not in self.pixels:
            self.pixels[pixels] = {
                "number": len(self.pixels),
                "digest": pixels.digest,
                "files": [self._array(np.frombuffer(file, np.uint8)) for file in pixels.files],
                "inputs": self._named(dict(pixels.inputs)),
                "marks": self._named(dict(pixels.marks)),
                "places": self._array(pixels.places),
            }
        return {"arrays": self._named(_fields(segment, "pixels")), "pixels": pixels and self.pixels[pixels]["number"]}

    def _named(self, arrays: dict[str, NDArray[Any] | None]) -> dict[str, str]:
        return {name: self._array(array) for name, array in arrays.items() if array is not None}

    def _array(self, array: NDArray[Any]) -> str:
        self.arrays[name := str(len(self.arrays))] = np.ascontiguousarray(array)
        return name


class _Reader:
    def __init__(self, arrays: dict[str, NDArray[Any]], pixels: list[dict[str, Any]]) -> None:
        self._arrays = arrays
        self._pixels = {
            each["number"]: Pixels(
                each["digest"],
                tuple(arrays[name].tobytes() for name in each["files"]),
                self._named(each["inputs"]),
                self._named(each["marks"]),
                arrays[each["places"]],
            )
            for each in pixels
        }

    def rollout(self, stored: dict[str, Any] | None) -> Rollout | None:
        if stored is None:
            return None
        segments = tuple(
            Segment(**self._named(each["arrays"]), pixels=self._pixels.get(each["pixels"]))
            for each in stored["segments"]
        )
        episode = (each := stored.get("episode")) and Episode(**_with_reward(each))
        return replace(Rollout(**_with_reward(stored)), segments=segments, episode=episode)

    def _named(self, names: dict[str, str]) -> dict[str, Any]:
        return {name: self._arrays[stored] for name, stored in names.items()}
