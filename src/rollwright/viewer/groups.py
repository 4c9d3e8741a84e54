"""Read the groups of a step's rollout file: as summaries, in full, and as the visits of one prompt over training."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, TypeVar

from rollwright.runs.jsonl import Row, read_rows
from rollwright.runs.logs import PER_TOKEN
from rollwright.viewer.ledger import rollout_file_of
from rollwright.viewer.run import Run
from rollwright.viewer.search import matches
from rollwright.viewer.tokens import load_tokenizer, token_texts

T = TypeVar("T")
_MAX_VISITS = 24


def read_groups(run: Run, kind: str, step: int, containing: str = '"rollout_id": ') -> Iterator[list[Row]]:
    """Yield the groups of a rollout file, of which only the lines with the text `containing` are parsed."""
    rows = read_rows(run.file(f"rollouts/{kind}_rollout_{step}.jsonl"), containing=containing)
    return (list(group) for _, group in groupby(rows, group_key))


def group_key(row: Row) -> str:
    """Name a row's group. Held-out sets share a file, and each numbers its own groups."""
    return f"{row['dataset']}/{row.get('group_id')}" if row.get("dataset") else str(row.get("group_id"))


def find_group(run: Run, kind: str, step: int, key: str) -> list[Row]:
    candidates = read_groups(run, kind, step, containing=f'"group_id": {key.rpartition("/")[2]},')
    return next((group for group in candidates if group_key(group[0]) == key), [])


def summarize(group: Sequence[Row], search: str = "", *, only_written: bool = False) -> Row:
    """Describe a group for the list of a step's groups. `found` says whether a rollout holds the text `search`."""
    rollouts = [
        {
            "score": _score(row),
            "length": len(row["response_ids"]),
            "truncated": row["finish_reason"] == "length",
            "versions": len(set(row["versions"] or ())),
            "tool_calls": row.get("counts", {}).get("tool_calls", 0),
            "found": not search or matches(row, search, only_written=only_written),
        }
        for row in group
    ]
    return {
        "key": group_key(group[0]),
        "dataset": group[0].get("dataset"),
        "prompt_id": group[0]["prompt_id"],
        "preview": _last_text(group[0]["prompt"])[:160],
        "is_demonstration": _is_demonstration(group[0]),
        "rollouts": rollouts,
    }


def without_tokens(row: Row) -> Row:
    kept = {name: value for name, value in row.items() if name not in PER_TOKEN}
    return kept | {"length": len(row["response_ids"]), "is_demonstration": _is_demonstration(row)}


def with_tokens(run: Run, row: Row) -> Row:
    """Return a rollout with the text, the logprob and the version of each token. A demonstration has none."""
    if _is_demonstration(row):
        return without_tokens(row)
    path = run.file("tokenizer.json")
    tokenizer = load_tokenizer(path, path.stat().st_mtime) if path else None
    # Each reply is decoded alone, so that a broken character at its end does not take in the start of the next.
    bounds = [0, *accumulate(chain.from_iterable(row.get("replies", ()))), None]
    replies = [row["response_ids"][start:end] for start, end in pairwise(bounds)]
    return without_tokens(row) | {
        "has_tokenizer": tokenizer is not None,
        "pieces": [text for reply in replies for text in token_texts(tokenizer, reply)],
        "logprobs": [each if each is None else round(each, 4) for each in row["logprobs"]],
        "versions": row["versions"],
    }


def describe_visit(kind: str, step: int, group: Sequence[Row]) -> Row:
    """Describe a group by its median rollout, which says more of the policy than its luckiest."""
    scored = [row for row in group if _score(row) is not None]
    ranked = sorted(scored or group, key=lambda row: _score(row) or 0)
    return {"kind": kind, "step": step, **summarize(group), "median": without_tokens(ranked[len(ranked) // 2])}


def follow_prompt(run: Run, prompt_id: str, dataset: str) -> Row:
    """List a prompt's visits. The ledger tells in which steps it was drawn, so that only their files are read."""
    containing, stored = f'"prompt_id": {json.dumps(prompt_id)}', run.stored_steps()
    if dataset:
        files = [("eval", step) for step in stored["eval"]]
    else:
        fates = read_rows(run.file("ledger.jsonl"), containing=containing)
        files = [(kind, step) for kind, step in dict.fromkeys(map(rollout_file_of, fates)) if step in stored[kind]]
    visits = [
        describe_visit(kind, step, group)
        for kind, step in evenly_spaced(files, _MAX_VISITS)
        for group in read_groups(run, kind, step, containing)
        if group[0]["prompt_id"] == prompt_id and group[0].get("dataset", "") == dataset
    ]
    return {"visits": visits, "steps_left_out": max(0, len(files) - _MAX_VISITS)}


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (count - 1))] for index in range(count)]


def _is_demonstration(row: Row) -> bool:
    """Tell whether a row was given to a supervised run, and so was neither sampled nor scored."""
    return row["logprobs"] is None


def _score(row: Row) -> float | None:
    return row["reward"]["score"] if row["reward"] else None


def _last_text(prompt: Any) -> str:
    """Return the text of a plain prompt, or of the last of its messages."""
    content = prompt[-1].get("content") if prompt and isinstance(prompt, list) else prompt
    if isinstance(content, list):
        return " ".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content or "")
