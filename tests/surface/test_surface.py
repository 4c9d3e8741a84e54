"""What users' programs rely on stays, and grows only on purpose."""

import pytest

from tests.surface import names


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return names.find(tmp_path_factory.mktemp("surface"))


def test_nothing_that_is_pinned_is_broken(found):
    if lines := [f"{kind}.txt: {line}" for kind in found for line in names.broken(names.pinned(kind), found[kind])]:
        advice = "This is a break: programs written against a release would fail. Keep the old form working."
        pytest.fail("\n  ".join([advice, *lines]), pytrace=False)


def test_all_that_the_docs_show_is_pinned(found):
    shown = names.documented(found)
    if lines := [f"{kind}.txt: {line}" for kind in shown for line in names.added(names.pinned(kind), shown[kind])]:
        advice = (
            "These are new, and a release will promise them for good. Add them on purpose, with "
            "`python -m tests.surface.names`, or take them out of the docs."
        )
        pytest.fail("\n  ".join([advice, *lines]), pytrace=False)


@pytest.mark.parametrize(
    ("new", "broken", "added"),
    [
        ({"f": set()}, ["f(a) is gone"], []),
        ({"f": set(), "f(a)": {"argument 1"}}, [], []),
        ({"f": set(), "f(a)": {"argument 2"}}, ["f(a) is no longer argument 1"], ["f(a)  argument 2"]),
        ({"f": set(), "f(a)": {"argument 1"}, "f(b)": set()}, [], ["f(b)"]),
        ({"f": set(), "f(a)": {"argument 1"}, "f(b)": {"required"}}, ["f(b) is now required"], ["f(b)  required"]),
        ({"f": set(), "f(a)": {"argument 1"}, "g": set(), "g(b)": {"required"}}, [], ["g", "g(b)  required"]),
    ],
)
def test_a_break_is_told_from_an_addition(new, broken, added):
    old = {"f": set(), "f(a)": {"argument 1", "required"}}
    assert (names.broken(old, new), names.added(old, new)) == (broken, added)
