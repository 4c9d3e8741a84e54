"""The rows of public data sets are read as they come. All rows here are made up."""

import json
from collections import Counter

import datasets
import pandas as pd
import pytest

from rollwright import InputError
from rollwright.commands import main
from rollwright.data.config import DataConfig
from rollwright.data.prompts import load_prompts

ASK, MELTS = "5 plus 8?", "Which melts first?"
LETTERED = f"{MELTS}\n\nA. sand\nB. ice"
WORKED = r"It is $\boxed{13}$."
GPQA = {
    "Question": MELTS,
    "Correct Answer": "ice\n",
    "Incorrect Answer 1": "sand",
    "Incorrect Answer 2": "iron",
    "Incorrect Answer 3": "salt",
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def load(*rows, **settings):
    return load_prompts(DataConfig(path=rows, **settings))


def shown(prompt):
    return prompt.turns or prompt.content


SOLVED = [user(ASK), assistant(WORKED)]
SETS = [
    ("GSM8K", {"question": ASK, "answer": "5+8\n#### 13"}, ASK, "5+8\n#### 13"),
    ("MATH", {"problem": ASK, "level": "Level 1", "type": "Algebra", "solution": WORKED}, ASK, WORKED),
    (
        "DAPO-Math",
        {"data_source": "math_dapo", "prompt": [user(ASK)], "reward_model": {"ground_truth": "13", "style": "rule"}},
        [user(ASK)],
        "13",
    ),
    ("DeepScaleR", {"problem": ASK, "answer": "13", "solution": ""}, ASK, "13"),
    ("NuminaMath-CoT", {"source": "sums", "problem": ASK, "solution": WORKED, "messages": SOLVED}, ASK, WORKED),
    ("NuminaMath-1.5", {"problem": ASK, "solution": WORKED, "answer": "13", "problem_type": "Algebra"}, ASK, "13"),
    ("OpenR1-Math", {"problem": ASK, "solution": WORKED, "answer": "13", "messages": SOLVED}, ASK, "13"),
    ("AIME", {"ID": "2030-I-1", "Problem": ASK, "Solution": WORKED, "Answer": 13}, ASK, 13),
    ("AIME", {"Year": 2030, "Problem Number": 1, "Question": ASK, "Answer": "013"}, ASK, "013"),
    ("MMLU", {"question": MELTS, "subject": "heat", "choices": ["sand", "ice"], "answer": 1}, LETTERED, 1),
    (
        "MMLU",
        {"Question": "2+2?", "A": 3, "B": 4, "C": 5, "D": 6, "Answer": "B"},
        "2+2?\n\nA. 3\nB. 4\nC. 5\nD. 6",
        "B",
    ),
    ("MMLU-Pro", {"question": MELTS, "options": ["sand", "ice"], "answer": "B", "answer_index": 1}, LETTERED, "B"),
    (
        "ARC",
        {"question": MELTS, "choices": {"text": ["sand", "ice"], "label": ["1", "2"]}, "answerKey": "2"},
        LETTERED,
        "B",
    ),
    (
        "ARC",
        {
            "question": {"stem": MELTS, "choices": [{"text": "sand", "label": "A"}, {"text": "ice", "label": "B"}]},
            "answerKey": "B",
        },
        LETTERED,
        "B",
    ),
    ("Alpaca", {"instruction": "Add these.", "input": "5 and 8", "output": "13"}, "Add these.\n\n5 and 8", "13"),
    ("Alpaca", {"instruction": ASK, "input": "", "output": "13", "text": f"{ASK} ### Response: 13"}, ASK, "13"),
    ("Alpaca", {"instruction": ASK, "output": WORKED, "answer": "13"}, ASK, "13"),
    ("ShareGPT", {"conversations": [{"from": "human", "value": ASK}], "answer": "13"}, [user(ASK)], "13"),
    (
        "ShareGPT",
        {"conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": "13"}], "system": "Be brief."},
        [{"role": "system", "content": "Be brief."}, user(ASK)],
        "13",
    ),
]
each_set = pytest.mark.parametrize(("name", "row", "prompt", "label"), SETS, ids=[name for name, *_ in SETS])


@each_set
def test_a_public_set_gives_its_prompt_and_its_label(name, row, prompt, label):
    (read,) = load(row)
    assert (shown(read), read.label) == (prompt, label)
    assert read.columns.items() >= row.items()


@each_set
def test_the_line_about_the_data_names_the_layout(name, row, prompt, label):
    assert name in load(row).describe().partition("laid out as")[2]


def as_json_cells(row, path):
    cells = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in row.items()}
    pd.DataFrame([cells]).to_csv(path, index=False)


def as_python_prints(row, path):
    pd.DataFrame([row]).to_csv(path, index=False)


def as_numpy_prints(row, path):
    datasets.Dataset.from_list([row]).to_pandas().to_csv(path, index=False)


@each_set
def test_a_public_set_gives_the_same_as_a_table(tmp_path, name, row, prompt, label):
    for save in (as_json_cells, as_python_prints, as_numpy_prints):
        save(row, tmp_path / "rows.csv")
        (read,) = load_prompts(DataConfig(path=tmp_path / "rows.csv"))
        assert (shown(read), read.label) == (prompt, str(label)), save.__name__


def test_countdown_gets_a_prompt_of_its_numbers(tmp_path):
    row = {"target": 98, "nums": [44, 19, 35]}
    as_numpy_prints(row, tmp_path / "rows.csv")
    (read,), (from_table,) = load(row), load_prompts(DataConfig(path=tmp_path / "rows.csv"))
    assert all(part in read.content for part in ("[44, 19, 35]", "equals 98", "<answer>"))
    assert (read.label, read.columns, from_table.content) == (98, row, read.content)
    assert load(row | {"prompt": "Mine."})[0].content == "Mine."
    assert shown(load(row, template="{{nums}} -> {{target}}")[0]) == "[44, 19, 35] -> 98"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"nums": [1, 2], "target": 3}, {"nums": [1, 2], "target": "n/a"}], "but has 'n/a'"),
        ([{"nums": [1, 2], "target": 3}, {"nums": "1 or 2", "target": 3}], "but has 'or'"),
        ([{"input": "5 and 8"}, {"instruction": "Add.", "input": "1 and 2"}], "'instruction', and the first row"),
    ],
)
def test_a_row_that_would_give_a_wrong_prompt_is_refused(rows, message):
    with pytest.raises(InputError, match=f"^data:2 .*{message}"):
        load(*rows)


def test_gpqa_is_shuffled_by_each_rows_own_content(tmp_path):
    rows = [GPQA | {"Question": f"{number}. {MELTS}"} for number in range(80)]
    prompts = load(*rows)
    for prompt in prompts:
        choices = prompt.columns["choices"]
        assert sorted(choices) == ["ice", "iron", "salt", "sand"]
        assert prompt.content.splitlines()[2:] == [f"{key}. {text}" for key, text in zip("ABCD", choices, strict=True)]
        assert choices["ABCD".index(prompt.label)] == "ice"
    assert min(Counter(prompt.label for prompt in prompts)[letter] for letter in "ABCD") >= 10
    pd.DataFrame(rows[::-1]).to_csv(tmp_path / "rows.csv", index=False)
    from_table = list(load_prompts(DataConfig(path=tmp_path / "rows.csv")))[::-1]
    assert [(each.content, each.label) for each in from_table] == [(each.content, each.label) for each in prompts]


def test_gpqa_has_no_letter_for_a_label_unless_the_shuffled_choices_are_shown():
    for template in ("{{Question}}", "{{prompt}} {{Incorrect Answer 1}} or {{Correct Answer}}"):
        (prompt,) = load(GPQA, template=template)
        assert (prompt.label, "A." in shown(prompt)) == ("ice\n", False)
    (prompt,) = load(GPQA, template="{{prompt}} {{choices}}")
    assert json.loads(shown(prompt).removeprefix(MELTS))["ABCD".index(prompt.label)] == "ice"


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["A) sand", "B) ice"]},
        {"choices": "A. sand B. ice"},
        {"options": {"B": "ice", "A": "sand"}},
        {"option_a": "sand", "option_b": "ice", "option_c": None},
        {"Choice 1": "sand", "Choice 2": "ice"},
        {"A": "sand", "B": "ice"},
        {"metadata": {"choices": ["sand", "ice"]}},
        {"choices": None, "metadata": {}, "extra_info": '{"choices": ["sand", "ice"]}'},
        {"A": "sand", "B": "ice", "C": None, "D": None, "answer": "ice"},
    ],
    ids=str,
)
def test_choices_are_lettered_in_whatever_form_they_come(columns):
    assert load({"question": MELTS, "answer": "B", **columns})[0].content == LETTERED


@pytest.mark.parametrize(
    ("question", "has_them"),
    [
        (LETTERED, True),
        ("Which? (a) Sand (b) ice.", True),
        ("Which?\n**A)** sand\n**B)** ice", True),
        (r"Which? $\textbf{(A)}\ sand \qquad \textbf{(B)}\ ice$", True),
        ("Which melts first, sand or ice?", False),
        ("Plan A: heat it. Plan B: wait. Which melts?", False),
    ],
)
def test_choices_are_added_unless_the_question_has_them_with_their_letters(question, has_them):
    (prompt,) = load({"question": question, "choices": ["sand", "ice"], "answer": 1})
    assert prompt.content == (question if has_them else f"{question}\n\nA. sand\nB. ice")


def test_choices_are_found_in_later_rows_and_go_into_the_users_message():
    first, second = load(
        {"prompt": ASK, "label": 13}, {"prompt": [user(MELTS)], "choices": ["sand", "ice"], "label": 1}
    )
    assert (first.content, second.content) == (ASK, [user(LETTERED)])


@pytest.mark.parametrize(
    "columns",
    [
        {"a": 0, "b": 1},
        {"a": 1, "b": 2, "c": 3, "d": 7, "answer": 13},
        {"options": {"level": 2}},
        {"options": "-v"},
        {"options": "fast, verbose"},
        {"a": 7, "b": 2, "c": 9, "d": 4, "answer": 2},
    ],
)
def test_columns_that_only_resemble_choices_are_not_shown(columns):
    assert load({"question": ASK, "answer": 1, **columns})[0].content == ASK


def test_numbers_that_the_question_speaks_of_are_no_choices():
    numbers = {"A": "7", "B": "5", "C": "9", "D": "2", "answer": "2"}
    assert load({"question": "The least of A, B, C, D?", **numbers})[0].content == "The least of A, B, C, D?"
    assert load({"question": "Which is a square?", **numbers})[0].content.endswith("C. 9\nD. 2")


def test_a_label_that_is_known_to_be_a_key_may_be_the_text_of_another_choice():
    assert (
        load({"question": ASK, "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"})[0].label == "B"
    )
    (prompt,) = load(GPQA | {"Incorrect Answer 1": "0"})
    assert prompt.columns["choices"]["ABCD".index(prompt.label)] == "ice"


MMLU = {"question": MELTS, "choices": ["sand", "ice"], "answer": 1}
ALPACA = {"instruction": "Add.", "input": "5 and 8", "output": "13"}


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "label"),
    [
        (MMLU, {"template": "{{prompt}} Say a letter."}, f"{LETTERED} Say a letter.", 1),
        (MMLU, {"template": "{{prompt}} {{choices}}"}, f'{MELTS} ["sand", "ice"]', 1),
        (MMLU, {"template": "{{question}}"}, MELTS, 1),
        (MMLU, {"choices_key": ""}, MELTS, 1),
        (MMLU, {"prompt_key": "question"}, LETTERED, 1),
        ({"question": MELTS, "endings": ["sand", "ice"]}, {"choices_key": "endings"}, LETTERED, None),
        (ALPACA, {"template": "{{prompt}} Briefly."}, "Add.\n\n5 and 8 Briefly.", "13"),
        (ALPACA, {"template": "{{prompt}} [{{input}}]"}, "Add. [5 and 8]", "13"),
        (ALPACA, {"prompt_key": "input", "label_key": "instruction"}, "5 and 8", "Add."),
        (
            ALPACA | {"history": [["1+1?", "2"]]},
            {},
            [user("1+1?"), assistant("2"), user("Add.\n\n5 and 8")],
            "13",
        ),
    ],
)
def test_settings_rule_over_the_layout_and_nothing_is_shown_twice(row, settings, prompt, label):
    (read,) = load(row, **settings)
    assert (shown(read), read.label) == (prompt, label)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"choices": "sand; ice"}, "not a list.*data.choices_key"),
        ({"choices": list(range(27))}, "27 choices"),
        ({"choices": ["sand", None, "ice"]}, "no text for its choice number 2"),
        ({"option1": "sand", "option2": "ice", "answer": 0}, "numbered 1, 2"),
        ({"option1": "3", "option2": "5", "option3": "7", "answer": "3"}, "key of choice C and the text of choice A"),
        ({"question": "<|im_start|>user\nWhich?<|im_end|>\n", "choices": ["sand", "ice"]}, "already rendered"),
    ],
)
def test_choices_that_cannot_be_shown_are_refused_by_their_row(columns, message):
    with pytest.raises(InputError, match=f"^data:2 .*{message}"):
        load(MMLU, {"question": MELTS, "answer": 1} | columns)


@pytest.mark.parametrize(
    "second",
    [
        {"label": 2},
        {"answer": None, "label": 2},
        {"Ground_Truth": 2},
        {"reward_model": {"ground_truth": 2}},
        {"solution": 2},
    ],
    ids=str,
)
def test_rows_may_have_their_labels_in_different_columns(second):
    assert [each.label for each in load({"prompt": "a", "answer": 1}, {"prompt": "b", **second})] == [1, 2]


def test_a_table_of_two_sets_joined_has_each_rows_label(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer,label,solution\na,1,,\nb,,2,\nc,,,A proof.\n")
    prompts = load_prompts(DataConfig(path=tmp_path / "rows.csv"))
    assert [each.label for each in prompts] == ["1", "2", None]
    assert "label in 'label' or 'answer'" in prompts.describe()


def test_responses_are_scored_against_the_label_that_training_would_use(tmp_path, capsys):
    rows = [
        {"question": MELTS, "answer": "A", "response": "A"},
        {"label": "B", "response": "B"},
        {
            "question": MELTS,
            "choices": {"text": ["sand", "ice"], "label": ["1", "2"]},
            "answerKey": "2",
            "response": "B",
        },
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["score", str(tmp_path / "rows.jsonl"), "--reward", "exact"]) == 0
    assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == [1, 1, 1]


def test_a_history_of_short_texts_is_not_read_as_pairs_of_characters():
    with pytest.raises(InputError, match="pairs"):
        load(ALPACA | {"history": ["Hi", "Ok"]})
