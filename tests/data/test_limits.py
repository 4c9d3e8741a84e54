"""A row that is nested too deeply gets one message, and a huge one takes little memory."""

import csv
import json
import re
import tracemalloc

import pytest

from rollwright import InputError
from rollwright.commands import main
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts

FINE = '{"prompt": "a", "label": "1", "response": "1"}'


def nested(depth):
    return '{"name": ' * depth + "1" + "}" * depth


@pytest.mark.parametrize("command", [["data"], ["score", "--reward", "exact"]], ids=["data", "score"])
@pytest.mark.parametrize("depth", [600, 5000])
@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}\n\n{}\n"), ("a.json", "[{0},\n{0},\n{1}]")])
def test_deep_json_gives_one_message_with_its_line(tmp_path, capsys, command, depth, name, form):
    (tmp_path / name).write_text(form.format(FINE, FINE.replace('"1"', nested(depth), 1)))
    assert main([command[0], str(tmp_path / name), *command[1:]]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert re.search(r"(line |:)3 has lists or objects nested more than 100 deep", message)


@pytest.mark.parametrize("depth", [200, 5000])
@pytest.mark.parametrize(
    ("column", "form"),
    [
        ("tools", '[{{"name": "f", "parameters": {}}}]'),
        ("choices", "[{}]"),
        ("prompt", '[{{"role": "user", "content": {}}}]'),
    ],
)
def test_deep_json_in_a_cell_gives_one_message_with_its_line(tmp_path, depth, column, form):
    row = {"prompt": "a", column: form.format(nested(depth))}
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    with pytest.raises(InputError, match=r"^a\.csv:2.*nested more than 100 deep"):
        load_prompts(DataConfig(path=tmp_path / "a.csv"))


def test_a_deep_or_circular_row_from_python_is_refused_and_many_brackets_side_by_side_are_not(tmp_path):
    circular = []
    circular += [circular, circular]
    for label in (json.loads(nested(600)), circular):
        with pytest.raises(InputError, match=r"^data:1 .*nested more than 100 deep"):
            load_prompts(DataConfig(path=[{"prompt": "a", "label": label}]))
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "[" * 600, "label": [[1]] * 600}))
    assert load_prompts(DataConfig(path=tmp_path / "a.jsonl"))[0].label == [[1]] * 600


def test_a_huge_row_is_held_a_few_times_at_most(tmp_path):
    size = 10_000_000
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "word " * (size // 5), "label": 1}) + f"\n{FINE}\n")
    tracemalloc.start()
    try:
        load_prompts(DataConfig(path=tmp_path / "a.jsonl"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * size
