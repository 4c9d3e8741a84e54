"""A few rows without an answer are left out and counted, and many are refused."""

import pytest

import rollwright
from rollwright import InputError
from rollwright.config import read_config
from rollwright.inputs.reading import read_inputs


def sums(count, column="answer"):
    """The first row's label is null."""
    return [{"problem": f"{number}+0=?", column: str(number) if number else None} for number in range(count)]


@pytest.mark.parametrize(("column", "label_key"), [("answer", None), ("Final", "Final")])
def test_a_few_null_labels_are_left_out_and_counted(run_settings, caplog, column, label_key):
    data = {"path": sums(11, column), "label_key": label_key, "shuffle": False}
    inputs = read_inputs(read_config(run_settings | {"data": data, "reward": "math"}, {}))
    assert "Left out 1 of 11 rows whose labels are empty. The first is data:1." in caplog.text
    assert inputs.order().next_usable(0) == 1
    assert [prompt.id for prompt in inputs.first_prompts()] == ["data:2"]


@pytest.mark.parametrize("rows", [sums(10), [*sums(20)[1:], {"problem": "?"}]], ids=["a tenth", "no such column"])
def test_other_missing_labels_are_refused_by_their_line(run_settings, rows):
    with pytest.raises(InputError, match=r"needs a label, and data:(1|20) has none"):
        rollwright.train(run_settings | {"data": rows, "reward": "math"})
