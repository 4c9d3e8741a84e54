"""Sequences that pass a RoPE switch, against the plain forward on the tokens before each prediction."""

import asyncio
import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollwright.core.types import Segment
from rollwright.models.fast_path import wrap_model
from rollwright.models.language_model import PackedModel, PlainModel
from rollwright.models.views import for_learning
from tests import tiny

SWITCH = 10


def phi():
    return tiny.make_model("phi3", original_max_position_embeddings=SWITCH)


def token_by_token(model, segment):
    ids = segment.ids
    return torch.stack(
        [tiny.plain_logits(model, ids[:at])[-1].log_softmax(-1)[ids[at]] for at in np.flatnonzero(segment.mask)]
    )


async def sampled(engine, requests):
    generations = await asyncio.gather(*map(engine.generate, requests))
    return [Segment.of_context(asked.ids).extended(each) for asked, each in zip(requests, generations, strict=True)]


@pytest.mark.parametrize("wrap", [wrap_model, PlainModel])
async def test_sampler_and_learner_switch_for_each_sequence_by_itself(wrap, device):
    model = phi()
    policy = wrap(copy.deepcopy(model))
    assert isinstance(policy, PlainModel if wrap is PlainModel else PackedModel)
    # All share their first tokens. They stay short, cross, end at the switch, begin at it, and begin past it.
    shapes = [(7, 2), (7, 7), (7, 6), (7, 4), (10, 3), (12, 2), (3, 9)]
    requests = [tiny.request(tiny.random_ids(12, 0)[:size], seed, new) for seed, (size, new) in enumerate(shapes)]
    segments = await sampled(tiny.make_engine(policy, device, max_running=4), requests)
    expected = torch.cat([token_by_token(model, each) for each in segments])
    recorded = np.concatenate([each.logprobs[each.mask] for each in segments])
    np.testing.assert_allclose(recorded, expected.detach(), atol=1e-4)
    assert (token_by_token(model, segments[1]) - tiny.plain_logprobs(model, segments[1])).abs().max() > 0.1

    actual = for_learning(policy, recompute=True).score(segments, 1.0).logprobs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    (actual.mean() + expected.mean()).backward()
    ours, theirs = ([weight.grad for weight in each.parameters()] for each in (policy.model, model))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


async def test_a_turn_past_the_switch_borrows_no_keys_from_before_it(device):
    engine, ids = tiny.make_engine(wrap_model(model := phi()), device), tiny.random_ids(5, 0)
    for new in (4, 3, 3):
        (segment,) = await sampled(engine, [replace(tiny.request(ids, 0, new), conversation_id="one", is_turn=True)])
        np.testing.assert_allclose(segment.logprobs[segment.mask], token_by_token(model, segment).detach(), atol=1e-4)
        ids = np.append(segment.ids, [3, 4])


async def test_routes_are_recorded_once_for_each_token_across_the_switch(device):
    rope = {**tiny._LONGROPE, "original_max_position_embeddings": SWITCH}
    policy = wrap_model(tiny.make_model("qwen3_moe", rope_parameters=rope))
    (segment,) = await sampled(tiny.make_engine(policy, device), [tiny.request(tiny.random_ids(7, 0), 0, 8)])
    assert len(segment.routes) == len(segment.ids) - 1
    np.testing.assert_allclose(policy.score([segment], 1.0).logprobs.detach(), segment.logprobs[7:], atol=1e-4)


async def test_dynamic_ntk_does_not_depend_on_the_batch(device):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny.make_model("qwen2", max_position_embeddings=SWITCH, rope_parameters=rope)
    policy = wrap_model(copy.deepcopy(model))
    requests = [tiny.request(tiny.random_ids(size, size), size, 5) for size in (3, 14)]
    segments = await sampled(tiny.make_engine(policy, device), requests)
    actual = policy.score(segments, 1.0).logprobs.detach()
    np.testing.assert_allclose(actual, np.concatenate([each.logprobs[each.mask] for each in segments]), atol=1e-4)
    torch.testing.assert_close(actual[:5], tiny.plain_logprobs(model, segments[0]).detach(), atol=1e-4, rtol=0)
