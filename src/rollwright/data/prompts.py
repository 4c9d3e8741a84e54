"""Find the prompt and the label in each row."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollwright.data.config import DataConfig
from rollwright.data.images import IMAGE_PARTS, image_column, open_image, place_images
from rollwright.data.jsonl import is_unicode, read_jsonl
from rollwright.errors import InputError, suggest
from rollwright.types import Message, Prompt

# Names of one rank are equally likely, so a row with two of them is ambiguous.
_PROMPT_NAMES = (("prompt",), ("messages",), ("question", "problem", "instruction", "input", "query"), ("text",))
_LABEL_NAMES = (("label",), ("answer",), ("ground_truth",), ("reward_model.ground_truth",), ("target", "solution"))
_ABSENT = object()


@dataclass(frozen=True)
class PromptSet:
    name: str
    prompts: Sequence[Prompt]
    prompt_key: str
    label_key: str | None

    def fingerprint(self) -> str:
        """Changes when the rows do, and not when their file is moved."""
        digest = hashlib.sha256()
        for prompt in self.prompts:
            digest.update(json.dumps(prompt.columns, default=lambda value: type(value).__name__).encode())
            for image in prompt.images:
                digest.update(image.source if isinstance(image.source, bytes) else b"")
        return f"{len(self.prompts)} rows with the hash {digest.hexdigest()[:12]}"


def load_prompts(source: Path | Sequence[Any], config: DataConfig, name: str = "data") -> PromptSet:
    """`name` stands in for a file's name where the rows come from Python."""
    if isinstance(source, Path):
        name, numbered = source.name, list(read_jsonl(source))
    else:
        numbered = list(enumerate(source, 1))
    if not numbered:
        raise InputError(f"{name} holds no rows.")
    rows = [(f"{name}:{number}", _as_row(value, f"{name}:{number}")) for number, value in numbered]

    where, first = rows[0]
    prompt_key = config.prompt_key or _detect(first, _PROMPT_NAMES, where, "data.prompt_key")
    if prompt_key is None:
        raise InputError(
            f"{where} has no column that is known to hold a prompt, only {_columns(first)}. "
            "Name the right one with data.prompt_key."
        )
    label_key = config.label_key or _detect(first, _LABEL_NAMES, where, "data.label_key")
    prompts = []
    for where, row in rows:
        content = _check_content(_require(row, prompt_key, where), f"{where}: the column {prompt_key!r}")
        label = _require(row, label_key, where) if config.label_key and label_key else _lookup(row, label_key)
        prompts.append(Prompt(where, content, None if label is _ABSENT else label, row))
    if config.image_key:
        _require(first, config.image_key, rows[0][0])
    home = source.parent if isinstance(source, Path) else Path.cwd()
    prompts = _with_images(prompts, config, home)
    if config.system_prompt:
        prompts = [_with_system_message(prompt, config.system_prompt) for prompt in prompts]
    return PromptSet(name, prompts, prompt_key, label_key)


def _with_system_message(prompt: Prompt, text: str) -> Prompt:
    content = prompt.turns or prompt.content
    turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return (
        prompt if turns[0]["role"] == "system" else replace(prompt, turns=[{"role": "system", "content": text}, *turns])
    )


def _with_images(prompts: list[Prompt], config: DataConfig, home: Path) -> list[Prompt]:
    def opened(index: int) -> Prompt:
        prompt, (turns, sources) = prompts[index], placed[index]
        return replace(prompt, turns=turns, images=tuple(open_image(each, config, home, prompt.id) for each in sources))

    placed = {}
    for index, prompt in enumerate(prompts):
        if (found := place_images(prompt.content, image_column(prompt.columns, config.image_key), prompt.id))[1]:
            placed[index] = found
    with ThreadPoolExecutor() as pool:  # Pillow decodes outside the interpreter's lock
        changed = dict(zip(placed, pool.map(opened, placed), strict=True))
    return [changed.get(index, prompt) for index, prompt in enumerate(prompts)]


def _as_row(value: Any, where: str) -> Mapping[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, Mapping):
        raise InputError(f'{where} is a {type(value).__name__}. Each row must be an object, like {{"prompt": "..."}}.')
    return value


def _detect(row: Mapping[str, Any], ranks: Sequence[Sequence[str]], where: str, setting: str) -> str | None:
    spelling = {str(key).strip().lower(): key for key in row}
    for rank in ranks:
        keys = [name if name in row else spelling.get(name, name) for name in rank]
        found = [key for key in keys if _lookup(row, key) is not _ABSENT]
        if len(found) > 1:
            raise InputError(f"{where} has both {found[0]!r} and {found[1]!r}. Choose one with {setting}.")
        if found:
            return found[0]
    return None


def _lookup(row: Mapping[str, Any], key: str | None) -> Any:
    if key is None or key in row:
        return _ABSENT if key is None else row[key]
    head, _, rest = key.partition(".")
    return _lookup(row[head], rest) if isinstance(row.get(head), Mapping) else _ABSENT


def _require(row: Mapping[str, Any], key: str, where: str) -> Any:
    if (value := _lookup(row, key)) is _ABSENT:
        raise InputError(f"{where} has no column {key!r}, only {_columns(row)}.{suggest(key, map(str, row))}")
    return value


def _columns(row: Mapping[str, Any]) -> str:
    return ", ".join(map(repr, row)) or "an empty object"


def _check_content(content: Any, what: str) -> str | Sequence[Message]:
    if not content or (isinstance(content, str) and content.isspace()):
        raise InputError(f"{what} is empty.")
    if not isinstance(content, str | list | tuple):
        raise InputError(f"{what} must be text or a list of chat messages, but it is {content!r:.80}.")
    texts = [content] if isinstance(content, str) else [_message_text(message, what) for message in content]
    if not all(map(is_unicode, texts)):
        raise InputError(f"{what} holds half of a surrogate pair, which is not valid Unicode.")
    if not isinstance(content, str) and content[-1]["role"] == "assistant":
        raise InputError(f"{what} ends with the assistant's turn, which the model is to write. Remove that message.")
    return content


def _message_text(message: Any, what: str) -> str:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return content or ""
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            texts = [part.get("text") for part in content if part.get("type") not in IMAGE_PARTS]
            if all(isinstance(text, str) for text in texts):
                return "".join(texts)
    raise InputError(
        f"{what} holds {message!r:.80}. A message needs a 'role', and a 'content' of text and images only."
    )
