import asyncio
from dataclasses import replace

import pytest

from rollwright.engines.builtin import cache
from rollwright.models.fast_path import wrap_model
from tests import tiny


@pytest.mark.parametrize(("family", "cache_gb"), [("llama", 40 * 256 / 1e9), ("qwen3_moe", None), ("lfm2", None)])
async def test_tokens_are_handed_out_as_they_are_drawn_and_change_no_answer(family, cache_gb, device, monkeypatch):
    """Llama's cache is so small that jobs are preempted."""
    monkeypatch.setattr(cache, "BLOCK_SIZE", 4)
    engine = tiny.make_engine(wrap_model(tiny.make_model(family)), device, cache_gb=cache_gb)
    requests = [tiny.request(tiny.random_ids(5, seed), seed, 12 + seed) for seed in range(4)]
    plain = await asyncio.gather(*map(engine.generate, requests))
    heard = [[] for _ in requests]
    streamed = [replace(each, on_tokens=own.append) for each, own in zip(requests, heard, strict=True)]
    generations = await asyncio.gather(*map(engine.generate, streamed))
    assert heard == [[[token] for token in each.ids] for each in plain]
    for generation, expected in zip(generations, plain, strict=True):
        assert generation.ids == expected.ids
        assert expected.routes is None or (generation.routes == expected.routes).all()
