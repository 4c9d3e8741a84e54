import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.conftest import grade, scores
from tests.rewards.grading import check, is_right

NUMS = [8, 1, 2]


@pytest.mark.parametrize(
    "response",
    [
        "<answer>(1 + 2) * 8</answer> after 3 tries",
        "<answer>\n(1 + 2) * 8 = 24\n</answer>",
        "<answer>1 + 2 + 8</answer> No. <answer>8*(2+1)</answer>",
        r"<answer>\boxed{(1 + 2) \times 8}</answer>",
        r"So $\boxed{\left(1 + 2\right) \cdot 8 = 24}$, in 2 steps.",
        r"\boxed{\frac{8}{\frac{1}{3}} = (1 + 2) * 8}",
        "1 + 2 + 8 = 11\n(1 + 2) * 8 = 3 * 8 = 24.",
        "To get 24: `8 x [1 + 2]`",
        "The answer is **8(1 + 2)**.",
        "**Answer:** 24 = (1 + 2) * 8<|im_end|>",
        "```\n(1 + 2) * 8\n```",
        "\\[\n(1 + 2) \\times 8\n\\]",
    ],
)
def test_the_expression_is_taken_from_tags_a_box_or_the_last_line(response):
    assert [is_right("countdown", response, target, nums=NUMS) for target in (24, 25)] == [True, False]


@pytest.mark.parametrize(
    ("response", "target"),
    [
        ("24", 24),
        ("8 * 3", 24),
        ("8 * 2", 16),
        ("(1 + 2) * 8 * 1", 24),
        ("(1 + 2) * 8 = 25", 24),
        ("1 + 2 + 8 = 24", 24),
        ("1 + 2 + 8 or (1 + 2) * 8", 24),
        ("<answer>1 + 2 + 8</answer> or <answer>(1 + 2) * 8</answer>", 24),
        (r"\boxed{1 + 2 + 8} or \boxed{(1 + 2) * 8}", 24),
        ("It is not (1 + 2) * 8", 24),
        ("(1 + 2) * 8\nI give up.", 24),
        ("12 + 8", 20),
        ("8 ** 2 * 1", 64),
        ("8 // 2 * 1", 4),
        ("8 / (2 - 1 - 1)", 8),
        ("(1.0 + 2) * 8", 24),
        ("(True + 2) * 8", 24),
        ("abs(1 + 2) * 8", 24),
        ("(" * 240 + "1" + ")" * 240, 1),
        ("-" * 490 + "1", 1),
        ("", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_anything_but_the_numbers_once_each_and_the_four_operators_is_wrong(response, target):
    assert not is_right("countdown", response, target, nums=NUMS)


def test_the_value_is_exact():
    assert is_right("countdown", "8 / (3 - 8 / 3)", 24, nums=[3, 3, 8, 8])
    assert not is_right("countdown", "5 + 1 / 100000000000000000000", 5, nums=[5, 1, 10**20])


@pytest.mark.parametrize(
    ("label", "columns"),
    [("24", {"nums": "[8, 1, 2]"}), (24.0, {"nums": "[8 1 2]"}), ({"target": 24, "numbers": NUMS}, {})],
)
def test_the_puzzle_is_read_from_each_layout(label, columns):
    assert is_right("countdown", "(1 + 2) * 8", label, **columns)


@pytest.mark.parametrize(
    ("label", "columns", "message"),
    [
        (24, {}, "'nums' must list"),
        (24, {"nums": [1, "x"]}, "'nums' must list"),
        ("(1+2)*8", {"nums": NUMS}, "to reach"),
    ],
)
def test_a_row_that_is_no_puzzle_is_refused(label, columns, message):
    with pytest.raises(ValueError, match=message):
        check("countdown", label, **columns)


@given(
    st.lists(st.integers(1, 99), min_size=3, max_size=3), st.sampled_from(["<answer>%s</answer>", r"\boxed{%s}", "%s"])
)
def test_any_solution_is_right_and_a_changed_number_or_target_is_wrong(nums, form):
    a, b, c = nums
    response, target = form % f"({a} - {b}) * {c}", (a - b) * c
    assert is_right("countdown", response, target, nums=sorted(nums))
    assert not is_right("countdown", response, target + 1, nums=nums)
    assert not is_right("countdown", response, target, nums=[a, b, c + 1])
    assert not is_right("countdown", response, target, nums=[*nums, a])


async def test_a_run_gives_it_the_rows_numbers():
    rollouts = await grade({"name": "countdown", "workers": 1}, "(1 + 2) * 8", "8 * 3", label=24, nums=NUMS)
    assert scores(rollouts) == [1, 0]
