import base64
import io
import json

import pytest
from PIL import Image

from rollwright import InputError
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts
from tests import tiny

PNG = tiny.picture(0)
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": "Find x."}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(PNG)
    return lambda *rows, **settings: load_prompts(DataConfig(path=rows, **settings))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>Find x.", "images": ["a.png"]},
        {"prompt": "Find x.", "image": "a.png"},
        {"prompt": "Find x.", "image": PNG},
        {"prompt": "Find x.", "Image": ".\\a.png "},
        {"prompt": "Find x.", "image_path": URL.rstrip("=")},
        {"prompt": "Find x.", "image": Image.open(io.BytesIO(PNG))},
        {"prompt": [{"role": "user", "content": "<image>Find x."}], "images": [{"bytes": PNG, "path": None}]},
        {"prompt": user({"type": "image"}, TEXT), "images": [URL]},
        {"prompt": user({"type": "image", "image": "a.png"}, TEXT)},
        {"prompt": user({"type": "image", "text": None}, TEXT), "image": {"bytes": None, "path": "a.png"}},
        {"prompt": user({"type": "image_url", "image_url": {"url": URL}}, TEXT | {"text": "<IMG_CONTEXT>Find x."})},
    ],
)
def test_every_layout_gives_the_same_prompt(load, row):
    (prompt,) = load(row)
    assert (prompt.turns, prompt.content) == (user({"type": "image"}, TEXT), row["prompt"])
    (image,) = prompt.images
    assert Image.open(io.BytesIO(image.read())).tobytes() == Image.open(io.BytesIO(PNG)).tobytes()
    assert image.size == (16, 24)


def test_text_that_only_resembles_an_image_stays_text(load):
    prompts = load({"prompt": "What is <image> in SVG?", "image": "python:3.11"}, {"prompt": "a", "images": []})
    assert [(each.images, each.turns) for each in prompts] == [((), None)] * 2
    assert not load({"prompt": "a", "images": ["absent.png"]}, image_key="")[0].images


def test_paths_are_relative_to_the_data_file_or_confined_to_the_media_root(load, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "x", "image": "../a.png"}))
    assert load_prompts(DataConfig(path=folder / "rows.jsonl", media_root=tmp_path))[0].images[0].read() == PNG
    with pytest.raises(InputError, match=r"data:1.*outside data\.media_root"):
        load({"prompt": "x", "image": "../a.png"}, media_root=folder)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (["b.png"], r"b\.png: there is no such file"),
        ([b"not an image"], "is damaged"),
        ([PNG[:200]], "truncated"),
        (["data:image/png;base64,A"], "cannot read"),
        (["https://example.invalid/a.png"], "not fetched"),
        ([URL.partition(",")[2]], "If it is base64"),
        ([bytes(64_000_001)], "the limit is 64,000,000"),
        ([7], "must be a path"),
        (["a.png", "a.png"], "1 places for an image in its prompt, and 2 images"),
    ],
)
def test_a_missing_or_corrupt_image_gets_a_message_with_its_row(load, images, message):
    with pytest.raises(InputError, match=f"^data:2.*{message}"):
        load({"prompt": "fine"}, {"prompt": "<image>", "images": images})


@pytest.mark.parametrize(
    ("row", "message"),
    [({"prompt": "x", "image": "a"}, "no such file"), ({"prompt": "<image>", "image": None}, "and no image")],
)
def test_once_a_column_has_held_an_image_no_row_loses_its_own_in_silence(load, row, message):
    with pytest.raises(InputError, match=f"^data:2.*{message}"):
        load({"prompt": "fine", "image": "a.png"}, row)


def test_a_system_prompt_goes_before_each_prompt_that_has_none(load):
    own = [{"role": "system", "content": "mine"}, {"role": "user", "content": "b"}]
    rows = {"prompt": "a"}, {"prompt": own}, {"prompt": "Find x.", "image": PNG}
    system = {"role": "system", "content": "Box it."}
    assert [prompt.turns or prompt.content for prompt in load(*rows, system_prompt="Box it.")] == [
        [system, {"role": "user", "content": "a"}],
        own,
        [system, *user({"type": "image"}, TEXT)],
    ]
