import sys
import textwrap

import pytest

from rollwright.runtime.fingerprints import fingerprints
from rollwright.runtime.plugins import load_plugin

FILES = {
    "grading_rules.py": """
        import re

        PATTERN = re.compile("a+")
        UNUSED = 1

        def matches(text):
            return bool(PATTERN.search(text))
    """,
    "reward.py": """
        import dataclasses, functools, pathlib, random, tempfile, time
        import grading_rules

        API_KEY = "first-key-0123456789"
        BEGAN, HERE = time.time(), pathlib.Path(__file__).parent
        SCRATCH = tempfile.gettempdir() + str(random.random())
        WEIGHTS = {"format": 0.1, "words": {"one", "two", "three"}}

        @dataclasses.dataclass
        class Scale:
            factor: float = 2.0
            def apply(self, value):
                return value * self.factor

        SCALE = Scale(factor=3.0)

        @functools.lru_cache
        def cached(text):
            return len(text) > 10

        def make(limit):
            def score(response, *, floor=-1):  # a comment
                print(API_KEY, BEGAN, HERE, SCRATCH)
                total = WEIGHTS["format"] + grading_rules.matches(response) + cached(response)
                return max(floor, min(limit, SCALE.apply(total)))
            return score

        score = make(7)

        def unrelated():
            return 5
    """,
}


def digests(folder, old="", new=""):
    folder.mkdir()
    for name, source in FILES.items():
        (folder / name).write_text(textwrap.dedent(source).replace(old, new))
    try:
        return fingerprints({"reward": [load_plugin(f"{folder / 'reward.py'}:score", "reward")]})
    finally:
        sys.path.remove(str(folder))
        del sys.modules["grading_rules"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("a+", "b+", "PATTERN"),
        ("search", "match", "matches"),
        ("0.1", "0.2", "WEIGHTS"),
        ('"three"', '"four"', "WEIGHTS"),
        ("3.0", "4.0", "factor"),
        ("value * self", "value / self", "SCALE"),
        ("> 10", "> 11", "cached"),
        ("make(7)", "make(8)", "limit"),
        ("floor=-1", "floor=0", "definition"),
        ("", "", None),
        ("a comment", "another", None),
        ("first-key", "second-key", None),
        ("UNUSED = 1", "UNUSED = 2", None),
        ("return 5", "return 6", None),
    ],
)
def test_an_edit_shows_under_its_name_and_a_move_or_a_restart_does_not(tmp_path, old, new, named):
    before, after = digests(tmp_path / "a"), digests(tmp_path / "b", old, new)
    changed = [name for name in after if before.get(name) != after[name]]
    assert changed == ([f"the reward's {named}"] if named else [])


def of_cell(source):
    exec(source, cell := {"__name__": "__main__"})
    return fingerprints({"reward": [cell["score"]]})


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        ("re.compile('a').search", "'a'", "'b'"),
        ("string.Template('$a')", "$a", "$b"),
        ("datetime.timedelta(1)", "(1)", "(2)"),
        ("types.MappingProxyType({1: 2})", "2}", "3}"),
        ("collections.defaultdict(int)", "(int)", "(float)"),
        ("math.sqrt", "sqrt", "log"),
        ("pathlib.Path('v1/tests.json')", "v1", "v2"),
        ("dataclasses.make_dataclass('A', ['k'], slots=True)(7)", "(7)", "(8)"),
        ("{'FINAL_TOKEN': 'FINAL_ANSWER:'}", "ANSWER", "RESULT"),
        ("{'SECRET': 'the cat sat on the mat'}", "cat", "dog"),
    ],
)
def test_an_edit_to_any_usual_kind_of_constant_shows(value, old, new):
    source = "import collections, dataclasses, datetime, math, pathlib, re, string, types\n"
    source += f"VALUE = {value}\nif hasattr(VALUE, 'k'): type(VALUE).__module__ = '__main__'\n"
    source += "def score(): return VALUE.k"
    assert of_cell(source) == of_cell(source) != of_cell(source.replace(old, new))


def test_a_variable_that_shares_a_methods_name_is_not_the_rewards():
    source = "split = 'train'\ndef score(response): return len(response.split())"
    assert of_cell(source) == of_cell(source.replace("train", "test"))


@pytest.mark.parametrize(
    "reward", ["import limits\ndef score(): return limits.K", "def score():\n from limits import K\n return K"]
)
def test_an_edit_to_an_imported_module_shows_within_one_process(tmp_path, monkeypatch, reward):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"limits_{len(reward)}"
    reward = reward.replace("limits", name)
    (tmp_path / "reward.py").write_text(reward)
    found = []
    for value in (1, 200):
        (tmp_path / f"{name}.py").write_text(f"K = {value}")
        found.append(fingerprints({"reward": [load_plugin(f"{tmp_path / 'reward.py'}:score", "reward")]}))
    assert found[0]["the reward's K"] != found[1]["the reward's K"]
