"""The tasks that the learning benchmarks train on. Each is written as a project, which every trainer reads.

A config says what the task is, and nothing of how to train on it.
"""

import json
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwright.recipes import CONFIG_FILE, write_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]

_CLASSES = {
    "ABBR": "abbreviation",
    "DESC": "explanation",
    "ENTY": "thing",
    "HUM": "person",
    "LOC": "place",
    "NUM": "number",
}
_QUESTION = """\
Each question asks for a person, place, number, thing, explanation or abbreviation.

Q: Why is ice slippery ?
Asks for: explanation

Q: Who built it ?
Asks for: person

Q: {}
Asks for:"""
_REVIEW = """\
Review: dull and far too long .
Sentiment: negative

Review: a joy from start to finish .
Sentiment: positive

Review: {}
Sentiment:"""
_SAME_WORD = """\
def score(response, label):
    return float(response.strip() == label)
"""
_LAST_NUMBER = r"""import re


def score(response, label):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response)
    return float(bool(numbers) and float(numbers[-1]) == float(label))
"""


@dataclass(frozen=True)
class Task:
    write_files: Callable[[Path, Path], None]
    """Writes train.jsonl, test.jsonl and reward.py into a folder, given NLTK's `corpora`."""
    max_new_tokens: int
    steps: int
    """The length of a run in tuning."""
    threshold: float | None = None
    """The held-out accuracy to be reached. A task without one serves only for tuning."""
    every: int = 2
    """Steps between the evaluations that look for it."""
    raw: bool = False
    agent: str = ""

    def write(self, folder: Path, corpora: Path) -> Path:
        """Write the project unless it is there, and return its config."""
        if not (config := folder / CONFIG_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            self.write_files(folder, corpora)
            config.write_text(
                f'model = "{MODEL}"\nreward = "reward.py:score"\nsteps = {self.steps}\n'
                f'data = {{path = "train.jsonl", raw = {json.dumps(self.raw)}}}\neval = {{data = "test.jsonl"}}\n'
                f"rollout = {{max_new_tokens = {self.max_new_tokens}}}\n{self.agent}",
                encoding="utf-8",
            )
        return config


def questions(folder: Path, corpora: Path) -> None:
    """Li and Roth's TREC questions, by their six coarse classes."""

    def rows(name: str) -> list[Row]:
        lines = (corpora / "qc" / name).read_text(encoding="latin-1").splitlines()
        pairs = (re.split(r":\S+ ", line, maxsplit=1) for line in lines)
        return [{"prompt": _QUESTION.format(text), "label": _CLASSES[kind]} for kind, text in pairs]

    _write(folder, rows("train.txt"), rows("test.txt")[:200], _SAME_WORD)


def reviews(folder: Path, corpora: Path) -> None:
    """Pang and Lee's sentences from movie reviews."""
    rows = [
        {"prompt": _REVIEW.format(line.strip()), "label": label}
        for label in ("positive", "negative")
        for line in (corpora / "sentence_polarity" / f"rt-polarity.{label[:3]}").read_text("utf-8").splitlines()
    ]
    random.Random(0).shuffle(rows)
    _write(folder, rows[200:], rows[:200], _SAME_WORD)


def sums(folder: Path, corpora: Path) -> None:
    """Reasoning Gym's `chain_sum`, with two or three terms of one digit."""
    import reasoning_gym

    entries = reasoning_gym.create_dataset("chain_sum", size=2100, seed=0, max_terms=3, max_digits=1)
    rows = [{"prompt": each["question"], "label": each["answer"]} for each in entries]
    _write(folder, rows[100:], rows[:100], _LAST_NUMBER)


def recipe(name: str) -> Callable[[Path, Path], None]:
    return lambda folder, corpora: write_recipe(name, folder).unlink()


def _write(folder: Path, train: Iterable[Row], test: list[Row], reward: str) -> None:
    held_out = {row["prompt"] for row in test}
    for name, rows in {"train": [row for row in train if row["prompt"] not in held_out], "test": test}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    (folder / "reward.py").write_text(reward, encoding="utf-8")


TASKS = {
    "questions": Task(questions, max_new_tokens=1, steps=30, threshold=0.6, raw=True),
    "sums": Task(sums, max_new_tokens=16, steps=20, threshold=0.4, every=4),
    "calculator": Task(
        recipe("calculator"),
        max_new_tokens=80,
        steps=10,
        threshold=0.7,
        agent='agent = {tools = ["tools.py:calculate"], max_turns = 3, max_turn_tokens = 48}\n',
    ),
    "reviews": Task(reviews, max_new_tokens=1, steps=20, raw=True),
    "departments": Task(recipe("departments"), max_new_tokens=6, steps=24),
    "arithmetic": Task(recipe("arithmetic"), max_new_tokens=16, steps=24),
}
