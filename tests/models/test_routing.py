"""Routing replay, against routers whose formulas are worked out here."""

import asyncio
import copy
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollwright.core.types import Segment
from rollwright.models.fast_path import wrap_model
from rollwright.models.packing import Context
from rollwright.models.views import for_learning
from tests import tiny

FAMILIES = [*tiny.EXPERTS, "qwen3_5_moe", "gpt_oss", "gemma4_text"]


@contextmanager
def forced(model, routes):
    def replay(index):
        def hook(router, args, output):
            experts = torch.tensor(routes[:, index].astype(np.int64))
            logits = output[0].gather(1, experts)
            if model.config.model_type == "deepseek_v3":
                return output[0], 2.5 * logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True), experts
            if model.config.model_type == "gemma4_text":  # its first output is probabilities
                return output[0], router.per_expert_scale[experts] * logits / logits.sum(-1, keepdim=True), experts
            return output[0], logits.softmax(-1), experts

        return hook

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(replay(index)) for index, router in enumerate(routers)]
    yield
    for hook in hooks:
        hook.remove()


def replayed_logprobs(model, segment):
    with forced(model, segment.routes):
        return tiny.plain_logprobs(model, segment)


def shake(model, seed):
    """Enough to change many routes."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.add_(0.08 * torch.randn(weight.shape, generator=generator))


async def extend(engine, segment, seed, tokens):
    known = {"routes": segment.routes, "prompt_length": len(segment.ids) - segment.trained_tokens}
    return segment.extended(await engine.generate(replace(tiny.request(segment.ids, seed, tokens), **known)))


@pytest.mark.parametrize("family", FAMILIES)
async def test_old_routes_are_replayed_and_the_router_still_learns(family, device):
    model, prompt = tiny.make_model(family), Segment.of_context(tiny.random_ids(9, 0))
    policy = wrap_model(model)
    engine = tiny.make_engine(policy, device)
    segments = await asyncio.gather(*(extend(engine, prompt, seed, 12) for seed in range(2)))
    assert segments[0].routes.dtype == np.uint8
    assert policy.score(segments, 1.0).rerouted.max() == 0
    await engine.sleep()
    shake(model, 1)
    segments.append(await extend(engine, prompt, 2, 12))  # a sibling whose prompt took other routes
    assert (segments[0].routes[:9] != segments[2].routes[:9]).any()
    assert policy.lay_out(list(map(Context.to_score, segments)))[0].size > 9 + 3 * 11

    plain = copy.deepcopy(model)
    expected = torch.cat([replayed_logprobs(plain, segment) for segment in segments])
    assert (expected - torch.cat([tiny.plain_logprobs(plain, each) for each in segments])).abs().max() > 0.01
    expected.mean().backward()
    for recompute in (False, True):
        model.zero_grad()
        scores = for_learning(policy, recompute=recompute).score(segments, 1.0)
        torch.testing.assert_close(scores.logprobs, expected, atol=1e-4, rtol=0)
        assert 0.02 < scores.rerouted.mean() < 0.8
        scores.logprobs.mean().backward()
        ours, theirs = ({name: weight.grad for name, weight in each.named_parameters()} for each in (model, plain))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        routers = [name for name in ours if name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight"))]
        assert all(ours[name].abs().max() > 1e-4 for name in routers)


@pytest.mark.parametrize("family", FAMILIES)
async def test_after_three_interruptions_each_token_keeps_the_routes_that_made_its_logprob(family, device):
    model = tiny.make_model(family)
    policy = wrap_model(model)
    engine, segments = tiny.make_engine(policy, device), [Segment.of_context(tiny.random_ids(6, 0))] * 3
    for version, tokens in enumerate((1, 4, 6, 5)):
        await engine.pause()
        shake(model, version)
        engine.set_version(version)
        await engine.resume()
        before = segments
        segments = await asyncio.gather(*(extend(engine, each, seed, tokens) for seed, each in enumerate(before)))
        for old, new in zip(before, segments, strict=True):
            assert old.routes is None or np.array_equal(new.routes[: len(old.routes)], old.routes)
            expected = replayed_logprobs(model, new).detach().numpy()
            np.testing.assert_allclose(new.logprobs[-tokens:], expected[-tokens:], atol=1e-4)
    assert segments[0].versions[6:].tolist() == [0] + [1] * 4 + [2] * 6 + [3] * 5
    update = await tiny.make_learner(policy, device).update(
        tiny.batch_of(4, [[tiny.Example(each, 1.0) for each in segments]])
    )
    assert (update.mismatch.tokens, update.offpolicy.tokens) == (15, 48)
    assert update.mismatch.max_abs < 1e-4 < 0.1 < update.offpolicy.max_abs


async def test_routes_that_the_reference_would_not_choose_raise_no_alarm_but_other_weights_do(device):
    model = tiny.make_model("granitemoe")
    policy = wrap_model(model)
    segment = await extend(tiny.make_engine(policy, device), Segment.of_context(tiny.random_ids(6, 0)), 0, 8)
    batch = tiny.batch_of(1, [[tiny.Example(replace(segment, routes=(segment.routes + 1) % 6), 1.0)]])
    options = {"algorithm": {"kl_coef": 0.1}, "optim": {"lr": 0}}
    learner = tiny.make_learner(policy, device, **options)
    assert (await learner.update(batch)).reference.max_abs < 1e-5
    shake(model, 0)
    assert (await learner.update(batch)).reference.k3_kl > 1e-3


async def test_replay_can_be_turned_off(device):
    engine = tiny.make_engine(wrap_model(tiny.make_model("qwen3_moe"), replay=False), device)
    assert (await engine.generate(tiny.request([3, 4]))).routes is None
