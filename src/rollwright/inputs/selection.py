"""Rejection sampling: make supervised data of the rollouts that were right."""

import base64
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.core.reasoning import THINK_TAGS
from rollwright.core.types import Reward
from rollwright.data.config import Reading
from rollwright.data.conversations import IMAGE_PARTS
from rollwright.data.readers import read_rows
from rollwright.data.responses import IS_TEMPLATED
from rollwright.runs.logs import ROLLOUT_FILE

log = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass
class Selection:
    """It keeps the best few different responses to each prompt. Of equal ones, the later are kept."""

    per_prompt: int
    min_score: float | None
    rollouts: int = 0
    _kept: dict[str, dict[str, tuple[float, list[Row]]]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, source: Path) -> None:
        """`source` is a run folder, of which held-out rollouts are never taken, or a file of rollouts."""
        for file, home in _files_of(source):
            for where, row in read_rows(Reading(path=file)):
                try:
                    self._offer(dict(row), home)
                except (LookupError, TypeError, AttributeError) as error:
                    made_by = "A run and `rollwright eval --save` write such rows"
                    raise InputError(f"{where} is not a rollout ({error!r}). {made_by}.") from None
                except (OSError, ValueError) as error:
                    raise InputError(f"{where}: {error}") from None

    @property
    def prompts(self) -> tuple[int, int]:
        """How many have a response that was kept, and how many there are."""
        return sum(map(bool, self._kept.values())), len(self._kept)

    def rows(self) -> Iterator[Row]:
        for responses in self._kept.values():
            for _, rows in responses.values():
                yield from rows

    def _offer(self, row: Row, home: Path) -> None:
        self.rollouts += 1
        kept = self._kept[json.dumps([row["prompt"], row.get("template_values"), row.get("images")])]
        if row["reward"] is None or row["finish_reason"] != "stop" or not self._is_good(row["reward"]):
            return
        response = json.dumps(row["response_ids"])
        kept.pop(response, None)
        kept[response] = row["reward"]["score"], list(_supervised_rows(row, home))
        if len(kept) > self.per_prompt:
            del kept[min(kept, key=lambda each: kept[each][0])]

    def _is_good(self, stored: Row) -> bool:
        reward = Reward(stored["score"], {name: value for name, value in stored.items() if name != "score"})
        if self.min_score is not None:
            return reward.score >= self.min_score
        if not reward.has_accuracy:
            raise ValueError(f"its score of {reward.score:g} does not tell right from wrong. Pass --min-score.")
        return reward.accuracy == 1


def _files_of(source: Path) -> list[tuple[Path, Path]]:
    """Return each file with the folder that its images are relative to."""
    if not source.is_dir():
        name = ROLLOUT_FILE.fullmatch(source.name)
        if name and name[1] == "eval":
            log.warning("%s has held-out prompts. A model that learns from them cannot be scored on them.", source)
        return [(source, source.parent.parent if name else source.parent)]
    names = filter(None, (ROLLOUT_FILE.fullmatch(each.name) for each in source.glob("rollouts/*.jsonl")))
    steps = sorted((int(name[2]), name[0]) for name in names if name[1] != "eval")
    if not steps:
        raise InputError(f"{source} is no run folder, or has stored no training rollouts (log.rollouts_every).")
    return [(source / "rollouts" / name, source) for _, name in steps]


def _supervised_rows(row: Row, home: Path) -> Iterator[Row]:
    """A single turn keeps its bare prompt, to which the next run adds its own template and system prompt."""
    images = [_data_url(home, name) for name in row.get("images", ())]
    rest = {name: row[name] for name in ("label", "tools") if row.get(name) is not None}
    if "conversations" not in row:
        opens = row.get("starts_in_reasoning") and tuple(row.get("reasoning_format") or THINK_TAGS) == THINK_TAGS
        said = {"prompt": _bare(row["prompt"]), "response": "<think>\n" * bool(opens) + row["response"]}
        said[IS_TEMPLATED] = False
        yield row.get("template_values", {}) | said | rest | ({"images": images} if images else {})
        return
    for conversation, sizes in zip(row["conversations"], row["replies"], strict=True):
        pairs = zip(_bare(conversation), sizes, strict=True)
        messages = [each if size or each["role"] != "assistant" else each | {"weight": 0} for each, size in pairs]
        count = sum(part.get("type") in IMAGE_PARTS for part in _parts(conversation))
        own, images = images[:count], images[count:]
        yield {"messages": messages, IS_TEMPLATED: True} | rest | ({"images": own} if own else {})


def _bare(content: Any) -> Any:
    """An image's part names a file of the first data set, or nothing at all."""
    if isinstance(content, str):
        return content

    def bare(parts: Sequence[Row]) -> list[Row]:
        return [{"type": "image"} if part.get("type") in IMAGE_PARTS else part for part in parts]

    return [each | {"content": bare(each["content"])} if _parts([each]) else each for each in content]


def _parts(messages: Sequence[Row]) -> list[Row]:
    return [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]


def _data_url(home: Path, name: str) -> str:
    path = (home / name).resolve()
    if not path.is_relative_to(home.resolve()):
        raise ValueError(f"its image {name!r:.200} lies outside {home}.")
    return f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"
