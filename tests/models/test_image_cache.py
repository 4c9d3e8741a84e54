"""A frozen vision tower runs once for each image, and changes no result by that."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import rollwright
from rollwright.models import vision
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.costs import Flops
from rollwright.models.image_cache import ImageCache
from rollwright.models.loading import load_policy
from rollwright.models.lora import choose_trained
from rollwright.models.parts import layers_in, parts_of
from rollwright.models.views import as_reference, for_learning
from tests import tiny
from tests.models.test_vision import ROWS, read


def first_tower_layer(model):
    layers = layers_in(model)
    return next(module for module, part in parts_of(model).values() if part == "tower" and module in layers)


@pytest.fixture
def tower_runs(monkeypatch):
    """Call it with a model. The list that it returns grows whenever any model runs a tower layer of that kind."""

    def watch(model):
        runs, kind = [], type(first_tower_layer(model))
        forward = kind.forward
        monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: runs.append(1) or forward(*args, **kwargs))
        return runs

    return watch


def with_cache(family, folder_of, budget=1 << 20, **trains):
    model, (chat, contexts) = tiny.make_model(family), read(folder_of(family), ROWS[1:4])
    choose_trained(model, ModelConfig(name="tiny", **trains), LoraConfig(), 0)
    return model, ImageCache.of(model, budget, chat.read_sample_image().pixels), [each.pixels for each in contexts]


@pytest.mark.parametrize("family", tiny.VISION)
@pytest.mark.parametrize("trains", [False, True])
def test_cached_features_are_the_models_own_after_the_projector_has_changed(family, trains, folder_of, tower_runs):
    model, cache, images = with_cache(family, folder_of, train_projector=trains)
    with torch.inference_mode():
        for pixels in images:
            cache.encode(model, pixels)
    later = copy.deepcopy(model)
    for weight in later.parameters():
        weight.data.mul_(-2 if weight.requires_grad else 1)
    expected, runs = [vision.encode(later, pixels) for pixels in images], tower_runs(model)
    torch.testing.assert_close([cache.encode(later, pixels) for pixels in images], expected, atol=0, rtol=0)
    assert not runs


def test_a_tower_that_trains_is_not_cached(folder_of):
    assert with_cache("qwen3_5", folder_of, train_vision_tower=True)[1] is None


def test_the_least_recently_used_image_goes_first(folder_of):
    model, _, (first, second, _) = with_cache("idefics3", folder_of)
    third, size = replace(first, digest="another"), sum(each.nbytes for each in vision.encode(model, first).embeddings)
    for budget, expected in (
        (2 * size, [first, second, third, second]),
        (0, [first, second, first, third, first, second]),
    ):
        cache = ImageCache(model, budget, projector_trains=False)
        for pixels in (first, second, first, third, first, second):
            cache.encode(model, pixels)
        assert [each.digest for each in cache.take_encoded()] == [each.digest for each in expected]


@pytest.mark.parametrize("rank", [None, 2])
def test_policy_and_reference_share_the_tower_and_keep_their_own_projectors(rank, folder_of, device):
    config, (chat, contexts) = (
        ModelConfig(name=folder_of("qwen3_vl"), train_projector=True),
        read(folder_of("qwen3_vl")),
    )
    policy = load_policy(config, LoraConfig(rank=rank), device, 0, chat.read_sample_image())
    reference, segments = as_reference(policy), [tiny.unscored(each, [3, 4]) for each in contexts]
    trained = [weight for weight in policy.model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data.add_(0.05)

    def results(cache):
        policy.model.zero_grad()
        scores = for_learning(replace(policy, image_cache=cache), recompute=False).score(segments, 1.0)
        scores.logprobs.sum().backward()
        of_reference = replace(reference, image_cache=cache).score(segments, 1.0).logprobs
        return scores.logprobs, of_reference, [weight.grad for weight in trained]

    torch.testing.assert_close(results(policy.image_cache), results(None))
    assert len(policy.image_cache.take_encoded()) == 3


def test_a_cached_image_counts_no_flops(folder_of, device):
    chat, (context,) = read(folder_of("idefics3"), ROWS[1:2])
    policy = load_policy(ModelConfig(name=folder_of("idefics3")), LoraConfig(), device, 0, chat.read_sample_image())
    flops, segments, ours, theirs = Flops(policy), [tiny.unscored(context, [3, 4])], [], []
    for _ in range(2):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            policy.score(segments, 1.0)
        ours.append(flops.of_scoring(segments, learns=False))
        theirs.append(counter.get_total_flops())
    assert ours[0] > ours[1]
    assert ours[0] - ours[1] == pytest.approx(theirs[0] - theirs[1], rel=0.05)


def test_a_run_encodes_each_image_once_for_the_policy_and_once_for_a_teacher(run_settings, folder_of, monkeypatch):
    seen, add = [], ImageCache._add
    monkeypatch.setattr(ImageCache, "_add", lambda cache, pixels: seen.append(pixels.digest) or add(cache, pixels))
    rows, name = [{"prompt": "see <image>", "images": [tiny.picture(n)]} for n in range(4)], str(folder_of("qwen3_5"))
    result = rollwright.train(
        run_settings | {"model": {"name": name, "train_projector": True}, "data": {"path": rows}},
        algorithm={"kl_coef": 0.1, "teacher": name},
        optim={"updates_per_step": 2},
    )
    assert (len(seen), len(set(seen))) == (8, 4)
    assert max(row["mismatch/max_abs"] for row in result.metrics) < 1e-4
