"""Give a model that thinks the room to do so, and say so at the start of a run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rollwright.chat.thinking import Thinking
from rollwright.config import Config
from rollwright.config.identity import restore_defaults
from rollwright.data.prompts import PromptSet
from rollwright.rollout.config import MAX_NEW_TOKENS, MAX_NEW_TOKENS_TO_THINK
from rollwright.runs.terminal import counted

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_KEY = "rollout.max_new_tokens"


def thinking_in(config: Config, chat: "Chat", sets: Iterable[PromptSet]) -> Thinking | None:
    """None unless the template has the model think, and the first prompt of some set lets it."""
    thinking = chat.template.thinking
    return thinking if thinking and (config.agent.is_set or any(chat.lets_think(each[0]) for each in sets)) else None


def set_default_length(config: Config, thinking: Thinking | None, earlier: Mapping[str, Any] | None) -> None:
    """Fill in the longest response if it is unset. `earlier` is the record of a run whose default is to be kept."""
    default = MAX_NEW_TOKENS_TO_THINK if thinking else MAX_NEW_TOKENS
    restore_defaults(config, {_KEY: (earlier or {}).get("defaults", {}).get(_KEY, default)})


def describe_thinking(config: Config, thinking: Thinking | None) -> Iterator[str]:
    if thinking is not None:
        limit = counted(config.rollout.max_new_tokens, "token")
        yield f"thinking the model thinks before it answers, and has {limit} for both ({_KEY})"
        yield f"         {thinking.advice}"
