"""Run agents in actors that are spread over the cluster. Their requests for tokens come back to the driver's engine."""

import asyncio
import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from rollwright.agents.config import AgentConfig
from rollwright.agents.programs import load_program
from rollwright.agents.runner import AgentRunner
from rollwright.chat.loading import load_chat
from rollwright.cluster.actor_pool import ActorDown, ActorPool
from rollwright.cluster.actors import Actor
from rollwright.core.errors import InputError
from rollwright.core.protocols import Generate
from rollwright.core.requests import Generation, Request
from rollwright.core.types import Attempt, Rollout
from rollwright.models.config import ModelConfig
from rollwright.runtime.event_loop import start_task, uncancellable


@dataclass(frozen=True)
class AgentPlan:
    config: AgentConfig
    model: ModelConfig
    raw: bool
    now: datetime
    context: int | None
    must_reward: bool
    has_grader: bool
    search_path: list[str] = field(default_factory=lambda: list(sys.path))


class SpreadAgents:
    """An actor that dies fails the rollouts that it had, which are then tried again, and is replaced."""

    can_be_interrupted = False

    def __init__(self, plan: AgentPlan, count: int, logs: Path) -> None:
        self._plan, self._actors = plan, ActorPool("agents", count, logs, self._build)
        self._numbers = itertools.count()
        self._endings: set[asyncio.Task[None]] = set()
        self._counted: Counter[str] = Counter()

    async def start(self) -> None:
        await self._actors.start()

    async def counters(self) -> Mapping[str, float]:
        return dict(self._counted)

    async def aclose(self) -> None:
        if self._endings:
            await uncancellable(asyncio.wait(self._endings))

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        try:
            async with self._actors.least_busy() as actor:
                return await self._run_on(actor, attempt, generate)
        except ActorDown as error:
            return Rollout(attempt.id, (), "", "abort", error=str(error))

    async def _build(self, actor: Actor) -> None:
        await actor.build(_AgentHost, self._plan)
        await actor.call("start")

    async def _run_on(self, actor: Actor, attempt: Attempt, generate: Generate) -> Rollout:
        number, answering = next(self._numbers), set[asyncio.Task[None]]()
        try:
            await actor.call("begin", number, attempt)
            while isinstance(event := await actor.call("next_event", number), Request):
                start_task(answering, _answer(actor, number, event, generate))
            rollout: Rollout = event
            return rollout
        finally:
            for answer in answering:
                answer.cancel()
            ending = start_task(self._endings, self._end(actor, number))
            await uncancellable(asyncio.wait([ending]))

    async def _end(self, actor: Actor, number: int) -> None:
        """An actor that does not manage even this is stuck, as in a tool that never lets go of the interpreter."""
        try:
            async with asyncio.timeout(2 * self._plan.config.environment_timeout + 60):
                self._counted.update(await actor.call("end", number))
        except TimeoutError:
            actor.kill()
        except ActorDown:
            pass


async def _answer(actor: Actor, number: int, request: Request, generate: Generate) -> None:
    answer: Generation | Exception
    try:
        answer = await generate(request)
    except Exception as error:  # made anew, since not every exception can be pickled
        answer = (InputError if isinstance(error, InputError) else ConnectionAbortedError)(str(error))
    with contextlib.suppress(ActorDown):
        await actor.call("answer", number, request.id, answer)


class _Running:
    def __init__(self, runner: AgentRunner, attempt: Attempt) -> None:
        self.requests: asyncio.Queue[Request | None] = asyncio.Queue()
        self.waiting: dict[str, asyncio.Future[Generation | Exception]] = {}
        self.task = asyncio.create_task(runner(attempt, self._generate))
        self.task.add_done_callback(lambda _: self.requests.put_nowait(None))

    async def _generate(self, request: Request) -> Generation:
        waiting = self.waiting[request.id] = asyncio.Future[Generation | Exception]()
        self.requests.put_nowait(replace(request, on_tokens=None))  # a callable cannot reach the driver
        if isinstance(answer := await waiting, Exception):
            raise answer
        return answer


class _AgentHost:
    """The object that an actor holds. The driver polls it for each rollout's requests and for its end."""

    _runner: AgentRunner

    def __init__(self, plan: AgentPlan) -> None:
        sys.path += [folder for folder in plan.search_path if folder not in sys.path]
        self._plan, self._running, self._reported = plan, dict[int, _Running](), dict[str, float]()

    async def start(self) -> None:
        plan = self._plan
        chat = replace(load_chat(plan.model, raw=plan.raw, defers_pixels=True), now=plan.now, context=plan.context)
        program = await load_program(plan.config)
        self._runner = AgentRunner(plan.config, program, chat, must_reward=plan.must_reward, has_grader=plan.has_grader)
        await self._runner.start()

    async def begin(self, number: int, attempt: Attempt) -> None:
        self._running[number] = _Running(self._runner, attempt)

    async def next_event(self, number: int) -> Request | Rollout:
        running = self._running[number]
        return await running.requests.get() or running.task.result()

    async def answer(self, number: int, request_id: str, answer: Generation | Exception) -> None:
        if (running := self._running.get(number)) and not (waiting := running.waiting.pop(request_id)).done():
            waiting.set_result(answer)

    async def end(self, number: int) -> dict[str, float]:
        """Cancel the rollout if it still runs, and return what the counters have gained."""
        if running := self._running.pop(number, None):
            running.task.cancel()
            await asyncio.wait([running.task])
        before, self._reported = self._reported, dict(await self._runner.counters())
        return {name: count - before.get(name, 0) for name, count in self._reported.items()}
