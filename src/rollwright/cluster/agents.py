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
from rollwright.cluster.actors import Actor
from rollwright.errors import RunError
from rollwright.lanes import to_its_end
from rollwright.models.config import ModelConfig
from rollwright.models.loading import load_chat
from rollwright.protocols import Generate
from rollwright.types import Attempt, Generation, Request, Rollout


class _AgentsDown(RunError):
    pass


@dataclass(frozen=True)
class AgentPlan:
    config: AgentConfig
    model: ModelConfig
    raw: bool
    now: datetime
    must_reward: bool
    search_path: list[str] = field(default_factory=lambda: list(sys.path))


class SpreadAgents:
    """An actor that dies fails the rollouts that it had, which are then tried again, and is replaced."""

    can_be_interrupted = False

    def __init__(self, plan: AgentPlan, count: int, logs: Path) -> None:
        self._plan, self._logs = plan, logs
        self._actors: list[asyncio.Task[Actor] | None] = [None] * count
        self._loads, self._numbers = [0] * count, itertools.count()
        self._endings: set[asyncio.Task[None]] = set()
        self._counted: Counter[str] = Counter()

    async def start(self) -> None:
        await asyncio.gather(*map(self._actor, range(len(self._actors))))

    async def counters(self) -> Mapping[str, float]:
        return dict(self._counted)

    async def aclose(self) -> None:
        if self._endings:
            await to_its_end(asyncio.wait(self._endings))

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        index, number = self._loads.index(min(self._loads)), next(self._numbers)
        starting, actor, answering = self._actor(index), None, set[asyncio.Task[None]]()
        self._loads[index] += 1
        try:
            await (actor := await asyncio.shield(starting)).call("begin", number, attempt)
            while isinstance(news := await actor.call("news", number), Request):
                answering.add(answer := asyncio.create_task(_answer(actor, number, news, generate)))
                answer.add_done_callback(answering.discard)
            rollout: Rollout = news
            return rollout
        except _AgentsDown as error:
            if self._actors[index] is starting:
                self._actors[index] = None
            return Rollout(attempt.id, (), "", "abort", error=str(error))
        finally:
            for answer in answering:
                answer.cancel()
            if actor is not None:
                self._endings.add(ending := asyncio.create_task(self._end(actor, number)))
                ending.add_done_callback(self._endings.discard)
                await to_its_end(asyncio.wait([ending]))
            self._loads[index] -= 1

    def _actor(self, index: int) -> asyncio.Task[Actor]:
        async def start() -> Actor:
            actor = Actor(f"agents-{index}", None, self._logs, _AgentsDown)
            await actor.build(_Served, self._plan)
            await actor.call("start")
            return actor

        starting = self._actors[index] = self._actors[index] or asyncio.create_task(start())
        return starting

    async def _end(self, actor: Actor, number: int) -> None:
        """An actor that does not manage even this is stuck, as in a tool that never lets go of the interpreter."""
        try:
            async with asyncio.timeout(2 * self._plan.config.environment_timeout + 60):
                self._counted.update(await actor.call("end", number))
        except TimeoutError:
            actor.kill()
        except _AgentsDown:
            pass


async def _answer(actor: Actor, number: int, request: Request, generate: Generate) -> None:
    answer: Generation | str
    try:
        answer = await generate(request)
    except Exception as error:
        answer = str(error)
    with contextlib.suppress(_AgentsDown):
        await actor.call("answer", number, request.id, answer)


class _Running:
    def __init__(self, runner: AgentRunner, attempt: Attempt) -> None:
        self.news: asyncio.Queue[Request | None] = asyncio.Queue()
        self.waiting: dict[str, asyncio.Future[Generation | str]] = {}
        self.task = asyncio.create_task(runner(attempt, self._generate))
        self.task.add_done_callback(lambda _: self.news.put_nowait(None))

    async def _generate(self, request: Request) -> Generation:
        waiting = self.waiting[request.id] = asyncio.Future[Generation | str]()
        self.news.put_nowait(request)
        if isinstance(answer := await waiting, str):
            raise ConnectionAbortedError(answer)
        return answer


class _Served:
    """In the actor."""

    _runner: AgentRunner

    def __init__(self, plan: AgentPlan) -> None:
        sys.path += [folder for folder in plan.search_path if folder not in sys.path]
        self._plan, self._running, self._reported = plan, dict[int, _Running](), dict[str, float]()

    async def start(self) -> None:
        plan = self._plan
        chat = replace(load_chat(plan.model, raw=plan.raw, defers_pixels=True), now=plan.now)
        self._runner = AgentRunner(plan.config, await load_program(plan.config), chat, must_reward=plan.must_reward)
        await self._runner.start()

    async def begin(self, number: int, attempt: Attempt) -> None:
        self._running[number] = _Running(self._runner, attempt)

    async def news(self, number: int) -> Request | Rollout:
        running = self._running[number]
        return await running.news.get() or running.task.result()

    async def answer(self, number: int, request_id: str, answer: Generation | str) -> None:
        if (running := self._running.get(number)) and not (waiting := running.waiting.pop(request_id)).done():
            waiting.set_result(answer)

    async def end(self, number: int) -> dict[str, float]:
        """Returns what the counters have gained."""
        if running := self._running.pop(number, None):
            running.task.cancel()
            await asyncio.wait([running.task])
        before, self._reported = self._reported, dict(await self._runner.counters())
        return {name: count - before.get(name, 0) for name, count in self._reported.items()}
