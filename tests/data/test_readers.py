"""Every kind of source gives the same rows, or a message that names the line and the cause."""

import gzip
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwright import InputError
from rollwright.core import text_files
from rollwright.data import text_readers
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts
from tests import tiny

ROWS = [{"question": 'Zoë says "hi",\nthen; 2?', "answer": "007"}, {"question": "NA", "answer": "1.50"}]
CSV = 'question,answer\n"Zoë says ""hi"",\nthen; 2?",007\nNA,1.50\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def separated(by):
    return f'question{by}answer\n"Zoë says ""hi"",\nthen; 2?"{by}007\nNA{by}1.50\n'


def load(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_prompts(DataConfig(path=path, **keys))


def rows_in(prompts):
    return [prompt.columns for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")),
        ("a.json", LINES),
        ("a.jsonl", b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(keepends=True))),
        ("a.csv", CSV.encode("utf-16-le")),
        ("a.csv", ("\ufeff" + CSV).encode("utf-16-be")),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-8-sig"))),
        ("a.csv", CSV),
        ("A.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv.gz", gzip.compress(CSV.encode("utf-16"))),
        ("a.csv", separated(";")),
        ("a.csv", "sep=;\n" + separated(";")),
        ("a.csv", separated(", ")),
        ("a.csv", CSV.replace("question,answer", "Question , ANSWER")),
        ("a.csv", "My questions; all of them,\n\n" + CSV.replace("NA,", ",\n\nNA,")),
        ("a.csv", CSV.replace("answer\n", "answer,\n").replace("NA,", "question,answer,\nNA,")),
        ("a.tsv", separated("\t")),
        ("a.txt", separated("\t").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_text_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, content):
    prompts = load(tmp_path / name, content)
    assert rows_in(prompts) == ROWS
    assert prompts.fingerprint == load(ROWS).fingerprint


def test_lines_that_are_no_rows_are_counted_and_rows_keep_their_line(tmp_path, caplog):
    assert [each.id for each in load(tmp_path / "a.csv", "Title\nBy me\n" + CSV)] == ["a.csv:4", "a.csv:6"]
    assert "left out 2 lines above the header" in caplog.text


def test_a_table_of_one_column_is_not_split(tmp_path):
    assert [each.content for each in load(tmp_path / "a.csv", "prompt\n  this; that\n")] == ["  this; that"]


def test_parquet_shards_data_sets_and_frames_give_the_same_rows(tmp_path):
    for index, row in enumerate(ROWS):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"part-{index}.parquet")
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict({"train": dataset}).save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "part-*.parquet", tmp_path / "saved", dataset.with_format("numpy"), pd.DataFrame(ROWS)):
        assert rows_in(load(source)) == ROWS


def test_a_pattern_finds_files_at_any_depth_and_their_rows_have_ids_of_their_own(tmp_path):
    for folder in ("a", "b", "b/c"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rows.jsonl").write_text('"hello"\n')
    ids = [each.id for each in load(tmp_path / "**" / "*.jsonl")]
    assert ids == ["a/rows.jsonl:1", "b/c/rows.jsonl:1", "b/rows.jsonl:1"]
    assert [each.id for each in load(tmp_path / "a" / "*.jsonl")] == ["rows.jsonl:1"]


def test_a_data_sets_images_are_kept_as_their_files():
    dataset = datasets.Dataset.from_list([{"prompt": "x", "image": {"bytes": tiny.picture(0), "path": None}}])
    assert load(dataset.cast_column("image", datasets.Image()))[0].images[0].read() == tiny.picture(0)


def test_a_hub_data_set_is_asked_for_by_name_subset_and_split(monkeypatch):
    splits = {"train": datasets.Dataset.from_list(ROWS[:1]), "validation": datasets.Dataset.from_list(ROWS[1:])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("org/sums", "main"): splits}[name])
    config = DataConfig(path="org/sums", subset="main")
    assert rows_in([*load_prompts(config), *load_prompts(config, held_out=True)]) == ROWS
    with pytest.raises(InputError, match="no split 'test', only train, validation"):
        load("org/sums", subset="main", split="test")
    with pytest.raises(InputError, match="not a file here, and the hub did not give it"):
        load("org/other")


def test_a_gym_task_holds_out_other_problems_than_it_trains_on():
    config = DataConfig(path="reasoning-gym:chain_sum", task_options={"size": 5, "min_digits": 4})
    trained, held_out = ({each.content for each in load_prompts(config, held_out=held)} for held in (False, True))
    assert (len(trained), len(held_out), trained & held_out) == (5, 5, set())
    with pytest.raises(InputError, match="Did you mean chain_sum"):
        load("reasoning-gym:chain_sun")


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_is_read_whole_wherever_its_pieces_end(tmp_path_factory, values, chunk, indent):
    rows = [{"prompt": "x", "value": value} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_readers, "_CHUNK", chunk)
        patch.setattr(text_readers, "PEEKED", chunk)
        assert rows_in(load(tmp_path_factory.getbasetemp() / "a.json", json.dumps(rows, indent=indent))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,3\n", "line 5 has 3 cells, and the header on line 1 has 2"),
        ("a.csv", CSV + "Total: 2\n", "line 5 has 1 cells"),
        ("a.csv", CSV + '"never closed,3\nb,4\n', "line 5 begins a row that cannot be read"),
        ("a.tsv", 'question\tanswer\n"a\t1\nb\t2\nc"\t3\n', "line 2 .*ran on into other rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "label": 1}', "a.jsonl:2 has a label, and the first row"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", separated(";").replace("1.50", "1,50"), "line 4 has the label '1,50'.*decimal comma"),
        ("a.csv", "question,Question\na,b\n", "names the column 'question' twice"),
        ("a.csv", "ask;gold\na;b\n", "only 'ask', 'gold'"),
        ("a.csv", "question,answer\n", "holds no rows"),
        ("a.csv", "題,答\n一,二\n".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.csv", "question\n问题\n".encode("gbk"), "line 2 is not UTF-8"),
        ("a.csv", CSV.replace("NA", "N\0A"), "line 4 .*NUL character"),
        ("a.json", '[{"prompt": "a"},\n]', "line 2 is not valid JSON"),
        ("a.json", "[ ]", "holds no rows"),
        ("a.jsonl.gz", LINES, "Not a gzipped file"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3 is not valid JSON"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3 is not valid JSON"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2 .*More text follows"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "cut', "line 2 is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read"),
        ("a.parquet", b"PAR1 and no more", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path / name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"prompt": "'), ("a.json", '[\n"'), ("a.csv", "prompt\n")])
def test_a_row_past_the_limit_is_refused_before_its_end(tmp_path, monkeypatch, name, start):
    for module in (text_files, text_readers):
        monkeypatch.setattr(module, "MAX_ROW", 1000)
    with pytest.raises(InputError, match=r"line 2 begins a row of more than [0-9,]+ characters"):
        load(tmp_path / name, start.encode() + b"a" * 5000 + b"\xff")
