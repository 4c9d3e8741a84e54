"""How `gpqa` reads the choice of a response, and the label of a row."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.grading import TURN_ENDS, check, graded, is_right

TIDES = ["full moon", "high tide", "a storm", "Oxygen", "low tide"]
NAMINGS = [
    r"\boxed{{{letter} - {text}}}",
    r"\boxed{{\text{{{letter}: {text}}}}}",
    r"\boxed{{{letter} {text}}}",
    r"\boxed{{\text{{{text} ({letter})}}}}",
    r"\boxed{{\text{{{text}}}}}",
    r"\boxed{{\text{{Option {letter}}}}}",
    r"$\boxed {letter}$",
    "#### {letter}",
    "<answer>{letter}. {text}</answer>",
    "Our pick is {letter}",
    "My choice: **{letter}**",
    "the right choice is {letter}",
    "I'll go with ({letter}).",
    "Answer: `{letter}`",
    "**Answer**\n\n{letter}",
    'The answer is "{letter}".',
    "The answer is option {letter}, {text}.",
    "The answer is {text}, as the tables show.",
    "Option {letter} must be the right one.",
    "That leaves {letter}.",
    "So, {letter}.",
    "{letter} - {text}",
    "```\n{letter}\n```",
    "Surely {text}.",
    "It has to be **{text}**!",
]
HEDGES = [
    r"\boxed{{{0}}} or \boxed{{{1}}}",
    r"\boxed{{{0}}}, \boxed{{{1}}}",
    r"\boxed{{{0}}} or {1}",
    r"\boxed{{{0}/{1}}}",
    "The answer is {0} or {1}.",
    "The answer is {0}. Or maybe {1}.",
    "Answer: {0} (or possibly {1})",
    "Answer: {0} or Answer: {1}",
    "Answer: {0}, but it could also be {1}",
    "I go with {0} and {1}",
    "Either {0} or {1} is correct.",
    "Surely {0} or {1}.",
    "<answer>{0}</answer> or <answer>{1}</answer>",
]


def chosen(response, choices=TIDES):
    return graded("gpqa", response, "A", choices=choices)["extracted"]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_choice_may_be_named_in_any_usual_way(naming):
    for letter, text in zip("ABCDE", TIDES, strict=True):
        assert chosen(naming.format(letter=letter, text=text)) == letter


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{E - low tide}",
        r"\boxed{E: low tide}",
        "Our pick is E",
        "the right choice is E",
        "Not A, so I go with E",
        "The answer is not A but E.",
        "The answer is E, not A.",
        "Answer: A. Wait, I go with E.",
        r"\boxed{A}. Sorry, the answer is E.",
        "Answer A is wrong. The answer is E",
        "A) no\nB) no\nE) yes\n\nE",
    ],
)
def test_a_letter_is_read_whether_or_not_the_row_lists_its_choices(response):
    assert chosen(response) == chosen(response, None) == "E"


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("Surely oxygen.", "D"),
        ("Oxygen is what we breathe.", "D"),
        ("Not high tide, but oxygen.", "D"),
        ("It is oxygen, not high tide.", "D"),
        ("High tide has nothing to do with it. So it must be oxygen.", "D"),
        ("B\nSome think that it is oxygen.", "B"),
        ("Answer: B. Oxygen plays no part.", "B"),
        ("I think C.", "C"),
        ("I believe C", "C"),
        ("A and B are wrong. C.", "C"),
        ("答案\N{FULLWIDTH COLON}C", "C"),
        ("答案是C。", "C"),
        ("答案是C或D", None),
        ("I don't think C.", None),
        ("A. B. C.", None),
        ("The answer is B (the high one) or C.", None),
        ("The answer is B, I think, or maybe oxygen.", None),
        ("The answer is B, or maybe C", None),
        ("Surely not oxygen.", None),
        ("Oxygen is wrong.", None),
        ("Oxygen is not what we need.", None),
        ("Is it oxygen?", None),
        ("Surely deoxygenated.", None),
        ("Full moon, high tide, a storm, oxygen.", None),
        ("full moon\nhigh tide\noxygen", None),
        (r"\boxed{A - low tide}", None),
        ("Answer: A) low tide", None),
        (r"The answer is not \boxed{E}.", None),
        ("I don't think the answer is E.", None),
        ("I would not go with E.", None),
    ],
)
def test_a_choice_counts_only_where_it_is_taken(response, letter):
    assert chosen(response) == letter


@pytest.mark.parametrize(
    ("choices", "response", "letter"),
    [
        (["1", "10", "110"], "It comes to 110.", "C"),
        (["1", "10", "110"], "It comes to 2.10 or -1.", None),
        (["1", "10", "110"], "The answer is B, 1 more than 9.", "B"),
        (["salt", "salt water"], "Surely salt water.", "B"),
        (["CO", "Co"], "Answer: Co", "B"),
        (["B", "A", "AB"], "Answer: A", "A"),
        (["red", "blue", "A and B"], "Answer: A and B", "C"),
        (["vitamin C", "vitamin A", "iron"], "The answer is vitamin C.", "A"),
        ([r"$\frac{1}{2}$", "$2$"], r"\boxed{\frac{1}{2}}", "A"),
        (["sand", "ice"], "Ice melts first.", "B"),
        (["one", "two"], "One must think about this.", None),
        (["yes", "no"], "I have no idea.", None),
        (["A) sand", "B) ice"], "Surely ice.", "B"),
    ],
)
def test_a_choices_text_is_matched_whole(choices, response, letter):
    assert chosen(response, choices) == letter


@given(st.permutations(TIDES), st.integers(0, 4), st.sampled_from(NAMINGS), st.sampled_from(["", *TURN_ENDS]))
def test_any_naming_is_right_for_its_own_label_alone(choices, index, naming, end):
    response = "Let me think.\n" * naming.startswith("Our") + naming.format(letter="ABCDE"[index], text=choices[index])
    verdicts = [is_right("gpqa", response + end, label, choices=choices) for label in range(5)]
    assert verdicts == [label == index for label in range(5)]


@pytest.mark.parametrize("hedge", HEDGES)
def test_a_hedge_chooses_nothing(hedge):
    for pair in [("A", "E"), ("E", "A"), ("(B)", "(D)"), ("oxygen", "low tide"), ("B) high tide", "E) low tide")]:
        if "/" not in hedge or len(pair[0]) == 1:
            assert chosen(hedge.format(*pair)) is None, pair


@pytest.mark.parametrize(
    "response",
    [
        "The answer is B, as ice melts long before sand or iron.",
        "The answer is B (ice), which melts well before iron or gold.",
        "The answer is B. Ice melts first, while sand or iron stay solid.",
        "The answer is B, while A or C would be wrong.",
        "The answer is B, which melts before glass or iron.",
    ],
)
def test_other_choices_in_an_explanation_are_no_hedge(response):
    assert chosen(response, ["sand", "ice", "iron", "gold"]) == "B"


@pytest.mark.parametrize("label", [None, "B", "C", "the second", 0])
@pytest.mark.parametrize("metadata", [{"correct_letter": "b"}, '{"correct_letter": " B "}'])
def test_slimes_correct_letter_goes_before_the_label(label, metadata):
    assert [is_right("gpqa", f"Answer: {each}", label, metadata=metadata) for each in "ABC"] == [False, True, False]


@pytest.mark.parametrize(
    ("label", "columns"),
    [
        (1, {"choices": ["sand", "ice", "iron"]}),
        ("B", {"choices": {"text": ["sand", "ice"], "label": ["A", "B"]}}),
        ("B", {"choices": {"text": ["sand", "ice"], "label": ["1", "2"]}}),
        ("2", {"choices": {"text": ["sand", "ice"], "label": ["1", "2"]}}),
        ("B", {"choices": [{"label": "A", "text": "sand"}, {"label": "B", "text": "ice"}]}),
        ("B", {"options": ["sand", "ice", None]}),
        ("1", {"choices": json.dumps(["sand", "ice"])}),
        ("Ice", {"choices": "['sand', 'ice']"}),
        ("B", {"choices": json.dumps({"text": ["sand", "ice"], "label": ["1", "2"]})}),
        ("ice", {"metadata": {"choices": {"B": "ice", "A": "sand"}}}),
        ("ice", {"choices": "['sand' 'ice' 'iron']"}),
        ("2", {"choices": "{'text': array(['sand', 'ice'], dtype=object), 'label': array(['1', '2'], dtype=object)}"}),
        ("B", {"choices": "A. sand B. ice"}),
        ("B", {"option_a": "sand", "option_b": "ice"}),
        ("ice", {"choices": {"first": "sand", "second": "ice"}}),
        (r"\boxed{B}", {"choices": ["sand", "ice"]}),
        (r"It melts at 0 degrees, so $\boxed{\text{(B)}}$.", {"choices": ["sand", "ice"]}),
        (r"\boxed{\text{ice}}", {"choices": ["sand", "ice"]}),
        ("The answer is B.", {"choices": ["sand", "ice"]}),
        ("B. ice", {"A": "sand", "B": "ice"}),
    ],
)
def test_the_choices_are_read_from_each_layout(label, columns):
    verdicts = [is_right("gpqa", each, label, **columns) for each in ("Answer: B", "Surely ice.", "A", "Surely sand.")]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize("letter", "IJ")
def test_there_may_be_ten_options(letter):
    options = [f"metal {number}" for number in range(10)]
    for response in (
        f"The answer is ({letter}).",
        f"I pick {letter}",
        f"I think it is {options['IJ'.index(letter) + 8]}.",
    ):
        assert is_right("gpqa", response, letter, options=options)


def test_an_integer_is_an_index_among_choices_that_are_numbers():
    assert [is_right("gpqa", each, 1, choices=["2", "3", "1"]) for each in "BC"] == [True, False]


@pytest.mark.parametrize(
    ("label", "choices", "message"),
    [
        ("1", '["2", "3", "1"]', "an index or the text"),
        ("1", ["1", "3", "1"], "an index or the text"),
        ("ice", ["ice", "sand", "ice"], "the text of A and C"),
        ("C", '["sand", "ice"]', "must be a letter"),
        (2, ["1", "2"], "must be a letter"),
        (r"\boxed{A} or \boxed{B}", ["sand", "ice"], "must be a letter"),
        ("A. ice", ["sand", "ice"], "must be a letter"),
    ],
)
def test_a_label_that_names_no_one_choice_is_refused(label, choices, message):
    with pytest.raises(ValueError, match=message):
        check("gpqa", label, choices=choices)
