"""Labels that give no answer, whose rows a run leaves out and counts."""

import time

import pytest

from rollwright.core.errors import NoAnswerError
from tests.rewards.grading import check, is_right


@pytest.mark.parametrize("name", ["gsm8k", "math", "dapo", "deepscaler", "geo3k", "gpqa", "exact", "f1"])
@pytest.mark.parametrize("label", ["", " \n"])
def test_an_empty_label_gives_no_answer(name, label):
    with pytest.raises(NoAnswerError, match="the label is empty"):
        check(name, label)


@pytest.mark.parametrize("label", [[], [""], {"text": [], "answer_start": []}])
def test_an_empty_list_of_texts_gives_no_answer(label):
    with pytest.raises(NoAnswerError, match="the label is empty"):
        check("f1", label)


@pytest.mark.parametrize("name", ["gsm8k", "math"])
@pytest.mark.parametrize("repeat", ["word 1 ", "1234567"])
def test_only_the_end_of_a_huge_label_is_read(name, repeat):
    """To read all of it would take half a minute."""
    label = repeat * 7_000_000
    assert is_right(name, "#### 5", label + r" \boxed{5}")
    start = time.process_time()
    with pytest.raises(NoAnswerError, match="marks no final answer"):
        check(name, label)
    assert time.process_time() - start < 2
