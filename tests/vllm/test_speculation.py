import asyncio

import pytest

from rollwright.engines.servers.host import LocalHost
from rollwright.types import Sampling
from tests import tiny
from tests.engines.servers.rig import real_vllm, serving

pytestmark = pytest.mark.vllm


def test_greedy_speculation_on_two_tensor_parallel_ranks_is_right_and_is_counted():
    model = tiny.make_model("qwen3", spread=0.1, hidden_size=64, head_dim=32)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    asked = tiny.request([0, 5, 6, 7], max_new_tokens=60, temperature=0)

    async def generate(spec, url):
        async with serving({"kind": "vllm", "urls": [url]}, spec, LocalHost()) as replica:
            return await replica.generate(asked), await replica.counters()

    config = {"tp": 2, "options": {"speculative_config": ngram}}
    with real_vllm(model, config, sampling=Sampling(8, temperature=0)) as server:
        generation, counters = asyncio.run(generate(*server))
    assert tiny.gap(model, asked, generation) < 1e-4
    assert 0 < counters["accepted"] <= counters["drafted"] <= 3 * counters["passes"]
