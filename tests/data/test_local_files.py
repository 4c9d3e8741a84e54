"""A row cannot make a run read a file that the user did not offer."""

import json

import datasets
import pytest

from rollwright import InputError
from rollwright.config import read_config
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts
from tests import tiny

PRIVATE, OFFERED = tiny.picture(0), tiny.picture(1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A downloaded data set's folder, beside a private picture."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.png").write_bytes(PRIVATE)
    (folder := tmp_path / "download").mkdir()
    (folder / "a.png").write_bytes(OFFERED)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    (folder / "up").symlink_to(tmp_path)
    return folder


def image_of(path, **settings):
    return load_prompts(DataConfig(path=path, **settings))[0].images[0].read()


def rows_naming(name, path):
    path.write_text(json.dumps({"prompt": "x", "image": name}))
    return path


@pytest.mark.parametrize("has_root", [True, False])
@pytest.mark.parametrize(
    "name", ["link.png", "up/private.png", "../private.png", "{}/private.png", "file://{}/private.png"]
)
def test_a_path_may_not_lead_out_of_the_media_root_or_else_the_datas_folder(folder, name, has_root):
    rows = rows_naming(name.format(folder.parent), folder / "rows.jsonl")
    with pytest.raises(InputError, match=r"^rows\.jsonl:1.*outside.*data\.media_root"):
        image_of(rows, media_root=folder if has_root else None)
    assert image_of(rows, media_root=folder.parent) == PRIVATE


def test_links_that_stay_inside_and_a_linked_folder_are_followed(folder, tmp_path):
    (folder / "same.png").symlink_to("a.png")
    (tmp_path / "alias").symlink_to(folder)
    rows_naming("same.png", folder / "rows.jsonl")
    assert image_of(tmp_path / "alias/rows.jsonl") == OFFERED
    assert image_of(folder / "rows.jsonl", media_root=tmp_path / "alias") == OFFERED
    rows_naming("download/a.png", folder / "rows.jsonl")
    assert image_of(tmp_path / "down*/rows.jsonl") == OFFERED


@pytest.mark.parametrize("name", ["private.png", "{}/private.png"])
def test_a_row_from_the_hub_may_not_name_a_local_file(folder, monkeypatch, name):
    rows = datasets.Dataset.from_list([{"prompt": "x", "image": {"bytes": None, "path": name.format(folder.parent)}}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": rows})
    with pytest.raises(InputError, match="from the hub may not name a local file"):
        image_of("org/pictures")
    assert image_of("org/pictures", media_root=folder.parent) == PRIVATE


def test_a_row_from_the_hub_may_name_what_was_downloaded_with_it(folder, monkeypatch):
    own = folder.rename(folder.with_name("datasets--org--pictures"))
    rows = datasets.Dataset.from_list([{"prompt": "x", "image": str(own / "a.png")}])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(own.parent))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": rows})
    assert image_of("org/pictures") == OFFERED


def test_a_saved_data_set_is_confined_as_a_folder_and_as_a_loaded_object(folder):
    datasets.Dataset.from_list([{"prompt": "x", "image": str(folder.parent / "private.png")}]).save_to_disk(folder)
    for source in (folder, datasets.load_from_disk(folder)):
        with pytest.raises(InputError, match=r"data\.media_root"):
            image_of(source)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_data_set_in_memory_or_streamed_names_files_only_within_the_media_root(folder, is_streamed, is_typed):
    rows = datasets.Dataset.from_list([{"prompt": "x", "image": str(folder.parent / "private.png")}])
    rows = rows.cast_column("image", datasets.Image()) if is_typed else rows
    source = rows.to_iterable_dataset() if is_streamed else rows
    config = read_config({"model": "unused/model", "reward": "exact"}, {"data": source})
    with pytest.raises(InputError, match=r"Dataset may not name a local file.*data\.media_root"):
        load_prompts(config.data)
    assert image_of(source, media_root=folder.parent) == PRIVATE


def test_rows_that_the_users_own_code_makes_may_name_any_file(folder):
    assert image_of([{"prompt": "x", "image": folder / "link.png"}]) == PRIVATE
