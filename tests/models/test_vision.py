"""Prompts with images, against the plain transformers forward."""

import asyncio
import copy
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rollwright import InputError
from rollwright.chat.images import upright_rgb
from rollwright.chat.loading import load_chat
from rollwright.core.types import Segment
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts
from rollwright.models import blockwise
from rollwright.models.config import ModelConfig
from rollwright.models.fast_path import wrap_model
from rollwright.models.image_cache import ImageCache
from rollwright.models.language_model import PackedModel, PlainModel
from rollwright.models.packing import Context, shared_length
from rollwright.models.views import for_learning
from tests import tiny
from tests.models.test_language_model import check_against_plain

ROWS = [
    {"prompt": "no image"},
    {"prompt": "see <image> here", "images": [tiny.picture(1)]},
    {"prompt": "see <image> here", "images": [tiny.picture(2)]},  # the same ids, and other pixels
    {"prompt": "<image> and <image>", "images": [tiny.picture(3, 32, 8), tiny.picture(1)]},
    {"prompt": "elsewhere, the first <image>", "images": [tiny.picture(1)]},
]


def read(folder, rows=ROWS, **options):
    chat = load_chat(ModelConfig(name=folder, **options))
    return chat, [chat.read(prompt) for prompt in load_prompts(DataConfig(path=rows))]


def requests_for(contexts):
    return [
        replace(tiny.request(context.ids, 2 * index + sample, 3 + 4 * sample), pixels=context.pixels)
        for index, context in enumerate(contexts)
        for sample in range(2)
    ]


@pytest.mark.parametrize("family", tiny.VISION)
def test_rows_with_no_one_and_two_images_each_match_their_solo_forward(family, folder_of):
    model, (chat, contexts) = tiny.make_model(family), read(folder_of(family))
    policy = wrap_model(copy.deepcopy(model), with_image=chat.read_sample_image())
    assert isinstance(policy, PackedModel)
    assert all(context.ids.tolist().count(tiny.BOS) == 1 for context in contexts)
    segments = [tiny.unscored(each, tiny.random_ids(size, size)) for each in contexts for size in (1, 5)]
    check_against_plain(for_learning(policy, recompute=False), model, segments=segments)


@pytest.mark.parametrize("family", tiny.VISION)
async def test_the_engine_matches_it_too_even_with_the_placeholder_as_its_likeliest_token(family, folder_of, device):
    model, requests = tiny.make_model(family), requests_for(read(folder_of(family))[1])
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 5 * (logits.new_ones(56).cumsum(0) == 47))
    engine = tiny.make_engine(policy := wrap_model(model), device, max_running=5)
    generations = await asyncio.gather(*map(engine.generate, requests))
    assert sum(each.ids.count(tiny.IMAGE) for each in generations) > 10
    assert max(tiny.gap(model, *each) for each in zip(requests, generations, strict=True)) < 1e-4
    segments = [Segment.of_context(r.ids, r.pixels).extended(g) for r, g in zip(requests, generations, strict=True)]
    assert (await tiny.make_learner(policy, device).compare(segments)).max_abs < 1e-4


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
async def test_on_the_slow_path_sampler_and_learner_agree(family, folder_of, device):
    policy, requests = PlainModel(tiny.make_model(family)), requests_for(read(folder_of(family))[1])
    generations = await asyncio.gather(*map(tiny.make_engine(policy, device).generate, requests))
    segments = [Segment.of_context(r.ids, r.pixels).extended(g) for r, g in zip(requests, generations, strict=True)]
    assert (await tiny.make_learner(policy, device).compare(segments)).max_abs < 1e-4


@pytest.mark.parametrize(("family", "both_ways"), [("gemma3", False), ("gemma4", "vision"), ("gemma4", None)])
async def test_gemma_sees_within_an_image_as_its_plain_forward_does(family, both_ways, folder_of, device, monkeypatch):
    monkeypatch.setattr(blockwise, "_MOST_QUERIES", 3 if family == "gemma3" else 50)
    text = {**tiny._CONFIGS[family]["text_config"], "use_bidirectional_attention": both_ways}
    rows = ROWS[:4] if family == "gemma3" else ROWS[:2]
    model, (chat, contexts) = tiny.make_model(family, text_config=text), read(folder_of(family), rows)
    policy = wrap_model(copy.deepcopy(model), with_image=chat.read_sample_image())
    assert isinstance(policy, PackedModel)
    segments = [tiny.unscored(each, tiny.random_ids(size, size)) for each in contexts for size in (1, 5)]
    check_against_plain(for_learning(policy, recompute=False), model, segments=segments)
    asked = requests_for(contexts)[-1]
    assert tiny.gap(model, asked, await tiny.make_engine(policy, device).generate(asked)) < 1e-4


def test_a_prompt_whose_text_is_seen_both_ways_too_takes_the_slow_path(folder_of):
    model, (chat, _) = tiny.make_model("gemma3", spread=0.01).bfloat16(), read(folder_of("gemma3"), ROWS[:1])
    sample = chat.read_sample_image()
    sample.pixels.marks["token_type_ids"][sample.pixels.places[0] - 1] = 1
    assert isinstance(wrap_model(model, with_image=sample), PlainModel)


def test_sequences_whose_routes_part_within_an_image_share_none_of_it(folder_of):
    (context,) = read(folder_of("gemma3"), ROWS[1:2])[1]
    routes = np.zeros((2, len(context.ids), 1, 1), np.uint8)
    routes[1, context.pixels.places[-1]] = 1
    keys = [Context(context.ids, context.pixels, each).keys for each in routes]
    assert shared_length(*keys) == context.pixels.places[0]


async def test_an_image_goes_through_the_tower_once_and_the_projector_again_after_an_update(folder_of, device):
    model, (_, contexts) = tiny.make_model("qwen3_5"), read(folder_of("qwen3_5"))
    policy, passes = wrap_model(model), []
    policy.model.model.visual.blocks[0].mlp.register_forward_hook(lambda *args: passes.append(1))
    policy = replace(policy, image_cache=ImageCache(policy.model, 1 << 20, projector_trains=True))
    engine, requests = tiny.make_engine(policy, device, max_running=3), requests_for([contexts[1]] * 2)
    await asyncio.gather(*map(engine.generate, requests))
    policy.score([tiny.segment_of(model, contexts[1], [token]) for token in (3, 4, 5)], 1.0)
    assert len(passes) == 1

    await engine.pause()
    model.model.visual.merger.linear_fc2.weight.data.mul_(-1)
    engine.set_version(1)
    await engine.resume()
    assert tiny.gap(model, requests[0], await engine.generate(requests[0])) < 1e-4


def test_lines_on_a_transparent_ground_stay_visible(folder_of):
    def diagram(mode, ground):
        (image := Image.new(mode, (16, 16), ground)).paste("black", (4, 4, 8, 8))
        image.save(file := io.BytesIO(), "PNG")
        return {"prompt": "x", "image": file.getvalue()}

    clear, white = read(folder_of("qwen3_5"), [diagram("RGBA", (0, 0, 0, 0)), diagram("RGB", "white")])[1]
    np.testing.assert_array_equal(clear.pixels.inputs["pixel_values"], white.pixels.inputs["pixel_values"])


def test_options_reach_the_image_processor_and_a_mistyped_one_is_refused(folder_of):
    tiled, whole = (read(folder_of("idefics3"), image_kwargs={"do_image_splitting": on})[1][1] for on in (True, False))
    assert (len(tiled.pixels.places), len(whole.pixels.places)) == (20, 4)
    with pytest.raises(InputError, match="Did you mean do_image_splitting"):
        read(folder_of("idefics3"), image_kwargs={"do_image_spliting": False})


def test_deep_pixels_are_scaled_and_damaged_exif_is_passed_over():
    def read(image, **options):
        image.save(file := io.BytesIO(), **options)
        return np.asarray(upright_rgb(file.getvalue()))[0, :, 0].tolist()

    assert read(Image.fromarray(np.uint16([[0, 32896, 65535]])), format="PNG") == [0, 128, 255]
    assert read(Image.fromarray(np.float32([[0, 0.2, 1]])), format="TIFF") == [0, 51, 255]
    assert read(Image.fromarray(np.uint8([[0, 9, 255]])), format="PNG", exif=b"Exif\0\0damaged!") == [0, 9, 255]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "idefics3"])
def test_the_export_sees_images_as_training_did(family, folder_of, tmp_path):
    options = (
        {"do_image_splitting": False} if family == "idefics3" else {"size": {"shortest_edge": 16, "longest_edge": 256}}
    )
    trained = load_chat(ModelConfig(name=folder_of(family), image_kwargs=options))
    shutil.copy(f"{folder_of(family)}/config.json", tmp_path)
    trained.save(tmp_path)
    lengths = [
        len(load_chat(ModelConfig(name=str(each))).read_sample_image().ids) for each in (tmp_path, folder_of(family))
    ]
    assert len(trained.read_sample_image().ids) == lengths[0] != lengths[1]
