"""What `exact`, `f1`, `regex` and `json` take off an answer, and what they do not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.grading import TURN_ENDS, graded, is_right

CITY = {"pattern": r"^(?:City: )?(?P<answer>[\w`*]+)$"}
RIGHT = '{"a": 2}'


@pytest.mark.parametrize(("name", "options"), [("exact", {}), ("f1", {}), ("regex", CITY)])
@pytest.mark.parametrize("dress", ["`%s`", "**%s**", "```text\n%s\n```", *(f"%s{end}" for end in TURN_ENDS)])
def test_markdown_and_the_end_of_the_turn_are_no_part_of_a_text(name, options, dress):
    assert [is_right(name, dress % city, "Paris", options) for city in ("Paris", "Rome")] == [True, False]


@pytest.mark.parametrize("label", ["*args*", "`ls`", "<s>old</s>"])
def test_a_label_may_itself_have_such_signs(label):
    assert is_right("exact", label, label)
    assert is_right("exact", f"<answer>{label}</answer>", label)
    assert not is_right("exact", label[1:-1], label)


@pytest.mark.parametrize(
    ("name", "options"), [("exact", {}), ("f1", {}), ("regex", {"pattern": "<answer>(?P<answer>.*?)</answer>"})]
)
def test_a_hedge_between_tags_is_wrong_and_a_correction_is_right(name, options):
    assert graded(name, "<answer>Rome</answer> or <answer>Paris</answer>", "Paris", options)["score"] == 0
    assert graded(name, "<answer>Rome</answer>. No: <answer>Paris</answer>", "Paris", options)["score"] == 1


@pytest.mark.parametrize(
    "response",
    [
        f"{RIGHT} blah blah {{",
        f"{RIGHT} blah blah",
        f"blah blah {RIGHT}",
        f"}} {RIGHT}",
        f"{RIGHT},",
        f"{RIGHT}\n{RIGHT}",
        f"```json\n{RIGHT}",
        f"```json\n{RIGHT} blah\n```",
        f"```json\n{RIGHT}\n```\nblah blah {{",
        f'```json\n{{"a": 1}}\n```\nor\n```json\n{RIGHT}\n```',
        '{"a": 1, "a": 2}',
        '{"a": 2, "b": 1e999}',
        '{"a": 2, "b": ' + "[" * 600 + "]" * 600 + "}",
    ],
    ids=lambda response: response[:40],
)
def test_json_that_is_not_alone_or_in_one_fence_is_not_paid(response):
    for options in ({}, {"field": "a"}, {"schema": {"type": "object"}}):
        assert graded("json", response, {"a": 2}, options)["score"] == 0


VALUES = st.recursive(
    st.integers() | st.booleans() | st.text('a {}[]`\n"<|>', max_size=8) | st.just("```\n"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=5,
)
WRAPPINGS = ["%s", "\n%s\n", "```\n%s\n```", "Here:\n```JSON\r\n%s\r\n```\nDone.", "<answer>%s</answer>"]


@given(VALUES, st.sampled_from(WRAPPINGS), st.sampled_from([None, 2]), st.sampled_from(["", *TURN_ENDS]))
def test_json_keeps_its_verdict_in_any_usual_form_and_loses_it_with_junk(value, wrapping, indent, end):
    written = json.dumps({"a": value}, indent=indent)
    assert is_right("json", wrapping % written + end, {"a": value})
    assert not is_right("json", wrapping % written + end, {"a": [value]})
    assert not is_right("json", wrapping % f"{written} blah {{" + end, {"a": value})
