"""Load the run's agent, and see that the config and the model can serve it."""

from typing import TYPE_CHECKING

from rollwright.agents.programs import Program, load_program
from rollwright.agents.session import UNKNOWN_FORMAT
from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.core.types import Prompt
from rollwright.runtime.event_loop import run_blocking

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat


def read_program(config: Config) -> Program | None:
    if not config.agent.is_set:
        return None
    program = run_blocking(load_program(config.agent))
    if must_reward(config) and not program.may_reward:
        raise InputError(
            "reward.name is not set, and the environment has no method get_reward. One of them must score."
        )
    if config.agent.max_open == 1 and evaluates_in_a_pause(config):
        raise InputError(
            "agent.max_open must be at least 2 here: a rollout that is held over stays open during an evaluation."
        )
    return program


def require_fit(program: Program, chat: "Chat", prompt: Prompt) -> None:
    if not (tools := program.schemas(prompt)):
        return
    size = len(chat.encode(chat.render_messages(prompt.messages, tools)))
    if chat.tool_use.format is None:
        raise InputError(UNKNOWN_FORMAT)
    if chat.context is not None and size >= chat.context:
        raise InputError(
            f"With its tools, the prompt at {prompt.id} has {size:,} tokens, and the model's context {chat.context:,}."
        )


def has_grader(config: Config) -> bool:
    return bool(config.reward.is_set or config.reward.by_source)


def must_reward(config: Config) -> bool:
    return not (has_grader(config) or config.algorithm.teacher)


def evaluates_in_a_pause(config: Config) -> bool:
    evaluates = config.eval.data is not None or config.eval.holdout is not None or bool(config.eval.sets)
    return evaluates and bool(config.rollout.oversample or config.overlaps)
