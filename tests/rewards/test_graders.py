import json
from itertools import pairwise

import pytest

from rollwright.rewards.answers import split_reasoning
from rollwright.rewards.gsm8k import gsm8k
from rollwright.rewards.symbolic import math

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
    (r"\boxed{} 18", "18", 0),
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


@pytest.mark.parametrize("grader", [gsm8k, math])
def test_gsm8ks_own_solutions_are_right_and_their_neighbours_wrong(grader, gsm8k_folder):
    solutions = [json.loads(line)["answer"] for line in (gsm8k_folder / "test.jsonl").read_text().splitlines()][:300]
    for solution, neighbour in pairwise(solutions):
        assert grader(solution, solution, strict=True)["score"] == 1
        assert grader(neighbour, solution)["score"] == (neighbour.split("####")[1] == solution.split("####")[1])
