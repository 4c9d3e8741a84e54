"""Choose the run's agent, see that the model can serve it, and start it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rollwright.agents.programs import Program, load_program
from rollwright.agents.runner import AgentRunner
from rollwright.agents.session import UNKNOWN_FORMAT
from rollwright.agents.single_turn import SingleTurn
from rollwright.config import Config
from rollwright.core.errors import InputError
from rollwright.core.protocols import Agent, AgentService
from rollwright.core.types import Prompt
from rollwright.runtime.event_loop import run_blocking

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat


async def _no_counters() -> Mapping[str, float]:
    return {}


@dataclass(frozen=True)
class Agents:
    agent: Agent
    training_caps: Sequence[asyncio.Semaphore] = ()
    evaluation_caps: Sequence[asyncio.Semaphore] = ()
    counters: Callable[[], Awaitable[Mapping[str, float]]] = _no_counters


def read_program(config: Config) -> Program | None:
    if not config.agent.is_set:
        return None
    program = run_blocking(load_program(config.agent))
    if _must_reward(config) and not program.may_reward:
        raise InputError(
            "reward.name is not set, and the environment has no method get_reward. One of them must score."
        )
    if config.agent.max_open == 1 and _evaluates_in_a_pause(config):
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


async def start_agents(
    config: Config, program: Program | None, chat: "Chat", cleanup: AsyncExitStack, cluster_logs: Path | None = None
) -> Agents:
    """Without `cluster_logs` they run in this process, whatever [cluster] says."""
    if program is None:
        return Agents(SingleTurn(chat))
    runner: AgentService
    if cluster_logs is not None and config.cluster.agents:
        from rollwright.cluster.agents import AgentPlan, SpreadAgents  # imports Ray

        # The variables that agent.env passes on are this process's, which another node does not have.
        settings = config.agent.model_copy(update={"env": config.agent.variables()})
        plan = AgentPlan(settings, config.model, chat.raw, chat.now, _must_reward(config), _has_grader(config))
        runner = SpreadAgents(plan, config.cluster.agents, cluster_logs)
    else:
        runner = AgentRunner(
            config.agent, program, chat, must_reward=_must_reward(config), has_grader=_has_grader(config)
        )
    cleanup.push_async_callback(runner.aclose)
    await runner.start()
    places = asyncio.Semaphore(most := config.agent.max_open)
    # Rollouts that wait for the next step hold their places, so some are kept free for an evaluation.
    spared = max(1, most // 4) if _evaluates_in_a_pause(config) else 0
    return Agents(runner, (asyncio.Semaphore(most - spared), places), (places,), runner.counters)


def _has_grader(config: Config) -> bool:
    return bool(config.reward.is_set or config.reward.by_source)


def _must_reward(config: Config) -> bool:
    return not (_has_grader(config) or config.algorithm.teacher)


def _evaluates_in_a_pause(config: Config) -> bool:
    evaluates = config.eval.data is not None or config.eval.holdout is not None or bool(config.eval.sets)
    return evaluates and bool(config.rollout.oversample or config.overlaps)
