"""Rollouts, and the buffer, as one safetensors file, whose tensor `index` is JSON that refers to the other tensors."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rollwright.agents.retention import as_saved
from rollwright.core.errors import InputError, RoutesLost
from rollwright.core.routes import AnyRoutes, Piece, Routes, RoutesHandle, RouteStore, join_routes
from rollwright.core.types import Episode, Pixels, Reward, Rollout, Segment
from rollwright.data.order import PromptOrder
from rollwright.rollout.buffer import Buffer, PendingGroup
from rollwright.rollout.ledger import Ledger
from rollwright.rollout.tensor_file import Entry, write_tensors
from rollwright.runs.files import FORMAT_VERSION, require_known_format, whole_file

log = logging.getLogger(__name__)

FILE = "buffer.safetensors"
Restore = Callable[[Pixels], Pixels]
"""Gives stored pixels the `inputs` that this run uses. They have none if those were a handle."""


def write_buffer(folder: Path, buffer: Buffer) -> None:
    """A single file, so that a newer buffer can replace it whole. What rollouts share is written once."""
    writer = Writer()
    drafts = [
        _fields(draft)
        | {"prompt": draft.prompt.id, "rollouts": [writer.rollout(as_saved(each)) for each in draft.rollouts]}
        for draft in buffer.drafts
    ]
    index = {
        "totals": buffer.ledger.totals,
        "cursor": buffer.cursor,
        "expired": buffer.expired,
        "skipped": buffer.skipped,
    }
    writer.write(folder / FILE, index | {"drafts": drafts})


def read_buffer(
    folder: Path, order: PromptOrder, store: RouteStore | None = None, restore: Restore | None = None
) -> Buffer:
    with reading(folder / FILE, store, restore) as (index, reader):
        drafts = [PendingGroup(**each) for each in index["drafts"]]
        buffer = Buffer(Ledger(index["totals"]), index["cursor"], drafts, index["expired"], index["skipped"])
        for draft, each in zip(drafts, index["drafts"], strict=True):
            draft.prompt = replace(order[draft.place], id=each["prompt"])
            draft.rollouts = list(map(reader.rollout, each["rollouts"]))
            if draft.verdict in (None, "completed") and any(map(reader.has_lost_routes, each["rollouts"])):
                buffer.expire(draft, "its routes were lost before they could be saved")
    return buffer


@contextmanager
def reading(path: Path, store: RouteStore | None, restore: Restore | None) -> Iterator[tuple[Any, "Reader"]]:
    """A file's index and its rollouts. With a store, routes go into it piece by piece, and come back as handles."""
    require_known_format(path)
    try:
        with safe_open(path, "np") as file:
            index = json.loads(file.get_tensor("index").tobytes())
            yield index, Reader(file, index["pixels"], store, restore or (lambda pixels: pixels))
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}).") from error


def _fields(value: Any, *left_out: str) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if name not in left_out}


def _with_reward(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"reward": stored["reward"] and Reward(**stored["reward"])}


def _fetch(store: RouteStore, piece: Piece, name: str, lost: set[str]) -> Routes:
    """The loss of a node is when a checkpoint is most needed, so it must not prevent one.

    As a method it would tie its writer into a cycle, which would hold every piece until the next garbage collection.
    """
    try:
        return store.get([piece.key])[0]
    except RoutesLost:
        lost.add(name)
        return np.zeros(piece.shape, piece.dtype)


class Writer:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.pixels: dict[Pixels, dict[str, Any]] = {}
        self.lost: set[str] = set()
        self._pieces: dict[Piece, str] = {}

    def rollout(self, rollout: Rollout | None) -> dict[str, Any] | None:
        if rollout is None:
            return None
        nested = {
            "reward": rollout.reward and vars(rollout.reward),
            "episode": rollout.episode and asdict(rollout.episode),
        }
        return vars(rollout) | nested | {"segments": list(map(self._segment, rollout.segments))}

    def write(self, path: Path, index: dict[str, Any]) -> None:
        text = json.dumps(index | {"pixels": list(self.pixels.values())})
        # Last, since only writing the pieces shows which of them are gone.
        lost = Entry(
            (len(self.entries),), np.dtype(bool), lambda: np.array([n in self.lost for n in self.entries], bool)
        )
        entries = self.entries | {"index": Entry.of(np.frombuffer(text.encode(), np.uint8)), "lost": lost}
        with whole_file(path) as draft:
            write_tensors(draft, entries, {"format_version": str(FORMAT_VERSION)})
        if self.lost:
            log.warning("%d pieces of routes are lost, so a resume draws their groups' prompts again.", len(self.lost))

    def _segment(self, segment: Segment) -> dict[str, Any]:
        if (pixels := segment.pixels) is not None and pixels not in self.pixels:
            self.pixels[pixels] = {
                "number": len(self.pixels),
                "digest": pixels.digest,
                "files": [self._array(np.frombuffer(file, np.uint8)) for file in pixels.files],
                "inputs": self._named(dict(pixels.inputs) if isinstance(pixels.inputs, dict) else {}),  # not a handle's
                "marks": self._named(dict(pixels.marks)),
                "places": self._array(pixels.places),
                "rendered": pixels.rendered,
            }
        return {
            "arrays": self._named(_fields(segment, "pixels", "routes")),
            "pixels": pixels and self.pixels[pixels]["number"],
            "routes": self._routes(segment.routes),
        }

    def _routes(self, routes: AnyRoutes | None) -> list[str]:
        if not isinstance(routes, RoutesHandle):
            return [] if routes is None else [self._array(routes)]
        for piece in routes.pieces:
            if piece not in self._pieces:
                name = self._pieces[piece] = str(len(self.entries))
                self.entries[name] = Entry(
                    piece.shape, piece.dtype, partial(_fetch, routes.store, piece, name, self.lost)
                )
        return [self._pieces[piece] for piece in routes.pieces]

    def _named(self, arrays: dict[str, NDArray[Any] | None]) -> dict[str, str]:
        return {name: self._array(array) for name, array in arrays.items() if array is not None}

    def _array(self, array: NDArray[Any]) -> str:
        self.entries[name := str(len(self.entries))] = Entry.of(array)
        return name


class Reader:
    def __init__(self, file: Any, pixels: list[dict[str, Any]], store: RouteStore | None, restore: Restore) -> None:
        self._read, self._store = file.get_tensor, store
        self._lost = set(map(str, np.flatnonzero(self._read("lost"))))
        self._pieces: dict[str, AnyRoutes] = {}
        self._pixels = {each["number"]: restore(self._read_pixels(each)) for each in pixels}

    def rollout(self, stored: dict[str, Any] | None) -> Rollout | None:
        if stored is None:
            return None
        segments = tuple(map(self._segment, stored["segments"]))
        episode = (each := stored.get("episode")) and Episode(**_with_reward(each))
        return replace(Rollout(**_with_reward(stored)), segments=segments, episode=episode)

    def has_lost_routes(self, rollout: dict[str, Any] | None) -> bool:
        return rollout is not None and any(self._lost.intersection(each["routes"]) for each in rollout["segments"])

    def _segment(self, stored: dict[str, Any]) -> Segment:
        arrays = {name: self._read(each) for name, each in stored["arrays"].items()}
        routes = None if self._lost.intersection(names := stored["routes"]) else join_routes(*map(self._piece, names))
        return Segment(**arrays, pixels=self._pixels.get(stored["pixels"]), routes=routes)

    def _piece(self, name: str) -> AnyRoutes:
        if self._store is None:
            routes: Routes = self._read(name)
            return routes
        if name not in self._pieces:
            self._pieces[name] = RoutesHandle.of(self._read(name), self._store)
        return self._pieces[name]

    def _read_pixels(self, stored: dict[str, Any]) -> Pixels:
        files = tuple(self._read(name).tobytes() for name in stored["files"])
        inputs, marks = ({name: self._read(each) for name, each in stored[key].items()} for key in ("inputs", "marks"))
        return Pixels(stored["digest"], files, inputs, marks, self._read(stored["places"]), stored["rendered"])
