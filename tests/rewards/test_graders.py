import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.core.reasoning import split_reasoning
from rollwright.rewards.graders.gsm8k import gsm8k
from rollwright.rewards.graders.symbolic import math
from tests.conftest import rows_of

BOTH = [
    ("So 9 * 2 = 18.\n#### 18", "She sells 9 eggs.\n#### 18", 1),
    ("#### 18\nThat took 3 steps.", "18", 1),
    ("#### Step 1\nWe add 9 and 9 to get 18", "18", 1),
    ("It costs 5, so she makes $18.", 18, 1),
    ("Final Answer: **73**", "73", 1),
    ("The answer is 73. It took 2 steps.", "73", 1),
    ("The answer is that she has 73 apples", "73", 1),
    (r"\boxed{13} and again \boxed{13}", "13", 1),
    (r"\boxed{12}, no: \boxed{\text{13}} in 2 steps", "13", 1),
    (r"\boxed{016}", "16", 1),
    ("#### 18.", "18", 1),
    ("#### 18.0", 18, 1),
    ("#### 18 dollars", 18, 1),
    ("Nothing is left: 0", 0, 1),
    ("In all 1,234,567 coins", "1234567", 1),
    (r"\boxed{1{,}000}", "#### 1,000", 1),
    (r"\boxed{\$1,000}", "1000", 1),
    ("It falls to -3", "-3", 1),
    ("She has 10-3", "3", 1),
    (r"\boxed{\frac{1}{2}}", 0.5, 1),
    ("#### 0.00001", 1e-5, 1),
    ("Answer: Let's start with 16 eggs.\n16-7=9\n9*2 = 18", "18", 1),
    ("To find the answer: first take 5 apples. Then 5+13 = 18", "18", 1),
    ("The answer is 73 apples. It took 2 steps.", "73", 1),
    ("#### 18 dollars\nHope this helps, 2", "18", 1),
    ("#### 18\n\n#### Explanation", "18", 1),
    ("So $9 \\times 2 = 18$ in all", "18", 1),
    (r"\boxed{1\frac{1}{2}}", 1.5, 1),
    (r"\boxed{\sqrt{18}}", "18", 0),
    (r"\boxed{18\pi}", "18", 0),
    ("#### 18 million", "18", 0),
    ("#### 2", "2.5", 0),
    ("It falls to -3", "3", 0),
    ("18 at first.\n#### 17", "18", 0),
    (r"\boxed{17} which is not 18", "18", 0),
    (r"\boxed{17 or 18}", "18", 0),
    (r"\boxed{\frac{1}{2}}", "2", 0),
    (r"\boxed{2^3}", "2", 0),
    (r"\boxed{18}, in \boxed{} as asked", "18", 1),
    ("Here is the answer:\n\n1. She has 9 eggs.\n2. So she makes $18.", "18", 1),
    ("The answer is 18 dollars per day for 9 eggs.", "18", 1),
    ("#### **18**\nI hope that helps with the 9 eggs.", "18", 1),
    ("**Final Answer:**\n\\[\n42\n\\]\nAfter 2 steps", "42", 1),
    ("The answer is:\n$$\n\\frac{1}{2}\n$$", "0.5", 1),
    ("<answer>The area is 12.</answer> in 2 steps", "12", 1),
    (r"\boxed{18\text{ m}^2}", "18", 1),
    (r"\boxed{10\,000}", "10000", 1),
    (r"\boxed{60°}", "60", 1),
    (r"\boxed{60^{\circ}}", "60", 1),
    *(
        (wrong, "18", 0)
        for wrong in ("<answer>17 or 18</answer>", "The answer is 17 or 18.", "The answer is 18 million")
    ),
    *((rf"\boxed{{{wrong}}}", "18", 0) for wrong in ("x > 18", r"\frac{18}{x}", "- 18", "18!", r"18\text{ or more}")),
    ("#### 180", "18", 0),
    ("#### 1/0", "1", 0),
    ("#### 100000000000000000000000000000001", "100000000000000000000000000000000", 0),
    ("", "0", 0),
]
SYMBOLIC = [
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", 1),
    (r"\boxed{(x+1)^2}", r"Expand it: $\boxed{x^2+2x+1}$.", 1),
    (r"The answer is $\dfrac{3}{4}$.", "0.75", 1),
    (r"The answer is 2\pi", r"2\pi", 1),
    ("So it is 1/3", r"\frac13", 1),
    (r"\boxed{x=5}", "5", 1),
    (r"\boxed{(1, 2)}", "(1,2)", 1),
    (r"\boxed{1:00}", "1:00", 1),
    (r"So we get $2\sqrt{3}$.", r"2\sqrt{3}", 1),
    (r"\boxed{yx}", "xy", 1),
    (r"\boxed{\text{No}}", "no", 1),
    (r"So we get $2\sqrt{3}$.", "3", 0),
    (r"Thus it is $x^2$", "2", 0),
    (r"\boxed{no}", "on", 0),
    (r"\boxed{2√3}", r"2\sqrt3", 1),
    (r"\boxed{\textbf{(C)}\ 12}", "12", 1),
    (r"\boxed{\textbf{(C)}\ 12}", "C", 1),
    (r"\boxed{100000}", "1e5", 1),
    (r"\boxed{52_{8}}", "52_8", 1),
    ("So\n\\[ x = 2\\sqrt{3} \\]", r"2\sqrt3", 1),
    ("So\n\\[ x = 2\\sqrt{3} \\]", "3", 0),
    ("The answer is $2$ or $3$.", "2", 0),
    (r"\boxed{\pi r^2}", r"\pi r^2 h", 0),
    *((rf"\boxed{{2{letters}}}", "2", 0) for letters in ("ab", "m", "t", "c", r"\text{ million}")),
    (r"\boxed{52_9}", "52_8", 0),
    (r"\boxed{BDAC}", "ABCD", 0),
    (r"\boxed{1 2}", "3", 0),
    (r"\boxed{1 2}", "12", 0),
    (r"\boxed{1 2}", "1 2", 1),
    (r"\boxed{x^2+y^2=25}", "25", 0),
    (r"\boxed{\{1,2\}}", "(1,2)", 0),
    (r"\boxed{(2, 1)}", "(1,2)", 0),
    (r"\boxed{1/2^{99}}", "1/2^{98}", 0),
    (r"\boxed{n=2,3,4}", "n=1,2,3", 0),
    (r"\boxed{\pm 2021}", "2021", 0),
    (r"\boxed{12:00}", "1:00", 0),
]


@pytest.mark.parametrize(
    ("grader", "response", "label", "score"),
    [(grader, *case) for grader in (gsm8k, math) for case in BOTH] + [(math, *case) for case in SYMBOLIC],
)
def test_an_answer_gets_its_score(grader, response, label, score):
    assert grader(response, label)["score"] == score


@pytest.mark.parametrize("grader", [gsm8k, math])
def test_strict_mode_wants_the_mark(grader):
    responses = ["#### 18", r"\boxed{18}", "It is 18", "The answer is 18", r"\boxed{18"]
    assert [grader(response, 18, strict=True)["score"] for response in responses] == [1, 1, 0, 0, 0]


def test_a_number_of_many_digits_is_only_a_wrong_answer():
    assert gsm8k("9" * 20_000, 9)["score"] == 0


@pytest.mark.parametrize(
    ("response", "opened", "parts"),
    [
        ("just 18", False, ("", "just 18")),
        ("<think>hm</think> 18", False, ("hm", "18")),
        ("hm</think>18", True, ("hm", "18")),
        ("<think>it is 18", False, ("it is 18", "")),
        ("it is 18", True, ("it is 18", "")),
    ],
)
def test_the_answer_is_what_follows_closed_reasoning(response, opened, parts):
    assert split_reasoning(response, opened=opened) == parts


@pytest.mark.parametrize("spelled", ["<think>", "</think>", "<think>a</think>", "[THINK]"])
@pytest.mark.parametrize("dress", ["%s", "```json\n%s\n```"])
def test_a_marker_within_a_json_answer_is_text(spelled, dress):
    answer = dress % f'{{"tag": "{spelled}"}}'
    assert split_reasoning(answer) == ("", answer)
    assert split_reasoning(f"<think>hm</think>\n{answer}") == ("hm", answer)
    assert split_reasoning(f"[THINK]hm[/THINK]{answer}") == ("hm", answer)
    assert split_reasoning(f"hm</think>{answer}", opened=True) == ("hm", answer)


def test_json_is_no_answer_while_the_reasoning_is_open():
    assert split_reasoning('{"a": 1}', opened=True)[1] == ""
    assert split_reasoning('<think>a</think>{"a": 1}<think>{"a": 2}')[1] == ""


@pytest.mark.parametrize(("grader", "files"), [(gsm8k, ["train", "test"]), (math, ["test"])])
def test_gsm8ks_own_solutions_are_right_and_their_neighbours_wrong(grader, files, gsm8k_folder):
    solutions = [row["answer"] for name in files for row in rows_of(gsm8k_folder / f"{name}.jsonl")]
    for solution, neighbour in pairwise([*solutions, solutions[0]]):
        own, other = (int(each.split("####")[1].replace(",", "")) for each in (solution, neighbour))
        assert [grader(solution, label)["score"] for label in (solution, own, own + 1)] == [1, 1, 0]
        assert grader(solution, neighbour)["score"] == (own == other)


DRESSES = [
    "Final Answer: **{}**",
    r"\boxed{{{0}}}, so \boxed{{{0}}}",
    r"\boxed{{\text{{{}}}}}",
    "#### {}.",
    "#### {}.0",
]


@pytest.mark.parametrize("grader", [gsm8k, math])
@given(st.integers(-(10**7), 10**7), st.sampled_from(DRESSES), st.sampled_from(["d", ",d", "09d"]))
def test_any_number_is_right_in_any_dress_and_its_neighbours_are_wrong(grader, number, dress, form):
    response = "After 3 steps: " + dress.format(format(number, form))
    assert grader(response, number)["score"] == grader(response, str(number))["score"] == 1
    assert not any(
        grader(response, other)["score"] for other in {number + 1, number + 0.5, -number, 10 * number} - {number}
    )


@given(st.integers(1, 200), st.integers(1, 11))
def test_values_that_are_merely_close_or_alike_are_wrong(n, hour):
    pairs = [
        (f"1/2^{{{n + 1}}}", f"1/2^{{{n}}}"),
        (f"2^{{{n}}}+1", f"2^{{{n}}}"),
        (f"n={n + 1},{n + 2}", f"n={n},{n + 1}"),
        (f"{n}, {n + 1}", f"{n}"),
        (f"\\pm {n}", f"{n}"),
        (f"{hour + 1}:00", f"{hour}:00"),
        (f"[0, {n})", f"[0, {n}]"),
        (f"{n}.5", f"{n}"),
    ]
    for one, other in pairs:
        assert math(f"\\boxed{{{one}}}", other)["score"] == math(f"\\boxed{{{other}}}", one)["score"] == 0, (one, other)


def test_gsm8ks_solutions_end_in_their_answer_even_without_the_mark(gsm8k_folder):
    """They are full of dollar signs, units and sums. A few end in a remark with another number."""
    solutions = [re.sub("<<.*?>>", "", row["answer"]) for row in rows_of(gsm8k_folder / "test.jsonl")]
    right = [gsm8k(solution.partition("####")[0], solution)["score"] for solution in solutions]
    assert sum(right) >= 0.95 * len(right)
