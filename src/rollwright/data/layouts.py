"""Recognize the layouts of the public data sets that people train on."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rollwright.data.columns import ABSENT, LABEL_NAMES, PROMPT_NAMES, Row, key_in, lookup, places_in
from rollwright.data.config import Reading


@dataclass(frozen=True)
class RowLayout:
    """How rows with certain columns are read. What is not stated here is found by its usual name."""

    name: str
    columns: tuple[str, ...]
    """A row is of this layout if it has all of these, in any letter case."""
    prompt: str | None = None
    """The column with the question."""
    detail: str | None = None
    """A column whose text follows the question."""
    write_prompt: Callable[[Row], str] | None = None
    """It makes the question of a row that has none. Such a layout fits no row that has one."""
    labels: tuple[tuple[str, ...], ...] = LABEL_NAMES
    """The names of the label's column, from the likeliest on."""
    choices: str | None = None
    """The column that lists the choices."""
    answers: tuple[str, ...] = ()
    """The columns of the right answer and then of the wrong ones, which become choices in a shuffled order."""
    has_context: bool = False
    """Whether the columns `system` and `history` hold the messages that go before the question."""


def _countdown(row: Row) -> str:
    numbers = re.findall(r"[^\s,;()\[\]'\"]+", str(lookup(row, "nums")))
    target = str(lookup(row, "target")).strip()
    for text in (*(numbers or [""]), target):
        if not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text):
            raise ValueError(f"needs a list of numbers in 'nums' and a number in 'target', but has {text!r:.40}")
    return (
        f"Using the numbers [{', '.join(numbers)}], write an expression that equals {target}. "
        "Use each number exactly once, and only +, -, *, / and parentheses. "
        "Give the expression in <answer> </answer> tags, such as <answer>(1 + 2) / 3</answer>."
    )


def _labels_then(label: str) -> tuple[tuple[str, ...], ...]:
    return (*LABEL_NAMES, (label,))


_GPQA = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
_ARC = _labels_then("answerkey")

# A row has the first layout that fits it.
LAYOUTS = (
    RowLayout("GPQA", _GPQA, answers=_GPQA, labels=_labels_then("correct answer")),
    RowLayout("ARC", ("question.stem", "answerkey"), prompt="question.stem", choices="question.choices", labels=_ARC),
    RowLayout("ARC", ("choices", "answerkey"), labels=_ARC),
    RowLayout("Alpaca", ("instruction", "input"), detail="input", labels=_labels_then("output"), has_context=True),
    RowLayout("Alpaca", ("instruction", "output"), labels=_labels_then("output"), has_context=True),
    RowLayout("Dolly", ("instruction", "context", "response"), detail="context", has_context=True),
    RowLayout("MMLU", ("question", "choices", "answer")),
    RowLayout("MMLU", ("question", "a", "b", "c", "d", "answer")),
    RowLayout("MMLU-Pro", ("question", "options", "answer")),
    RowLayout("Countdown", ("nums", "target"), write_prompt=_countdown, labels=(("target",),)),
    RowLayout("DAPO-Math", ("prompt", "reward_model.ground_truth")),
    RowLayout("OpenR1-Math", ("problem", "answer", "messages")),
    RowLayout("NuminaMath-CoT", ("problem", "solution", "messages")),
    RowLayout("NuminaMath-1.5", ("problem", "answer", "problem_type")),
    RowLayout("DeepScaleR or AIME", ("problem", "answer")),
    RowLayout("MATH", ("problem", "solution")),
    RowLayout("AIME", ("question", "answer", "year")),
    RowLayout("GSM8K", ("question", "answer")),
    RowLayout("OpenOrca", ("question", "response", "system_prompt"), has_context=True),
    RowLayout("", ("prompt", "response", "system"), has_context=True),
    RowLayout("", ("prompt", "completion", "system"), has_context=True),
    RowLayout("ShareGPT", ("conversations",), has_context=True),
)
PLAIN = RowLayout("", ())


def layout_of(row: Row) -> RowLayout:
    has_prompt = any(key_in(row, name) in row for rank in PROMPT_NAMES for name in rank)
    for layout in LAYOUTS:
        if all(lookup(row, name) is not ABSENT for name in layout.columns) and not (layout.write_prompt and has_prompt):
            return layout
    return PLAIN


def label_names(config: Reading) -> list[str]:
    """Return the names that the label's column may have, in lower case and from the likeliest on."""
    if config.label_key:
        return [config.label_key.lower()]
    return list(dict.fromkeys(name for layout in (PLAIN, *LAYOUTS) for rank in layout.labels for name in rank))


def expected_names(config: Reading) -> set[str]:
    """Return the names, in lower case, of which a table's header has at least one."""
    prompts = [config.prompt_key] if config.prompt_key else [name for rank in PROMPT_NAMES for name in rank]
    return {name.lower() for name in (*prompts, *label_names(config), *places_in(config.template or ""))}
