"""Make a rollout of an agent's run: give it the policy, and judge how it ended."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollwright.agents.commands import CommandFailed
from rollwright.agents.config import AgentConfig
from rollwright.agents.endpoint import Endpoint
from rollwright.agents.framework_errors import BAD_OUTPUT, LIMITS, find_kind, stems_from
from rollwright.agents.messages import LimitReached, Refused
from rollwright.agents.policy import Policy
from rollwright.agents.program import Ending, Program
from rollwright.agents.session import Session
from rollwright.agents.tools import shortened
from rollwright.chat.dialogue import Dialogue
from rollwright.core.errors import CallFailed, RolloutError, class_names
from rollwright.core.protocols import Generate
from rollwright.core.redaction import remember, scrubbed
from rollwright.core.types import Attempt, Rollout
from rollwright.rewards.call import Call
from rollwright.rewards.on_error import ErrorScores
from rollwright.runtime.event_loop import uncancellable

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat

_ERROR_CHARS = 8000


class AgentRunner:
    """Makes each rollout by running the agent's `Program` with a new `Session`."""

    can_be_interrupted = False

    def __init__(
        self, config: AgentConfig, program: Program, chat: "Chat", *, must_reward: bool, has_grader: bool = False
    ) -> None:
        """With `must_reward` the run has nothing else to learn from. With `has_grader` it has a [reward]."""
        self._config, self._program = config, program
        remember(config.options, config.variables(), config.command)
        self._must_reward, self._has_grader = must_reward, has_grader
        self._dialogue = Dialogue(chat)
        self._endpoint = Endpoint(config) if program.uses_endpoint else None
        self._on_error = ErrorScores(config.on_error, "agent.on_error")
        self._warned: set[str] = set()
        self._open: set[asyncio.Future[None]] = set()

    async def start(self) -> None:
        if self._endpoint is not None:
            await self._endpoint.start()
        await self._program.start()

    async def counters(self) -> Mapping[str, float]:
        return {"agent/unknown_keys": self._endpoint.unknown_keys} if self._endpoint else {}

    async def aclose(self) -> None:
        if self._open:
            await uncancellable(asyncio.wait(self._open))
        try:
            await self._program.aclose()
        finally:
            if self._endpoint is not None:
                await self._endpoint.close()

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        session = Session(self._config, self._dialogue, attempt, generate, self._warned)
        closed = asyncio.get_running_loop().create_future()
        self._open.add(closed)
        try:
            ending = await self._run(session)
        except Refused as failure:
            return _failed(session.rollout(), str(failure))
        except (CallFailed, CommandFailed, LimitReached) as failure:
            raised = failure.__cause__ if isinstance(failure, CallFailed) else failure
            scored = self._blame_model(raised, session) if raised is not None and session.has_replies else None
            if scored is None:
                return _failed(session.rollout(), scrubbed(str(failure)))
            ending = scored
        finally:
            self._open.remove(closed)
            closed.set_result(None)
        if not session.has_replies:
            silent = "The agent ended without a reply from the policy, so there is nothing to train."
            return _failed(session.rollout(), str(session.limit or silent))
        return self._ended(session.rollout(), ending)

    def _blame_model(self, failure: BaseException, session: Session) -> Ending | None:
        """Return how to score a rollout whose exception is the model's doing, or None if it is a failure."""
        kinds = class_names(failure)
        if (score := self._on_error.score(kinds)) is not None:
            return Ending({"score": score, "accuracy": 0, "raised": kinds[0]})
        if kind := find_kind(failure, LIMITS):
            session.limit = LimitReached(f"The agent's framework raised {kind}.")
        if kind or (session.limit and stems_from(session.limit, failure)):
            return Ending({"score": 0.0} if self._must_reward else None)
        if kind := find_kind(failure, BAD_OUTPUT):
            return Ending({"score": 0.0, "accuracy": 0, "raised": kind})
        self._on_error.warn_if_missed(kinds)
        return None

    async def _run(self, session: Session) -> Ending:
        endpoint = self._endpoint
        with endpoint.serving(session) if endpoint else nullcontext("") as key:
            policy = Policy(session, endpoint.origin if endpoint else "", key)
            program = asyncio.create_task(self._program(session.attempt.prompt, policy, session))
            try:
                if endpoint is not None:
                    await _unless_conflict(program, endpoint.names.conflict)
                return await asyncio.shield(program)
            finally:
                program.cancel()
                session.close()  # first, or an agent that waits for a reply could not clean up
                await uncancellable(_wind_up(program, policy))

    def _ended(self, rollout: Rollout, ending: Ending) -> Rollout:
        episode = rollout.episode
        assert episode is not None
        result, reward = ending.result, None
        if isinstance(result, str):
            rollout, result = replace(rollout, response=result, starts_in_reasoning=False), None
        if result is not None:
            try:
                (reward,) = Call({}).read(result)
            except CallFailed as error:
                return _failed(rollout, f"An agent returns None, the response as text, or a reward. {error}")
            if self._has_grader and not isinstance(result, Mapping):
                raise RolloutError(
                    f"The agent returned {result!r:.80}, and beside [reward] a bare number could be its answer or a "
                    'score. Return str(answer) for [reward] to grade, or {"score": number} to add to its score.'
                )
        if reward is None and self._must_reward:
            return _failed(rollout, "The agent gave no reward, and the config names none.")
        state = {} if self._must_reward else ending.state  # only [reward] reads it
        return replace(rollout, episode=replace(episode, reward=reward, state=state))


async def _unless_conflict(program: asyncio.Task[Ending], conflict: asyncio.Future[str]) -> None:
    """Wait for the program, but stop the run as soon as the model names of any rollout are in conflict."""
    either: list[asyncio.Future[Any]] = [program, conflict]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if conflict.done():
        raise RolloutError(conflict.result())


async def _wind_up(program: asyncio.Task[Ending], policy: Policy) -> None:
    await asyncio.gather(program, return_exceptions=True)
    await policy._end()


def _failed(rollout: Rollout, error: str) -> Rollout:
    return replace(rollout, finish_reason="abort", error=shortened(error, _ERROR_CHARS))
