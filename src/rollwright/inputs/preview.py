"""Show one prompt as the model reads it, and what the reward will be given for it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.agents.program import Program
from rollwright.core.errors import safe_excerpt
from rollwright.core.prompts import Prompt
from rollwright.core.requests import Generation
from rollwright.core.types import Episode, Rollout
from rollwright.rewards.scorer import RewardScorer

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_REASONING, _ANSWER = "\0reasoning", "\0answer"
_RESPONSE = f"<think>{_REASONING}</think>{_ANSWER}"
_WRITTEN = {
    _RESPONSE: "<all that the model wrote>",
    _ANSWER: "<what the model wrote after its reasoning>",
    _REASONING: "<the model's reasoning>",
}
"""A made-up response goes through the reward's own calling convention, and its pieces are then named."""
_NOT_SHOWN = ("completion_ids", "trainer_state", "log_extra", "log_metric", "rollout", "rollouts")


def preview(prompt: Prompt, chat: "Chat", scorer: RewardScorer, program: Program | None) -> Iterator[str]:
    shown = replace(prompt, tools=program.schemas(prompt)) if program else prompt
    segment = chat.read(shown)
    yield f"The prompt as the model sees it ({prompt.id}, {len(segment.ids):,} tokens)"
    yield excerpt(chat.render(shown), 2000)
    yield f"  label: {_shown(prompt.label)}"

    segment = segment.extended(Generation([0], [0.0], [0], "stop"))
    reply = {"role": "assistant", "content": _RESPONSE}
    episode = Episode([[*prompt.messages, reply]], [[0] * len(prompt.messages) + [1]]) if program else None
    rollout = Rollout("0.0", (segment,), _RESPONSE, "stop", episode=episode)
    for grader in scorer.graders_of(prompt):
        yield f"  {grader.name} gets:"
        for name, value in grader.example_call(prompt, rollout).items():
            yield f"    {name} = <its {name}>" if name in _NOT_SHOWN else f"    {name} = {_shown(value)}"


def preview_demonstration(prompt: Prompt, rollout: Rollout, chat: "Chat") -> Iterator[str]:
    segment = rollout.segments[-1]
    yield f"The row as the model sees it, with what it learns in [[ ]] ({prompt.id}, {len(segment.ids):,} tokens)"
    pieces = map(chat.decode, np.split(segment.ids, np.flatnonzero(np.diff(segment.mask)) + 1))
    yield excerpt("".join(f"[[{text}]]" if index % 2 else text for index, text in enumerate(pieces)), 2000)


def excerpt(text: str, size: int) -> str:
    """Indent a text, and cut it in the middle. Both ends are kept, since a template and an answer show there."""
    return "\n".join(f"    | {line}" for line in safe_excerpt(text, size).split("\n"))


def _shown(value: Any) -> str:
    text = repr(value)
    for piece, meaning in _WRITTEN.items():
        text = text.replace(repr(piece), meaning)
    return safe_excerpt(text, 160)
