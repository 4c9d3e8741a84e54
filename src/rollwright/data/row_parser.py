"""Find the question and the label of each row, by its layout."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollwright.core.errors import InputError
from rollwright.core.types import Content, as_messages
from rollwright.data import columns
from rollwright.data.choices import Choices, choice_columns, has_column_each, read_choices
from rollwright.data.columns import ABSENT, Row, lookup, normalized
from rollwright.data.config import Reading
from rollwright.data.conversations import (
    check_content,
    is_plain_text,
    message_text,
    read_content,
    users_text,
    with_context,
    with_question,
)
from rollwright.data.last_turn import kind_of_turn
from rollwright.data.layouts import RowLayout, layout_of
from rollwright.data.template import as_text, places_in

log = logging.getLogger(__name__)

_MAX_SCHEMAS = 1000


class ParsedRow(NamedTuple):
    content: Content
    """The prompt, before any template or system prompt. It is empty if the template makes all of it."""
    label: Any
    columns: Row


@dataclass(frozen=True)
class _Schema:
    """What follows from the names of a row's columns. It is worked out once for each set of names."""

    layout: RowLayout
    has_label: bool
    choices: tuple[str, ...]
    problem: str | None
    """The column with the bare question, which may stand beside a whole conversation."""


class RowParser:
    """The first row decides which columns hold the prompt and the label. All else is read row by row."""

    def __init__(self, first: Row, where: str, config: Reading, *, needs_prompt: bool = True) -> None:
        """Rows that are only scored need no prompt, so without `needs_prompt` none is refused."""
        self._config, self._needs_prompt = config, needs_prompt
        places = ["prompt"] if config.template is None else places_in(config.template)
        if not places:
            raise InputError("data.template has no place such as {{prompt}}, so every row would give the same text.")
        # What the template shows is not added to the question again.
        self._in_template = {name for place in map(str.lower, places) for name in (place, place.partition(".")[0])}
        self._shows_prompt = "prompt" in places
        self._layout = layout_of(first)
        self._prompt_key = self._find_prompt(first, where) if self._shows_prompt else None
        self._label_key = config.label_key or columns.detect(first, self._layout.labels, where, "data.label_key")
        if config.choices_key:
            columns.require(first, config.choices_key, where)
        self._schemas: dict[tuple[str, ...], _Schema] = {}
        # What the rows have needed so far, for `describe`.
        self._prompt_keys = dict.fromkeys([self._prompt_key] if self._prompt_key else [])
        self._label_keys = dict.fromkeys([self._label_key] if self._label_key else [])
        self._rows = 0
        self._counts: Counter[str] = Counter()

    def parse(self, row: Row, where: str) -> ParsedRow:
        self._rows += 1
        try:
            schema = self._schemas.get(tuple(row)) or self._new_schema(row)
            parsed = ParsedRow(self._content(row, where), self._label(row, where, schema), row)
            if not isinstance(parsed.content, str) and parsed.content[-1]["role"] == "assistant":
                parsed = self._settle_last_turn(parsed, schema)
            if schema.layout.detail or schema.layout.has_context:
                parsed = self._with_other_texts(parsed, schema.layout)
            return self._with_choices(parsed, schema) if schema.choices else parsed
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{where} {error}.") from None

    def describe(self) -> str:
        """Say how the rows so far were read."""
        keys = list(self._prompt_keys)
        if self._counts["problem"] == self._rows:  # the conversation was never shown
            keys = keys[1:]
        prompt = f"prompt in {' and '.join(map(repr, keys))}" if keys else "prompt from the template"
        if self._shows_prompt and not keys:
            prompt = f"prompt made of {' and '.join(map(repr, self._layout.columns))}"
        labels = list(map(repr, self._label_keys))
        if self._counts["reference"]:
            labels.append("the assistant's last turn")
        label = f"label in {' or '.join(labels)}" if labels else "no label"
        remarks = {
            "lettered": "with lettered choices added",
            "begun": "with a begun turn that the model continues",
            "finished": "with a finished answer that the model does not see",
        }
        named = f", laid out as {self._layout.name}" if self._layout.name else ""
        counted = (f"; {self._counts[kind]:,} {text}" for kind, text in remarks.items() if self._counts[kind])
        return f"({prompt}, {label}){named}{''.join(counted)}"

    def _find_prompt(self, first: Row, where: str) -> str | None:
        layout, key = self._layout, self._config.prompt_key
        if key is not None:
            detail = layout.detail
            if detail and detail not in (key.lower(), *self._in_template) and key.lower() in layout.columns:
                log.warning("data.prompt_key is set, so the column %r is not shown. Unset it to show both.", detail)
            return key
        setting = "data.prompt_key, or show both with data.template"
        key = layout.prompt or columns.detect(_without(first, layout.detail), columns.PROMPT_NAMES, where, setting)
        if key is None and layout.write_prompt is None and self._needs_prompt:
            raise InputError(
                f"{where} has no column that is known to hold a prompt, only {columns.listed(first)}. "
                "Name the right one with data.prompt_key."
            )
        return key

    def _new_schema(self, row: Row) -> _Schema:
        layout, choices_key = layout_of(row), self._config.choices_key
        if self._config.prompt_key is None and normalized(self._prompt_key) == layout.detail:
            raise ValueError(f"has {layout.columns[0]!r}, and the first row has none. Give that one too")
        labels = [key for rank in layout.labels for key in rank if lookup(row, key) is not ABSENT]
        if choices_key is not None:
            choices: tuple[str, ...] = (choices_key,) if choices_key else ()
        elif layout.choices:
            choices = (layout.choices,)
        else:
            label_key = self._config.label_key or next(iter(labels), "")
            choices = choice_columns(row, lookup(row, label_key)) or layout.answers
            if not layout.answers and not has_column_each(choices):
                choices += tuple(f"{name}.choices" for name in columns.METADATA_NAMES if name in row)
        problem = None
        if self._config.prompt_key is None and normalized(self._prompt_key) == "messages":
            names = (columns.key_in(row, name) for name in columns.QUESTION_NAMES if name != layout.detail)
            problem = next((name for name in names if name in row), None)
        schema = _Schema(layout, bool(labels), choices, problem)
        if len(self._schemas) < _MAX_SCHEMAS:
            self._schemas[tuple(row)] = schema
        return schema

    def _content(self, row: Row, where: str) -> Content:
        if self._prompt_key is None:
            if not self._shows_prompt or self._layout.write_prompt is None:
                return ""
            for name in self._layout.columns:
                columns.require(row, name, where)
            return self._layout.write_prompt(row)
        value = columns.require(row, self._prompt_key, where) if self._needs_prompt else lookup(row, self._prompt_key)
        if is_plain_text(value):
            return str(value)
        try:
            content: Content = read_content(value)
            check_content(content)
        except ValueError as error:
            if self._needs_prompt:
                raise InputError(f"{where}: the prompt from {self._prompt_key!r} {error}.") from None
            return "" if value is None or value is ABSENT else str(value)
        return content

    def _label(self, row: Row, where: str, schema: _Schema) -> Any:
        """A row that has nothing in the first row's column may have its label under another of the usual names."""
        if self._config.label_key and self._needs_prompt:
            return columns.require(row, self._config.label_key, where)
        label = ABSENT if self._label_key is None else lookup(row, self._label_key)
        if label is not ABSENT and label is not None:
            return label
        if not schema.has_label or self._config.label_key:
            return None
        if self._label_key is None and self._needs_prompt:
            raise ValueError("has a label, and the first row has none. Give that one too, if only a null")
        filled = {key: value for key, value in row.items() if value is not None}
        if label is None:  # a worked solution does not stand in for an answer that was left empty
            filled = dict(_without(filled, "solution"))
        if (key := columns.detect(filled, schema.layout.labels, where, "data.label_key")) is None:
            return None
        self._label_keys[key] = None
        return lookup(row, key)

    def _settle_last_turn(self, parsed: ParsedRow, schema: _Schema) -> ParsedRow:
        """A begun turn stays. A finished one is taken off, and is the label of a row that has no other."""
        content, label, row = parsed
        messages = as_messages(content)
        last = messages[-1]
        problem = row[schema.problem] if schema.problem else None
        problem = problem if isinstance(problem, str) and problem.strip() else None
        is_prompt_column = normalized(self._prompt_key) not in columns.CONVERSATION_NAMES
        kind = self._config.assistant_turn or kind_of_turn(
            last, label, is_prompt_column=is_prompt_column, has_problem=problem is not None
        )
        if kind is None and self._needs_prompt:
            raise ValueError(
                f"ends with the assistant's turn {message_text(last)[-60:]!r}, which may be begun or finished. Set "
                'data.assistant_turn to "begun" for the model to continue it, or to "finished" to hide it'
            )
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if self._needs_prompt and problem is None and all(message["role"] == "system" for message in messages):
            raise ValueError("has no question before the assistant's turn")
        if kind != "finished":
            self._counts["begun"] += 1
            return parsed
        self._counts["finished"] += 1
        if schema.problem and problem:
            self._prompt_keys[schema.problem] = None
            self._counts["problem"] += 1
        if label is None and not self._config.label_key:
            label = last.get("tool_calls") or message_text(last) or None
            self._counts["reference"] += label is not None
        return ParsedRow(problem or messages or "", label, row)

    def _with_other_texts(self, parsed: ParsedRow, layout: RowLayout) -> ParsedRow:
        """Add Alpaca's `input`, and the messages in `system` and `history`, unless the user chose what to show."""
        content, label, row = parsed
        is_own_prompt = any(normalized(key) == layout.columns[0] for key in self._prompt_keys)
        if not content or not is_own_prompt or self._config.prompt_key:
            return parsed
        if layout.detail and layout.detail not in self._in_template and isinstance(content, str):
            detail = as_text(lookup(row, layout.detail))
            if detail.strip():
                content = f"{content}\n\n{detail}"
                self._prompt_keys[columns.key_in(row, layout.detail)] = None
        if layout.has_context and self._in_template.isdisjoint(("system", "history")):
            content = with_context(content, row)
        return ParsedRow(content, label, row)

    def _with_choices(self, parsed: ParsedRow, schema: _Schema) -> ParsedRow:
        content, label, row = parsed
        is_in_template = not self._in_template.isdisjoint(map(normalized, schema.choices))
        if schema.choices == schema.layout.answers:
            return parsed if is_in_template else self._with_shuffled_answers(parsed, schema.layout)
        question = users_text(content)
        try:
            choices = read_choices(row, schema.choices, question, is_chosen=bool(self._config.choices_key))
        except ValueError:
            if is_in_template or not content or not self._needs_prompt:
                return parsed  # the choices are not ours to show
            raise
        if choices is None or len(choices.texts) < 2:
            return parsed
        if has_column_each(schema.choices):
            row = {**row, "choices": list(choices.texts)}
        if content and not is_in_template and "choices" not in self._in_template and not choices.are_in(question):
            content = self._lettered(content, choices)
        is_key = normalized(self._label_key) == "answerkey"
        return ParsedRow(content, choices.letter_for(label, is_key=is_key), row)

    def _with_shuffled_answers(self, parsed: ParsedRow, layout: RowLayout) -> ParsedRow:
        content, label, row = parsed
        answers = [lookup(row, name) for name in layout.answers]
        if answers[0] is None:
            raise ValueError(f"has nothing in {layout.answers[0]!r}")
        # A label of the row's own, such as a letter, is of an order of its own.
        if str(label).strip() != str(answers[0]).strip() or not (content or "choices" in self._in_template):
            return parsed
        question = lookup(row, "question")
        choices = Choices.shuffled(question if isinstance(question, str) else users_text(content), answers)
        if "choices" not in self._in_template:
            content = self._lettered(content, choices)
        label = label if self._config.label_key else choices.letter_for("0", is_key=True)
        return ParsedRow(content, label, {**row, "choices": list(choices.texts)})

    def _lettered(self, content: Content, choices: Choices) -> Content:
        self._counts["lettered"] += 1
        return with_question(content, choices.appended_to)


def _without(row: Row, name: str | None) -> Row:
    return {key: value for key, value in row.items() if normalized(key) != name}
