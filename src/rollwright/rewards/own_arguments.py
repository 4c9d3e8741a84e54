"""What a reward's argument means where its name fits both the model's text and a column of the row.

`lambda response, answer: answer in response` wants the column. Given the model's own answer, it would be always true.
"""

from collections.abc import Collection

from rollwright.errors import InputError
from rollwright.plugins import Parameters
from rollwright.types import Prompt

_WRITTEN = ("response", "answer", "reasoning", "rollout", "conversation", "model_answer", "model_reasoning")
_TWO_FACED = ("answer", "reasoning")


def columns_meant(parameters: Parameters, prompt: Prompt, *, plural: bool) -> dict[str, str]:
    """Those of `answer` and `reasoning` that stand for a column, each with that column. Raises if it cannot be told."""
    ending = "s" * plural
    written = {name + ending for name in _WRITTEN}.intersection(parameters.named)
    if not plural and prompt.columns.keys() & {"conversation", "model_answer", "model_reasoning"}:
        written -= prompt.columns.keys() - {"response", "rollout", *_TWO_FACED}
    meant = {}
    for name in (each + ending for each in _TWO_FACED):
        is_named = name in parameters.named
        if (is_named or parameters.takes_all) and (column := _column_meant(name, written, parameters, prompt)):
            meant[name] = column
    return meant


def _column_meant(name: str, written: Collection[str], parameters: Parameters, prompt: Prompt) -> str | None:
    column = next((key for key in prompt.columns if str(key).strip().lower() == name), None)
    is_named, is_answer = name in parameters.named, name.startswith("answer")
    takes_label = "label" in parameters.named
    takes_response = any(each.removesuffix("s") not in _TWO_FACED for each in written)
    if is_named and len(written) == 1:
        return None  # the function has no other way to the model's text
    if column is None:
        # Beside the whole response, an `answer` that is compared with nothing from the row is meant as the truth.
        takes_from_row = (
            takes_label or "row" in parameters.named or any(map(prompt.columns.__contains__, _others(parameters)))
        )
        only_response = takes_response and len(written) == 2
        if is_named and is_answer and only_response and not takes_from_row and prompt.label is not None:
            raise _ambiguous(name, "label", "the row's label", prompt)
        return None
    if is_answer and takes_label and prompt.columns[column] == prompt.label:
        return None  # it has asked for that column as `label`
    if is_answer and takes_label and name.replace("answer", "reasoning") in written:
        return None  # it takes the response apart
    if not is_named and written:
        return column
    if is_answer and takes_response and not takes_label and len(written) == 2:
        return column
    if not is_named and not is_answer:
        return None
    if not is_named:
        raise InputError(
            f"Among the reward's keywords, {name!r} could mean what the model wrote, or the column {column!r} "
            f"({prompt.id}). Name `model_{name}` or `response` as an argument, and the keywords have the column."
        )
    raise _ambiguous(name, f'row["{column}"]', f"the column {column!r}", prompt)


def _others(parameters: Parameters) -> list[str]:
    return [name for name in parameters.named if name.removesuffix("s") not in (*_WRITTEN, "prompt")]


def _ambiguous(name: str, way: str, other: str, prompt: Prompt) -> InputError:
    return InputError(
        f"The reward's argument {name!r} could mean what the model wrote, or {other} ({prompt.id}). Ask for "
        f"`model_{name}` to get the first, or for `{way}` to get the second."
    )
