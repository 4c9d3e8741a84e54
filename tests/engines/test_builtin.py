import asyncio

import pytest
import torch

from rollwright import RunError
from rollwright.core.protocols import Progress
from rollwright.engines.builtin import cache, scheduler
from rollwright.models.fast_path import wrap_model
from rollwright.models.kernels import matmul
from rollwright.weight_sync.shared import SharedWeights
from tests import tiny

BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, float32


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a few tokens fill several."""
    monkeypatch.setattr(cache, "BLOCK_SIZE", 4)


def mixed_requests():
    """Groups of unlike sizes, whose prompts share a beginning and whose responses end at different times."""
    prompts = [[*tiny.random_ids(4, 0), *tiny.random_ids(size, size)] for size in (1, 9, 3)] + [[7]]
    owners = [0, 0, 0, 0, 1, 2, 2, 3, 0, 1, 1]
    return [tiny.request(prompts[owner], seed, 2 + seed * 5 % 13) for seed, owner in enumerate(owners)]


async def generate_all(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


def tokens_per_pass(model):
    """Filled as the model runs. Views made afterwards inherit the hook."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: sizes.append(args[0].numel()))
    return sizes


@pytest.mark.parametrize("family", tiny.FAST + tiny.EXPERTS + tiny.VISION + tiny.VARIANTS + tiny.SLOW)
async def test_logprobs_equal_the_plain_forwards_while_requests_come_and_go(family, device):
    model, requests = tiny.make_model(family), mixed_requests()
    generations = await generate_all(tiny.make_engine(wrap_model(model), device, max_running=5), requests)
    for asked, generation in zip(requests, generations, strict=True):
        assert len(generation.ids) == asked.sampling.max_new_tokens
        assert tiny.gap(model, asked, generation) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe"])
async def test_products_of_large_weights_agree_too(family, device, monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN_MIN_SIZE", 0)
    model, asked = tiny.make_model(family), tiny.request([3, 4, 5])
    assert tiny.gap(model, asked, await tiny.make_engine(wrap_model(model), device).generate(asked)) < 1e-4


@pytest.mark.parametrize("limits", [{"max_running": 1}, {"max_running": 3}, {"cache_gb": 60 * BYTES_PER_TOKEN / 1e9}])
async def test_samples_do_not_depend_on_scheduling(limits, device, monkeypatch):
    policy, requests = wrap_model(tiny.make_model()), mixed_requests()
    together = await generate_all(tiny.make_engine(policy, device), requests)
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 6)
    limited = await generate_all(tiny.make_engine(policy, device, **limits), requests[::-1])
    assert [each.ids for each in limited[::-1]] == [each.ids for each in together]


async def test_the_cache_stays_within_its_budget(device):
    held = []

    class Watch(Progress):
        def count_tokens(self, generated):
            held.append((generated, sum(each.nbytes for each in engine._core.cache.keys + engine._core.cache.values)))

    engine = tiny.make_engine(wrap_model(tiny.make_model()), device, Watch(), cache_gb=60 * BYTES_PER_TOKEN / 1e9)
    await generate_all(engine, mixed_requests())
    assert 1 < max(running for running, _ in held) < len(mixed_requests())
    assert max(size for _, size in held) <= 60 * BYTES_PER_TOKEN
    held.clear()
    await generate_all(engine, [tiny.request(tiny.random_ids(61, seed), seed) for seed in range(2)])
    assert [running for running, _ in held] == [1] * 16  # each is over the budget, and so runs alone


async def test_a_shared_prefix_is_read_once_and_a_finished_rollout_leaves_at_once(device):
    policy = wrap_model(tiny.make_model())
    sizes, system = tokens_per_pass(policy.model), list(tiny.random_ids(10, 0))
    requests = [tiny.request([*system, 3 + seed // 2, 9], seed, length) for seed, length in enumerate((1, 2, 4, 4))]
    await generate_all(tiny.make_engine(policy, device), requests)
    assert sizes == [10 + 2 + 2, 3, 2, 2]


async def test_a_waiting_request_takes_a_place_as_soon_as_it_is_free(device):
    policy = wrap_model(tiny.make_model())
    sizes = tokens_per_pass(policy.model)
    requests = [tiny.request([3, 4, 5], seed, length) for seed, length in enumerate((6, 2, 3))]
    await generate_all(tiny.make_engine(policy, device, max_running=2), requests)
    assert sizes == [3, 2, 1, 1, 2, 2, 1]  # the third reads only the prompt's last token


async def test_a_model_that_gives_nan_fails_every_request_clearly(device):
    model = tiny.make_model()
    engine = tiny.make_engine(wrap_model(model), device, max_running=1)
    with torch.no_grad():
        model.model.norm.weight.fill_(torch.nan)
    results = await asyncio.gather(*map(engine.generate, mixed_requests()), return_exceptions=True)
    assert all(isinstance(result, RunError) and "NaN" in str(result) for result in results)
    assert not await engine.health()


async def test_weights_cannot_change_under_a_running_engine(device):
    with pytest.raises(RuntimeError, match="paused"):
        await SharedWeights(tiny.make_engine(wrap_model(tiny.make_model()), device)).publish(1)
