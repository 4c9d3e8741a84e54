"""The stored form of a checkpoint's buffer and of a saved batch.

Each is one safetensors file, whose tensor `index` is JSON that refers to the other tensors by name. Every key is
spelled out here, since the keys are the format: renaming an attribute must not change them.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rollwright.agents.retention import as_saved
from rollwright.core.errors import InputError, RoutesLost
from rollwright.core.prompts import Pixels, Prompt
from rollwright.core.reasoning import ReasoningFormat
from rollwright.core.routes import AnyRoutes, Routes, RoutesHandle, RoutesPiece, RouteStore, join_routes
from rollwright.core.token_sets import Allowed
from rollwright.core.types import Episode, Fate, Group, Reward, Rollout, RolloutBatch, Segment
from rollwright.data.order import PromptOrder
from rollwright.rollout.buffer import Buffer, PendingGroup
from rollwright.rollout.history import LastResult, PromptHistory
from rollwright.rollout.ledger import Ledger
from rollwright.rollout.tensor_file import LazyArray, write_tensors
from rollwright.runs.files import FORMAT_VERSION, require_known_format, to_compact_json, to_json, whole_file

log = logging.getLogger(__name__)

FILE = "buffer.safetensors"
Json = dict[str, Any]


@dataclass(frozen=True)
class BulkLoader:
    """How stored routes and pixels come back into a run."""

    store: RouteStore | None = None
    """With a store, routes go into it piece by piece and come back as handles."""
    restore_pixels: Callable[[Pixels], Pixels] | None = None
    """Gives stored pixels the `inputs` that this run uses. They are stored with none if those were a handle."""


def write_buffer(folder: Path, buffer: Buffer) -> None:
    """It is a single file, so that a newer buffer can replace it whole."""
    writer = _Writer()
    groups = [
        {
            "id": group.id,
            "place": group.position,
            "prompt": group.prompt.id,
            "rollouts": [writer.rollout(as_saved(rollout)) for rollout in group.rollouts],
            "tail": group.tail,
            "verdict": None if group.status == "pending" else group.status,
            "reason": group.reason,
            "began_at": group.first_version,
        }
        for group in buffer.groups
    ]
    position = {"cursor": buffer.cursor, "expired": buffer.expired, "skipped": buffer.skipped}
    history = [[row, each.epoch, each.pass_rate, each.streak] for row, each in buffer.history.results.items()]
    writer.write(folder / FILE, {"totals": buffer.ledger.totals, **position, "drafts": groups, "history": history})


def read_buffer(folder: Path, order: PromptOrder, bulk: BulkLoader | None = None) -> Buffer:
    with _open(folder / FILE, bulk) as (index, reader):
        buffer = Buffer(Ledger(index["totals"]), index["cursor"], [], index["expired"], index["skipped"])
        for stored in index["drafts"]:
            group = PendingGroup(
                id=stored["id"],
                position=stored["place"],
                prompt=replace(order[stored["place"]], id=stored["prompt"]),
                rollouts=[each and reader.rollout(each) for each in stored["rollouts"]],
                tail=stored["tail"],
                status=stored["verdict"] or "pending",
                reason=stored["reason"],
                first_version=stored["began_at"],
            )
            buffer.groups.append(group)
            if group.status in ("pending", "completed") and any(map(reader.has_lost_routes, stored["rollouts"])):
                buffer.expire(group, "its routes were lost before they could be saved")
        buffer.history = PromptHistory({row: LastResult(*rest) for row, *rest in index.get("history", ())})
    return buffer


def write_batch(path: Path, batch: RolloutBatch) -> None:
    """It holds rewards and not advantages, so that a replay can use another algorithm."""
    writer, fates = _Writer(), []
    for fate in batch.fates:
        group = fate.group if fate.name == "trained" else fate.group.without_bulk()
        prompt = group.prompt
        row = to_json({"id": prompt.id, "content": prompt.content, "label": prompt.label, "source": prompt.source})
        rollouts = [writer.rollout(rollout) for rollout in group.rollouts]
        ending = {"name": fate.name, "reason": fate.reason, "weight": fate.weight}
        fates.append({**ending, "id": group.id, "prompt": json.loads(row), "rollouts": rollouts})
    path.parent.mkdir(exist_ok=True)
    counts = {"ledger": batch.ledger, "skipped": batch.skipped, "screen_samples": batch.screen_samples}
    writer.write(path, {"fates": fates, **counts})


def read_batch(path: Path, bulk: BulkLoader | None = None) -> RolloutBatch:
    with _open(path, bulk) as (index, reader):
        fates = []
        for stored in index["fates"]:
            row = stored["prompt"]
            prompt = Prompt(row["id"], row["content"], row["label"], source=row["source"])
            group = Group(stored["id"], prompt, tuple(map(reader.rollout, stored["rollouts"])))
            fates.append(Fate(group, stored["name"], stored["reason"], stored.get("weight", 1)))
        screened = index.get("screen_samples")
        return RolloutBatch(fates, index["ledger"], generated=0, skipped=index["skipped"], screen_samples=screened)


class _Writer:
    """Turns rollouts into JSON, and gathers their arrays. What rollouts share is written once."""

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any] | LazyArray] = {}
        self._pixels: dict[Pixels, Json] = {}
        self._pieces: dict[RoutesPiece, str] = {}
        self._token_sets: dict[bytes, str] = {}
        self._lost: set[str] = set()

    def write(self, path: Path, index: Json) -> None:
        text = to_compact_json(index | {"pixels": list(self._pixels.values())})
        # `lost` comes last, since only writing the pieces shows which of them are gone.
        lost = LazyArray(
            (len(self._arrays),), np.dtype(bool), lambda: np.array([name in self._lost for name in self._arrays], bool)
        )
        arrays = self._arrays.copy()
        arrays["index"], arrays["lost"] = np.frombuffer(text, np.uint8), lost
        with whole_file(path) as draft:
            write_tensors(draft, arrays, {"format_version": str(FORMAT_VERSION)})
        if self._lost:
            log.warning("%d pieces of routes are lost, so a resume draws their groups' prompts again.", len(self._lost))

    def rollout(self, rollout: Rollout | None) -> Json | None:
        if rollout is None:
            return None
        return {
            "id": rollout.id,
            "segments": [self._segment(segment) for segment in rollout.segments],
            "response": rollout.response,
            "finish_reason": rollout.finish_reason,
            "starts_in_reasoning": rollout.starts_in_reasoning,
            "reasoning_format": rollout.reasoning_format,
            "reward": self._reward(rollout.reward),
            "error": rollout.error,
            "max_length": rollout.max_length,
            "episode": rollout.episode and self._episode(rollout.episode),
        }

    def _episode(self, episode: Episode) -> Json:
        return {
            "conversations": episode.conversations,
            "replies": episode.replies,
            "counts": episode.counts,
            "reward": self._reward(episode.reward),
            "state": episode.state,
        }

    def _reward(self, reward: Reward | None) -> Json | None:
        return None if reward is None else {"score": reward.score, "parts": reward.parts}

    def _segment(self, segment: Segment) -> Json:
        pixels = segment.pixels
        if pixels is not None and pixels not in self._pixels:
            self._pixels[pixels] = {
                "number": len(self._pixels),
                "digest": pixels.digest,
                "files": [self._array(np.frombuffer(file, np.uint8)) for file in pixels.files],
                "inputs": self._named(pixels.inputs if isinstance(pixels.inputs, dict) else {}),  # not a handle's
                "marks": self._named(pixels.marks),
                "places": self._array(pixels.places),
                "rendered": pixels.rendered,
            }
        return {
            "arrays": self._named(
                {"ids": segment.ids, "mask": segment.mask, "logprobs": segment.logprobs, "versions": segment.versions}
            ),
            "pixels": pixels and self._pixels[pixels]["number"],
            "routes": self._routes(segment.routes),
            "allowed": [[at, self._token_set(each.tokens), each.logprob] for at, each in segment.allowed.items()],
        }

    def _token_set(self, tokens: bytes) -> str:
        if tokens not in self._token_sets:
            self._token_sets[tokens] = self._array(np.frombuffer(tokens, np.uint8))
        return self._token_sets[tokens]

    def _routes(self, routes: AnyRoutes | None) -> list[str]:
        if not isinstance(routes, RoutesHandle):
            return [] if routes is None else [self._array(routes)]
        for piece in routes.pieces:
            if piece not in self._pieces:
                name = self._pieces[piece] = str(len(self._arrays))
                fetch = partial(_fetch, routes.store, piece, name, self._lost)
                self._arrays[name] = LazyArray(piece.shape, piece.dtype, fetch)
        return [self._pieces[piece] for piece in routes.pieces]

    def _named(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, str]:
        return {key: self._array(array) for key, array in arrays.items()}

    def _array(self, array: NDArray[Any]) -> str:
        name = str(len(self._arrays))
        self._arrays[name] = array
        return name


def _fetch(store: RouteStore, piece: RoutesPiece, name: str, lost: set[str]) -> Routes:
    """The loss of a node is when a checkpoint is most needed, so it must not prevent one.

    As a method it would tie its writer into a cycle, which would hold every piece until the next garbage collection.
    """
    try:
        return store.get([piece.key])[0]
    except RoutesLost:
        lost.add(name)
        return np.zeros(piece.shape, piece.dtype)


@contextmanager
def _open(path: Path, bulk: BulkLoader | None) -> Iterator[tuple[Json, "_Reader"]]:
    require_known_format(path)
    try:
        with safe_open(path, "np") as file:
            index = json.loads(file.get_tensor("index").tobytes())
            yield index, _Reader(file.get_tensor, index["pixels"], bulk or BulkLoader())
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}).") from error


class _Reader:
    """Turns the JSON of rollouts back into rollouts."""

    def __init__(self, read: Callable[[str], NDArray[Any]], pixels: list[Json], bulk: BulkLoader) -> None:
        self._read, self._bulk = read, bulk
        self._lost = set(map(str, np.flatnonzero(read("lost"))))
        self._pieces: dict[str, AnyRoutes] = {}
        self._token_set = cache(lambda name: read(name).tobytes())
        self._pixels = {stored["number"]: self._read_pixels(stored) for stored in pixels}

    def rollout(self, stored: Json) -> Rollout:
        return Rollout(
            id=stored["id"],
            segments=tuple(map(self._segment, stored["segments"])),
            response=stored["response"],
            finish_reason=stored["finish_reason"],
            starts_in_reasoning=stored["starts_in_reasoning"],
            reward=self._reward(stored["reward"]),
            error=stored["error"],
            max_length=stored["max_length"],
            episode=stored["episode"] and self._episode(stored["episode"]),
            reasoning_format=ReasoningFormat(*form) if (form := stored.get("reasoning_format")) else None,
        )

    def has_lost_routes(self, rollout: Json | None) -> bool:
        return rollout is not None and any(self._lost.intersection(each["routes"]) for each in rollout["segments"])

    def _episode(self, stored: Json) -> Episode:
        reward = self._reward(stored["reward"])
        return Episode(stored["conversations"], stored["replies"], stored["counts"], reward, stored["state"])

    def _reward(self, stored: Json | None) -> Reward | None:
        return None if stored is None else Reward(stored["score"], stored["parts"])

    def _segment(self, stored: Json) -> Segment:
        arrays = self._named(stored["arrays"])
        pixels = self._pixels.get(stored["pixels"])
        routes = None if self._lost.intersection(stored["routes"]) else join_routes(*map(self._piece, stored["routes"]))
        allowed = {at: Allowed(self._token_set(name), logprob) for at, name, logprob in stored.get("allowed", ())}
        return Segment(arrays["ids"], arrays["mask"], arrays["logprobs"], arrays["versions"], pixels, routes, allowed)

    def _piece(self, name: str) -> AnyRoutes:
        if self._bulk.store is None:
            return self._read(name)
        if name not in self._pieces:
            self._pieces[name] = RoutesHandle.of(self._read(name), self._bulk.store)
        return self._pieces[name]

    def _read_pixels(self, stored: Json) -> Pixels:
        files = tuple(self._read(name).tobytes() for name in stored["files"])
        inputs, marks = self._named(stored["inputs"]), self._named(stored["marks"])
        pixels = Pixels(stored["digest"], files, inputs, marks, self._read(stored["places"]), stored["rendered"])
        return self._bulk.restore_pixels(pixels) if self._bulk.restore_pixels else pixels

    def _named(self, names: Mapping[str, str]) -> dict[str, NDArray[Any]]:
        return {key: self._read(name) for key, name in names.items()}
