import sys
import textwrap

import pytest

from rollwright.fingerprints import fingerprints
from rollwright.plugins import load_plugin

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
