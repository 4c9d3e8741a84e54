"""Read the groups of a step's file: in brief, in full, and as the visits of one prompt over training."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, TypeVar

from rollwright.runs.jsonl import Row, read_rows
from rollwright.runs.logs import PER_TOKEN
from rollwright.viewer.ledger import place_of
from rollwright.viewer.pieces import load_tokenizer, pieces
from rollwright.viewer.run import Run

T = TypeVar("T")
MOST_VISITS = 24
_SEARCHED = ("prompt_id", "prompt", "label", "response", "conversations", "error")


def groups(run: Run, kind: str, step: int, containing: bytes = b"") -> Iterator[list[Row]]:
    stored = read_rows(run.rollouts(kind, step), containing=containing)
    return (list(group) for _, group in groupby(stored, key_of))


def key_of(row: Row) -> str:
    """Name a row's group. Held-out sets share a file, and each numbers its own groups."""
    return f"{row['dataset']}/{row.get('group_id')}" if row.get("dataset") else str(row.get("group_id"))


def find_group(run: Run, kind: str, step: int, key: str) -> list[Row]:
    containing = f'"group_id": {key.rpartition("/")[2]},'.encode()
    return next((group for group in groups(run, kind, step, containing) if key_of(group[0]) == key), [])


def brief(group: Sequence[Row], search: str = "") -> dict[str, Any]:
    first, prompt = group[0], group[0].get("prompt")
    last_message = prompt[-1] if isinstance(prompt, list) and prompt else prompt
    opening = last_message.get("content") if isinstance(last_message, dict) else last_message
    if isinstance(opening, list):
        opening = " ".join(str(part.get("text") or "") for part in opening if isinstance(part, dict))
    return {
        "key": key_of(first),
        "prompt_id": first.get("prompt_id"),
        "opening": str(opening or "")[:160],
        "rollouts": [
            {
                "score": _score(row),
                "length": len(row.get("response_ids") or ()),
                "truncated": row.get("finish_reason") == "length",
                "versions": len(set(row.get("versions") or ())),
                "tool_calls": (row.get("counts") or {}).get("tool_calls", 0),
                "found": not search or _holds(row, search),
            }
            for row in group
        ],
    }


def in_full(run: Run, group: Sequence[Row], *, tokens: bool) -> list[Row]:
    if not tokens:
        return [_without_tokens(row) for row in group]
    tokenizer = load_tokenizer(run.file("tokenizer.json"))
    return [
        _without_tokens(row)
        | {
            "has_tokenizer": tokenizer is not None,
            "pieces": [piece for reply in _replies(row) for piece in pieces(tokenizer, reply)],
            "logprobs": [each if each is None else round(each, 4) for each in row.get("logprobs") or ()],
            "versions": row.get("versions") or [],
        }
        for row in group
    ]


def visit(kind: str, step: int, group: Sequence[Row]) -> dict[str, Any]:
    """Describe a group by its median rollout, which says more of the policy than its luckiest."""
    ranked = sorted([row for row in group if _score(row) is not None] or group, key=lambda row: _score(row) or 0)
    return {"kind": kind, "step": step, **brief(group), "median": _without_tokens(ranked[len(ranked) // 2])}


def follow(run: Run, prompt_id: str, dataset: str) -> dict[str, Any]:
    """List a prompt's visits. The ledger tells in which steps it was drawn, so that only their files are read."""
    containing, stored = f'"prompt_id": {json.dumps(prompt_id)}'.encode(), run.stored_steps()
    if dataset:
        places = [("eval", step) for step in stored["eval"]]
    else:
        fates = read_rows(run.file("ledger.jsonl"), containing=containing)
        drawn = dict.fromkeys(map(place_of, fates))
        has_file = {(kind, step) for kind, steps in stored.items() for step in steps}
        places = [place for place in drawn if place in has_file]
    visits = [
        visit(kind, step, group)
        for kind, step in spread(places, MOST_VISITS)
        for group in groups(run, kind, step, containing)
        if group[0].get("prompt_id") == prompt_id and (group[0].get("dataset") or "") == dataset
    ]
    return {"visits": visits, "steps_left_out": max(0, len(places) - MOST_VISITS)}


def spread(items: Sequence[T], most: int) -> list[T]:
    """Pick evenly spaced items, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def _score(row: Row) -> float | None:
    reward = row.get("reward")
    score = reward.get("score") if isinstance(reward, dict) else None
    return score if isinstance(score, int | float) else None


def _without_tokens(row: Row) -> Row:
    kept = {name: value for name, value in row.items() if name not in PER_TOKEN}
    return kept | {"length": len(row.get("response_ids") or ())}


def _replies(row: Row) -> Iterator[list[int]]:
    """Split the ids by reply, so that a broken character at the end of one does not take in the start of the next."""
    ids, start = row.get("response_ids") or [], 0
    for end in accumulate(chain.from_iterable(row.get("replies") or ())):
        yield ids[start:end]
        start = end
    yield ids[start:]


def _holds(row: Row, search: str) -> bool:
    values = [row.get(name) for name in _SEARCHED]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif value is not None and search.lower() in str(value).lower():
            return True
    return False
