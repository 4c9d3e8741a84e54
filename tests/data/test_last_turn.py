"""A begun assistant's turn is kept for the model to continue, and a finished answer is never shown to it."""

import pytest

from rollwright import InputError
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts

ASKED = [{"role": "user", "content": "5 plus 8?"}]


def ending_in(text, **more):
    return [*ASKED, {"role": "assistant", "content": text, **more}]


def read(row, **settings):
    (prompt,) = load_prompts(DataConfig(path=[row], **settings))
    return prompt.turns or prompt.content, prompt.label


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("label", [{"label": 13}, {}], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize(
    "text",
    [
        "Let me think.",
        "Let's think step by step.",
        "<think>\nOkay",
        "The answer is",
        "5 + 8 = ",
        "```python\n",
    ],
)
def test_a_turn_that_breaks_off_is_kept(column, label, text):
    assert read({column: ending_in(text), **label}) == (ending_in(text), label.get("label"))


def test_a_prompt_column_is_continued_as_trl_does_if_it_gives_nothing_away():
    begun = ending_in("First, 5 + 5 = 10, not 130 or 1.13, which leaves")
    assert read({"prompt": begun, "label": 13}) == (begun, 13)


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("13", 13),
        ("Let me think. That makes 13.", "5 + 8\n#### 13"),
        ("It costs $1,300.00 in all.", 1300),
        ("paris, of course!", "Paris"),
        ("答案是13", 13),
        (r"<think>Hm.</think> \boxed{12}", 13),
        ("The answer is twelve.", 13),
        ("", 13),
        ("A is right", "A"),
        ("I pick A here.", "A"),
    ],
)
def test_a_turn_that_gives_an_answer_is_hidden(column, text, label):
    assert read({column: ending_in(text), "label": label}) == (ASKED, label)


@pytest.mark.parametrize(
    "text",
    [
        "13",
        "Thirteen. Let me know if you need more!",
        "```python\nprint(13)\n```",
        "Well...",
        "See below:",
        "Run this. " * 12 + "```python\nprint(",
    ],
)
def test_without_a_label_the_last_answer_of_a_conversation_becomes_the_label(text):
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello!"}]
    assert read({"messages": [*earlier, *ending_in(text)]}) == ([*earlier, *ASKED], text)


@pytest.mark.parametrize(("text", "label"), [("A good way to start", "A"), ("I would first", "I"), ("Answer:", "A")])
def test_a_letter_that_is_a_word_does_not_finish_a_turn(text, label):
    assert read({"prompt": ending_in(text), "label": label}) == (ending_in(text), label)


def test_a_problem_wins_over_finished_messages_only():
    assert read({"problem": "Bare?", "answer": 13, "messages": ending_in("Thirteen, as follows:")}) == ("Bare?", 13)
    assert read({"problem": "Bare?", "answer": 13, "messages": ASKED}) == (ASKED, 13)
    marked = ending_in("Well.", prefix=True)
    assert read({"problem": "Bare?", "answer": 13, "messages": marked}) == (marked, 13)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": ending_in("Thirteen."), "label": 13},
        {"prompt": ending_in("Thirteen."), "label": None},
        {"prompt": ending_in("Five plus eight makes thirteen."), "label": "13"},
        {"prompt": ending_in("It makes **thirteen!**"), "label": "13"},
        {"prompt": ending_in("Thirteen"), "label": "13"},
        {"prompt": ending_in("<think>It is 13"), "label": 13},
    ],
)
def test_a_turn_that_may_be_either_is_refused_with_the_setting_that_decides(row):
    with pytest.raises(InputError, match=r"^data:1 .*data\.assistant_turn"):
        read(row)
    assert read(row, assistant_turn="begun")[0] == next(iter(row.values()))
    assert read(row, assistant_turn="finished")[0] == ASKED


def test_a_template_changes_the_question_and_leaves_the_begun_turn_last():
    turns, _ = read({"prompt": ending_in("Let me think."), "label": 13}, template="{{prompt}} Box it.")
    assert [turn["content"] for turn in turns] == ["5 plus 8? Box it.", "Let me think."]


def test_the_line_about_the_data_counts_both_kinds():
    rows = [{"prompt": ending_in(text), "label": 13} for text in ("13", "So 13.", "Let me think.")]
    line = load_prompts(DataConfig(path=rows)).describe()
    assert "1 with a begun turn" in line
    assert "2 with a finished answer" in line
