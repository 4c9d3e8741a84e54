"""How the graders of numbers and expressions read a response and a label."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.rewards.graders import quantities
from tests.rewards.grading import TURN_ENDS, check, is_right

LENIENT = ["gsm8k", "math", "geo3k"]
"""Those that take the last number when nothing is marked."""
SYMBOLIC = ["math", "dapo", "deepscaler", "geo3k"]
ALL = ["gsm8k", *SYMBOLIC]

# A value as it is written, its label, and the label of a part of it.
FORMS = [
    ("3 3/4", "3.75", r"\frac{3}{4}"),
    ("-2 1/2", "-2.5", "-1.5"),
    ("3 1/3", r"\frac{10}{3}", "1"),
    ("3¾", "3.75", "3"),
    ("3 and 3/4", "15/4", "0.75"),
    (r"3\frac34", "3 3/4", "2.25"),
    ("2 and a half", "2.5", "2"),
    ("2^10", "1024", "10"),
    ("2^{10}", "1024", "2"),
    ("2**10", "1024", "10"),
    ("10³", "1000", "10"),
    ("1e3", "1000", "3"),
    ("2.5E-3", "0.0025", "-3"),
    (r"1.5 \times 10^{3}", "1500", "3"),
    ("4 x 10⁻²", "0.04", "10"),
    ("5 million", "5000000", "5"),
    ("1.2 Billion", "1,200,000,000", "1.2"),
    ("3 hundred thousand", "300000", "300"),
    (r"5\text{ million}", "5000000", "5"),
    ("2 dozen", "2", "24"),
    ("negative 7", "-7", "7"),
    ("12 000", "12000", "0"),
    (r"12.5\%", "12.5", "125"),
    ("12.5 percent", r"12.5\%", "12"),
]


@pytest.mark.parametrize(("written", "label", "part"), FORMS)
def test_a_number_is_read_whole(written, label, part):
    responses = [(name, form) for name in ALL for form in (r"\boxed{%s}", "#### %s")]
    responses += [(name, form) for name in LENIENT for form in ("Each gets %s cups.", "The answer is %s cups.")]
    for name, form in [*responses, ("dapo", "Answer: %s")]:
        assert [is_right(name, form % written, each) for each in (label, part)] == [True, False], (name, form)


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("It is 2^10", 10),
        ("1e3", 3),
        ("It costs 5 million", 5),
        ("It costs $5M", 5),
        ("It is 5 squared", 5),
        ("It is 2 thirds", 2),
        ("It is sqrt(16)", 16),
        ("It is the square root of 16", 16),
        ("It is 5 + 10", 10),
        ("It is 5 times 10", 10),
        ("It is 10π", 10),
        ("It ends at 3:45", 45),
        ("It is more than 42", 42),
        ("It is 42 or more", 42),
        ("The answer is at least 42", 42),
        ("So x > 42", 42),
        ("It is between 41 and 42", 42),
        ("It is 40 to 42", 42),
        ("The answer is 2 hours and 30 minutes.", 2),
        ("The answer is 2 hours 30 minutes.", 2),
        ("The answer is 2 pi", 2),
        ("The area is 18 cm^2", 2),
        ("It's 20% of 42", 42),
        ("It is 1/3 of 42", 42),
        ("It is two thirds of $42", 42),
        ("It's 4, 5, 6, 7, 8, 9", 9),
        ("It is 4; 9", 9),
        ("It is 3x", 3),
        ("It is 15/n", 15),
        ("It is 2 third of the cake", 2),
        ("It is 1 third cup", 1),
    ],
)
def test_a_part_of_what_is_said_is_not_the_answer(response, label):
    assert not any(is_right(name, response, label) for name in LENIENT)


@pytest.mark.parametrize(
    "response",
    [
        "The answer is not 42",
        "The answer isn't **42**.",
        "It cannot be 42",
        "It is never $42$",
        "So x ≠ 42",
        r"So $x \neq 42$",
        "I don't think the answer is 42.",
        "42 is not the answer.",
        "The answer is 41, not 42.",
        "It is 41 rather than 42",
        "Answer: not 42",
        r"The answer is not $\boxed{42}$.",
        r"$\boxed{42}$ is wrong.",
        r"\boxed{42}. No, that is wrong.",
        r"\boxed{42}. On reflection it is not 42.",
        r"\boxed{42}. Wait, I slipped. The answer is 41.",
        "The answer is 42. No, wait, it is 41.",
    ],
)
def test_a_denied_answer_is_wrong(response):
    assert not any(is_right(name, response, 42) for name in ALL)


@pytest.mark.parametrize(
    "response",
    [
        "It is 42, not 41.",
        "The answer is 42, not 41.",
        "The answer is not 41 but 42.",
        "The answer is 42. The answer is not 41.",
        "Those who did not come: 42",
        "She did not eat 42 apples.",
        "It rises from 40 to 42.",
        "He needs at least 42 buses.",
        "The area is 42 cm^2",
        "It takes 2520 minutes or 42 hours.",
        "The answer is 42, because 6 * 7 = 42 and 7 > 6",
        "The answer is 42 (6 * 7)",
        "The answer is $42$ after 3 tries.",
        "The answer is 41. No, wait, it is 42.",
        r"\boxed{41}. Wait, I slipped. The answer is 42.",
        r"\boxed{42}. Wait, let me check: 6 * 7. The answer is correct.",
        "6 * 7 = <<6*7=42>>42",
        "He pays $6 x 7 = $42 in all.",
        "She earns $42/h.",
        "The answer is $42/h.",
        "#### 42/hr",
        "It is 42x faster.",
        "The answer is 42x as much.",
        "So there are 42 third graders.",
        "The answer is 42 fifth graders.",
        "#### 42 fourth-graders",
        r"\boxed{42 \text{ fifth graders}}",
        "#### 42 dozen",
        "504/12 = 42 dozen eggs",
        "On day 3, 42 are left.",
        "The answer is 42!",
        r"The answer is \boxed{42}. If you wait another day, the answer is 36.",
        r"The answer is \boxed{42}. With the correction for tax, the answer is 36.",
        r"The answer is \boxed{42}. If he says no, the answer is 36.",
        r"\boxed{41}. But wait, the answer is 42.",
        r"\boxed{41}. I'm sorry, the answer is 42.",
        r"\boxed{41}. Wait no, it is 42.",
    ],
)
def test_the_answer_survives_the_words_around_it(response):
    assert all(is_right(name, response, 42) for name in LENIENT)


@pytest.mark.parametrize(
    "response",
    [
        "#### 42 is my answer.\nI checked it 3 times.",
        "#### 42. That is my answer.\nI checked it 3 times.",
        "#### 42 eggs a day, for 3 hens\nI checked it 3 times.",
        "#### 42 (I checked it 3 times)\nThat makes 3.",
        "#### 42, as I checked 3 times",
        "#### $42 in all\nI checked it 3 times.",
        "#### 84/2\nI checked it 3 times.",
        "#### `42`\nI checked it 3 times.",
        "####\n42\nI checked it 3 times.",
        "#### Final answer: 42",
        "#### 3. Multiply\n6 * 7\n#### 42\n#### 3. Check\nIt holds.",
    ],
)
def test_text_after_a_mark_does_not_take_its_place(response):
    for name in ALL:
        assert [is_right(name, response, label) for label in (42, 3)] == [True, False], name


@pytest.mark.parametrize("heading", ["1. Multiply the two.", "2) Multiply", "1.1 Setting up", "**3. Multiply**"])
def test_a_numbered_heading_is_no_mark(heading):
    assert all(is_right(name, f"#### {heading}\nThat makes 42", 42) for name in LENIENT)


@pytest.mark.parametrize(
    "response",
    [
        r"The roots are $\boxed{4}$ and $\boxed{9}$.",
        r"The roots are \(\boxed{9}\), \(\boxed{4}\).",
        r"So $x = \boxed{4}$ or $x = \boxed{9}$.",
        "The roots are\n\\[\\boxed{4}\\]\nand\n\\[\\boxed{9}\\]",
        "- $x_1 = \\boxed{4}$\n- $x_2 = \\boxed{9}$",
        r"I got \boxed{1}. That is wrong. They are \boxed{4} and \boxed{9}.",
    ],
)
def test_boxes_in_one_statement_are_a_list(response):
    for name in SYMBOLIC:
        verdicts = [is_right(name, response, label) for label in ("4, 9", "9,4", "9", "4", "4, 9, 1")]
        assert verdicts == [True, True, False, False, False], name


@pytest.mark.parametrize(
    "response",
    [
        r"She has \boxed{4} eggs left and earns \boxed{9}.",
        r"So $x = \boxed{4}$ and the perimeter is $\boxed{9}$.",
        r"The least is \boxed{4} and the greatest is \boxed{9}.",
        "Eggs left: \\boxed{4}\n\n\\boxed{9}",
    ],
)
def test_boxes_with_more_between_them_are_a_list_only_if_the_label_is(response):
    for name in ALL:
        assert [is_right(name, response, label) for label in (9, 4, response)] == [True, False, True], name
    assert all(is_right(name, response, "4, 9") for name in SYMBOLIC)


@pytest.mark.parametrize("label", ["(2, 3)", "1,000"])
def test_a_comma_in_the_label_does_not_make_a_step_a_part_of_the_answer(label):
    assert is_right("math", rf"The radius is \boxed{{5}} and we get \boxed{{{label}}}.", label)


def test_an_exclamation_mark_may_end_a_sentence_but_not_a_box():
    assert [is_right("dapo", "Answer: 5!", label) for label in (5, 120, "5!", 6)] == [True, True, True, False]
    assert not any(is_right(name, response, 5) for name in ALL for response in (r"\boxed{5!}", "Answer: $5!$"))


@pytest.mark.parametrize("response", ["The probability is 25%.", "It is 25 percent.", r"It is $\boxed{25}\%$."])
def test_a_percentage_keeps_its_sign(response):
    assert [is_right("math", response, label) for label in (0.25, 25, 2.5)] == [True, True, False]


@pytest.mark.parametrize("response", ["The roots are 4 and 9.", "The roots are $4$ and $9$.", "So $x=4$ or $x=9$."])
def test_a_list_needs_no_boxes(response):
    assert [is_right("math", response, label) for label in ("4, 9", "9")] == [True, False]


HEDGES = [
    r"It is $\boxed{%s}$ or $\boxed{%s}$.",
    r"It could be \boxed{%s}, it could be \boxed{%s}",
    r"It is \boxed{%s}. Or maybe \boxed{%s}.",
    "It is \\boxed{%s}.\n\nIt could also be \\boxed{%s}.",
    r"\boxed{%s} \boxed{%s}",
    r"It is \boxed{%s} if n is odd, otherwise \boxed{%s}.",
    r"It is $\boxed{%s}$ when $n$ is odd and $\boxed{%s}$ when it is even.",
    r"If n is odd, it is \boxed{%s}. Otherwise it is \boxed{%s}.",
    "It is %s if n is odd, otherwise %s.",
    r"It is \boxed{%s} or %s.",
    r"It is %s or \boxed{%s}.",
    "#### %s or %s",
    "#### %s\nOr perhaps %s",
    "Answer: %s (or %s)",
    "Answer: %s or Answer: %s",
    "The answer is %s apples or %s apples.",
    "The answer is %s, but it could also be %s.",
    "It is either %s or %s.",
    "It is %s, maybe %s.",
    "So x = %s or x = %s.",
    "<answer>%s</answer> or <answer>%s</answer>",
]


@pytest.mark.parametrize("hedge", HEDGES)
def test_a_hedge_matches_neither_of_its_sides(hedge):
    assert not any(is_right(name, hedge % (4, 9), label) for name in ALL for label in (4, 9))


@pytest.mark.parametrize(
    "response",
    [
        r"It is $\boxed{4}$. That was wrong: it is $\boxed{9}$.",
        r"It is \boxed{4}. Checking again gives \boxed{9}.",
        r"\boxed{4}, or rather \boxed{9}",
        r"It is \boxed{4} or \boxed{9}. Only one is a square of an odd number, so \boxed{9}.",
        r"The side is \boxed{3} and so the area is \boxed{9}.",
        r"It is not \boxed{4} but \boxed{9}.",
        r"It is \boxed{9}, not \boxed{4}.",
        r"It is \boxed{9} or \boxed{9.0}.",
        r"It is \boxed{\frac{18}{2}}, or 9.",
        r"So $2x = 18$, or $x = \boxed{9}$.",
        r"It is $3 \cdot 3$, or $\boxed{9}$.",
        "#### 4\nThat was wrong.\n#### 9",
    ],
)
def test_a_correction_and_a_restatement_are_no_hedge(response):
    for name in ALL:
        assert [is_right(name, response, label) for label in (9, 4)] == [True, False], name


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (r"Add them, so the total is $\boxed 6$.", "6", "0"),
        (r"Add 5 and 7, so the total is $\boxed 12$ in all.", "12", "1"),
        (r"Half of 1 is \(\boxed\frac{1}{2}\).", "0.5", "1"),
        (r"Take 5 from 2: \boxed -3.", "-3", "3"),
        (r"Add 1 and 5: $\framebox{6}$", "6", "5"),
        ("Five and eight: $5 + 8 = 13$. Therefore, the answer is: 13.", "13", "8"),
        ("Answer: 13.\n\nSolution. We add 5 and 8.", "13", "8"),
        ("5 + 8 = 13", "13", "8"),
        ("033", "33", "3"),
        (33, "033", "330"),
    ],
)
def test_a_label_is_reduced_to_its_answer(label, right, wrong):
    for name in ALL:
        assert [is_right(name, rf"\boxed{{{each}}}", label) for each in (right, wrong)] == [True, False], name


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        (r"The roots are $\boxed{4}$ and $\boxed{9}$.", "9, 4", "9"),
        (r"It is $\boxed{\frac12}$ or $\boxed{0.5}$.", "1/2", "2"),
        (r"So it is $\boxed{\textbf{(B)}\ 12}$.", "12", "13"),
        (r"So it is $\boxed{\textbf{(B)}\ 12}$.", "B", "C"),
        (r"f(x) = x \text{ for all } x", r"f(x)=x \text{ for all } x", "1"),
        ("all odd primes", "all odd primes", "all primes"),
        ("12.5", r"12.5\%", r"1.25\%"),
        (r"12.5\%", "12.5", r"0.125\%"),
        (r"12.5\%", r"\frac{1}{8}", "1250"),
        (r"33\frac{1}{3}", r"33\frac{1}{3}\%", r"33\%"),
        ("5k", r"k \cdot 5", "5000"),
        (r"\pi", r"\pi", "355/113"),
        ("0.5", r"\frac{1}{2}", r"0 (or \frac{1}{2})"),
        ("0.5", r"\frac{1}{2}", r"not \frac{1}{2}"),
    ],
)
def test_a_symbolic_label_matches_its_own_value_alone(label, right, wrong):
    for name in SYMBOLIC:
        assert [is_right(name, rf"\boxed{{{each}}}", label) for each in (right, wrong)] == [True, False], name


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "label",
    [
        "Five and eight: $5 + 8 = 13$. That is the total of 2 numbers.",
        "We add 5 and 8, so there are 13",
        "Suppose that $n$ is even. Then $n^2$ is even too, so the answer is unique. This ends the proof.",
        r"Add 5 and 8 to get $\boxed{13$",
        "proof",
    ],
)
def test_a_label_that_marks_no_answer_is_refused(name, label):
    with pytest.raises(ValueError, match="the label"):
        check(name, label)


@pytest.mark.parametrize("label", ["There are 3 apples left.", "So the total is $3."])
def test_gsm8k_reads_a_sentence_with_one_number(label):
    assert [is_right("gsm8k", f"#### {each}", label) for each in (3, 4)] == [True, False]


@pytest.mark.parametrize("label", ["x > 5", "2x", r"\boxed{4} and \boxed{9}", "not 5"])
def test_gsm8k_refuses_a_label_that_is_not_one_number(label):
    with pytest.raises(ValueError, match="must be one number"):
        check("gsm8k", label)


@pytest.mark.parametrize(
    "dressed", ["`13`", "``13``", "**`13`**", "\n```\n13\n```", "\n```text\n13\n```", '"13"', "`$13$`"]
)
def test_markdown_around_an_answer_is_no_part_of_it(dressed):
    for name in ["dapo", *LENIENT]:
        assert [is_right(name, f"Answer: {dressed}\nIn 2 steps.", label) for label in (13, 2)] == [True, False], name


@pytest.mark.parametrize("end", TURN_ENDS)
def test_the_text_of_an_end_of_turn_token_is_no_part_of_an_answer(end):
    assert all(is_right(name, f"Answer: 13{end}", 13) for name in ["dapo", *LENIENT])
    assert all(is_right(name, f"#### x + 1{end}", "1 + x") for name in SYMBOLIC)
    assert not is_right("dapo", f"Answer: 14{end}", 13)


def forms_of(value):
    """The usual ways to write a multiple of a quarter."""
    sign, size = "-" * (value < 0), abs(value)
    whole, part = divmod(size, 1)
    forms = [f"{float(size):.2f}", f"{float(size):,}", f"{size * 100}e-2", rf"{size * 100} \times 10^{{-2}}"]
    forms += [f"{size * 4}/4", rf"\frac{{{size * 8}}}{{8}}", f"{size * 25 * 4 // 1}/100"]
    if part:
        forms += [f"{whole} {part}", rf"{whole}\frac{{{part.numerator}}}{{{part.denominator}}}"]
    else:
        forms += [f"{whole:,}", f"{whole / 1000} thousand"]
    return [sign + form for form in forms]


VALUES = st.integers(-400_000, 400_000).map(lambda quarters: Fraction(quarters, 4))
SETTINGS = [
    r"So $\boxed{%s}$, after 3 steps.",
    "#### %s is my answer.\nI checked it 3 times.",
    "After 3 steps:\n**Answer:** `%s`",
    "Final answer: **%s** cups. It took 3 steps.",
    "Answer: $%s$",
]


@given(VALUES, st.sampled_from(SETTINGS), st.sampled_from(["", *TURN_ENDS]), st.data())
def test_any_usual_form_keeps_its_verdict_and_a_changed_value_loses_it(value, setting, end, data):
    name = data.draw(st.sampled_from(["dapo", *LENIENT]))
    response = setting % data.draw(st.sampled_from(forms_of(value))) + end
    changed = data.draw(st.sampled_from([value + 1, value - Fraction(1, 4), value * 10, -value, value % 1]))
    assert is_right(name, response, data.draw(st.sampled_from(forms_of(value))))
    assert is_right(name, response, data.draw(st.sampled_from(forms_of(changed)))) == (changed == value)


@given(VALUES, VALUES, st.sampled_from(HEDGES), st.sampled_from(ALL), st.data())
def test_any_hedge_loses_the_verdict(one, other, hedge, name, data):
    other += one == other
    response = hedge % tuple(data.draw(st.sampled_from(forms_of(each))) for each in (one, other))
    assert not is_right(name, response, str(one))
    assert not is_right(name, response, str(other))


PIECES = [*"-\u2212\u2013\\$€£0123456789.¼¾⅐⅞^{}/, nmMe", "Minus ", "negative ", r"\frac", "cm", "circ", " million"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.integers(0, 3), st.integers(0, 30))
def test_skipping_to_where_a_number_can_begin_finds_what_trying_everywhere_does(text, start, end):
    everywhere = quantities._QUANTITY_OR_UNIT.finditer(text, start, end)
    expected = [match.span() for match in everywhere if not match["unit"]]
    assert [match.span() for match in quantities.quantities_in(text, start, end)] == expected
