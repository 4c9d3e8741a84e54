"""Score responses that were made elsewhere."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import groupby, islice
from typing import Any

import numpy as np

from rollwright.core.errors import InputError
from rollwright.core.types import Generation, Prompt, Rollout, Segment
from rollwright.data import columns
from rollwright.data.config import Reading
from rollwright.data.readers import read_rows
from rollwright.data.row_parser import RowParser
from rollwright.rewards.scorer import RewardScorer

_AT_ONCE = 256

Item = tuple[Prompt, Rollout]


async def rescore(config: Reading, scorer: RewardScorer) -> AsyncGenerator[dict[str, Any], None]:
    """Each row with its `score`, in their order. Neighbours with one `group_id` are a group."""

    def company(item: Item) -> object:
        group = item[0].columns.get("group_id")
        return item[0].id if group is None else (group, item[0].label, item[0].source, item[0].content)

    groups = (list(members) for _, members in groupby(_items(config), company))
    async with aclosing(scorer):
        while batch := list(islice(groups, _AT_ONCE)):
            for rows in await asyncio.gather(*(_score(scorer, each) for each in batch)):
                for row in rows:
                    yield row


async def _score(scorer: RewardScorer, items: Sequence[Item]) -> list[dict[str, Any]]:
    rows = [
        {name: value for name, value in each.columns.items() if name not in ("error", "parts")} for each, _ in items
    ]
    try:
        scorer.check(items[0][0])
    except InputError as error:
        return [row | {"score": None, "error": str(error)} for row in rows]
    if scorer.takes_group(items[0][0]):
        scored = await scorer(items[0][0], [rollout for _, rollout in items])
    else:
        scored = [each for (each,) in await asyncio.gather(*(scorer(prompt, [rollout]) for prompt, rollout in items))]
    return [
        row
        | (
            {"score": each.reward.score, "parts": each.reward.parts}
            if each.reward
            else {"score": None, "error": each.error}
        )
        for row, each in zip(rows, scored, strict=True)
    ]


def _items(config: Reading) -> Iterator[Item]:
    parser = None
    for where, row in read_rows(config):
        parser = parser or RowParser(row, where, config, needs_prompt=False)
        parsed = parser.parse(row, where)
        source = row["source"] if isinstance(row.get("source"), str) else columns.own_source(row)
        yield Prompt(where, parsed.content, parsed.label, parsed.columns, source=source), _rollout(row, where)


def _rollout(row: columns.Row, where: str) -> Rollout:
    """What a run's own rollout files say besides the text is used too."""
    response, ids = columns.require(row, "response", where), row.get("response_ids")
    if isinstance(response, list | dict):
        raise InputError(f"{where}: the response must be text, but it is {response!r:.80}.")
    segment = Segment.of_context(np.zeros(1, np.int32))
    if isinstance(ids, list) and all(isinstance(each, int) and 0 <= each < 2**31 for each in ids):
        segment = segment.extended(Generation(ids, [0.0] * len(ids), [0] * len(ids), "stop"))
    return Rollout(
        str(row.get("rollout_id", where)),
        (segment,),
        "" if response is None else str(response),
        "length" if row.get("finish_reason") == "length" else "stop",
        row.get("starts_in_reasoning") is True,
        max_length=limit if isinstance(limit := row.get("max_length"), int) else None,
    )
