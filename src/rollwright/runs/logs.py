"""Write the run's JSON Lines files, and roll them back to a checkpoint."""

import functools
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import pydantic_core
from PIL import Image

from rollwright.core.types import NOT_SAMPLED, Fate, Group, Rollout
from rollwright.runs.files import sync, to_json, whole_file, write_draft, write_whole
from rollwright.runs.jsonl import Row, read_rows

Log = Literal["metrics", "eval", "ledger", "baseline"]
KINDS = ("train", "dropped", "eval")
ROLLOUT_FILE = re.compile(r"(train|dropped|eval)_rollout_(\d+)\.jsonl")
PER_TOKEN = ("response_ids", "logprobs", "versions")
"""The columns of a rollout's row that have a number for each token."""
Drafts = dict[Path, Path]
"""Hidden files, each with the path that it is to be renamed to."""


@dataclass(frozen=True)
class Logs:
    folder: Path

    def append(self, log: Log, rows: Iterable[Mapping[str, Any]]) -> None:
        with self._path(log).open("a", encoding="utf-8") as file:
            file.write("".join(to_json(row) + "\n" for row in rows))

    def read(self, log: Log) -> Iterator[Row]:
        return read_rows(self._path(log), strict=True)

    def draft_rollouts(self, kind: str, step: int, groups: Iterable[tuple[Group, Mapping[str, Any]]]) -> Drafts:
        """Write a row for each rollout, in a hidden file. Each group comes with further columns for its rows."""
        path = self.folder / "rollouts" / f"{kind}_rollout_{step}.jsonl"
        path.parent.mkdir(exist_ok=True)
        return {write_draft(path, rollout_lines(groups, self.folder, "rollouts/images")): path}

    def flush(self) -> None:
        """Put the rows on disk, so that a power cut cannot leave a checkpoint ahead of those that lead up to it."""
        for log in get_args(Log):
            if self._path(log).exists():
                sync(self._path(log))

    def roll_back(self, step: int) -> None:
        """Drop what was recorded after `step`, since it is about to happen again."""
        for log in get_args(Log):
            if self._path(log).exists():
                write_whole(self._path(log), (to_json(row) for row in self.read(log) if row["step"] <= step))
        for path in self.folder.glob("rollouts/*.jsonl"):
            if (match := ROLLOUT_FILE.fullmatch(path.name)) and int(match[2]) > step:
                path.unlink()

    def _path(self, log: Log) -> Path:
        return self.folder / f"{log}.jsonl"


def rollout_lines(groups: Iterable[tuple[Group, Mapping[str, Any]]], home: Path, images: str) -> Iterator[str]:
    """Encode each rollout, and store its images in the folder `images` under `home`."""

    @functools.lru_cache(64)  # a group's rollouts have the same ones
    def store(file: bytes) -> str:
        """An image's name is made of its content, so it is stored only once."""
        kind = (Image.open(io.BytesIO(file)).format or "image").lower()
        name = f"{images}/{hashlib.sha256(file).hexdigest()[:32]}.{kind}"
        if not (path := home / name).exists():
            path.parent.mkdir(exist_ok=True)
            with whole_file(path) as draft:
                draft.write_bytes(file)
        return name

    for group, columns in groups:
        for rollout in group.rollouts:
            stored = list(map(store, _image_files(rollout)))
            yield _rollout_line({**rollout_row(group, rollout), "images": stored, **columns})


def _image_files(rollout: Rollout) -> list[bytes]:
    return [file for segment in rollout.segments if segment.pixels for file in segment.pixels.files]


def _rollout_line(row: Row) -> str:
    """Encode a row. Most of it is numbers, at which pydantic is many times faster than the standard library."""
    per_token = {name: row.pop(name) for name in PER_TOKEN}
    numbers = pydantic_core.to_json(per_token, inf_nan_mode="null").decode()
    return f"{to_json(row).removesuffix('}')}, {numbers.removeprefix('{')}"


def ledger_row(step: int, fate: Fate) -> Row:
    group = fate.group
    return {"step": step, "group_id": group.id, "prompt_id": group.prompt.id, "fate": fate.name, "reason": fate.reason}


def rollout_row(group: Group, rollout: Rollout) -> Row:
    reward, episode = rollout.reward, rollout.episode
    row: Row = {
        "group_id": group.id,
        "rollout_id": rollout.id,
        "prompt_id": group.prompt.id,
        "prompt": group.prompt.content,
        "label": group.prompt.label,
        "source": group.prompt.source,
        "response": rollout.response,
        "starts_in_reasoning": rollout.starts_in_reasoning,
        "reasoning_format": rollout.reasoning_format,
        "reward": None if reward is None else {"score": reward.score, **reward.parts},
        "error": rollout.error,
        "finish_reason": rollout.finish_reason,
        "max_length": rollout.max_length,
        "response_ids": rollout.response_ids,
        "logprobs": _of_trained_tokens(rollout, "logprobs"),
        "versions": _of_trained_tokens(rollout, "versions"),
    }
    if row["versions"][:1] == [NOT_SAMPLED]:  # it is the data's own response
        row |= {"logprobs": None, "versions": None}
    row |= {name: value for name in ("tools", "template_values") if (value := getattr(group.prompt, name))}
    if episode:
        row |= {"conversations": episode.conversations, "counts": episode.counts, "replies": episode.replies}
    return row


def _of_trained_tokens(rollout: Rollout, array: str) -> list[Any]:
    values: list[Any] = []
    for segment in rollout.segments:
        values += getattr(segment, array)[segment.mask].tolist()
    return values
