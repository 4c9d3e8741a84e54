"""Have the model play an episode on an OpenEnv server, over one WebSocket session."""

import asyncio
import contextlib
import hashlib
import json
import math
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import aiohttp

from rollwright.agents.config import OPENENV_PREFIX, AgentConfig
from rollwright.agents.messages import Ask, LimitReached
from rollwright.agents.policy import Policy
from rollwright.agents.program import Ending, Program, joined
from rollwright.agents.server_tools import ServerTool, ToolFailed, problems_with
from rollwright.agents.session import Session
from rollwright.agents.tools import by_name, shortened, use_tools
from rollwright.core.errors import CallFailed, InputError
from rollwright.core.prompts import Prompt, Schemas
from rollwright.data.equality import TaskColumns
from rollwright.runtime.trace import span

Json = dict[str, Any]

_TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
"""The titles of the action schemas of environments that are played by calling tools."""
_MAX_MESSAGE_BYTES = 100 << 20
_POLL_SECONDS, _CLOSE_SECONDS = 0.02, 2.0


class StepError(Exception):
    """The environment raised on an action that fits its schema. `agent.on_error` can give that a score."""


class _InvalidAction(Exception):
    """The model wrote something that is no action."""


class _Full(Exception):
    """The server has as many sessions as it allows."""


class _Done(Exception):
    """A tool's call has ended the episode."""


class _Episode:
    """One session on the server, and the rewards that it has given."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, title: str, seconds: float) -> None:
        self._socket, self._title, self._seconds = socket, title, seconds
        self.total, self.steps, self.is_done = 0.0, 0, False
        self.last_turn_reward = 0.0
        self.metadata: Json = {}
        self._received: asyncio.Queue[aiohttp.WSMessage | None] = asyncio.Queue(1)

    async def listen(self) -> None:
        """Keep reading. aiohttp answers pings only then, and uvicorn drops a client that is silent for 40 s."""
        with contextlib.suppress(ConnectionError):
            async for message in self._socket:
                await self._received.put(message)
        await self._received.put(None)

    async def reset(self, arguments: Json) -> Json:
        observation, _ = await self.exchange("reset", arguments)
        return observation

    async def step(self, action: Json) -> Json:
        observation, reward = await self.exchange("step", action)
        self.total += reward
        self.last_turn_reward = reward
        self.steps += 1
        return observation

    async def exchange(self, kind: str, data: Json) -> tuple[Json, float]:
        """Return the observation and the reward that answer a message."""
        try:
            with span("environment", method=kind):
                async with asyncio.timeout(self._seconds):
                    with contextlib.suppress(ConnectionError):  # a server says why before it closes
                        await self._socket.send_json({"type": kind, "data": data})
                    message = await self._received.get()
        except TimeoutError:
            limit = f"{self._seconds:g} s (agent.environment_timeout)"
            raise CallFailed.overran(f"{kind} of the {self._title}", limit) from None
        if message is None or message.type not in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            raise CallFailed(f"The {self._title} closed the connection during a {kind}.")
        try:
            answer = json.loads(message.data)
            if answer["type"] == "error":
                self._raise(kind, data, answer["data"])
            return self._read(answer["data"])
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise CallFailed(
                f"The {self._title} answered a {kind} with no observation and finite reward: {message.data!r:.200}"
            ) from None

    def _read(self, result: Json) -> tuple[Json, float]:
        observation, reward, done = {**result["observation"]}, result.get("reward"), result.get("done", False)
        if not isinstance(done, bool) or not (reward is None or math.isfinite(reward)):
            raise ValueError(result)
        self.is_done, self.metadata = done, {**(observation.pop("metadata", None) or result.get("metadata") or {})}
        return observation, float(reward or 0)

    def _raise(self, kind: str, sent: Json, error: Json) -> None:
        code, problems = error.get("code"), error.get("errors") or ()
        if code == "CAPACITY_REACHED":
            raise _Full
        # The same code is given for an observation that the environment itself got wrong.
        if kind == "step" and problems and all(next(iter(each["loc"]), None) in sent for each in problems):
            raise _InvalidAction("; ".join(f"{each['loc'][0]}: {each['msg']}" for each in problems))
        said = f"{error['message']} {problems or ''}".strip()
        cause = StepError(said) if kind == "step" and code == "EXECUTION_ERROR" else None
        raise CallFailed(f"The {self._title} failed in a {kind} ({code}): {said:.1000}") from cause


class OpenEnvProgram(Program):
    uses_endpoint = False
    may_reward = True
    own_code = ()
    task_columns = TaskColumns(("reset",))

    def __init__(self, config: AgentConfig) -> None:
        self._config, self._url = config, str(config.environment).removeprefix(OPENENV_PREFIX).rstrip("/")
        self._title = f"OpenEnv server at {self._url}"
        self._action: Json = {}
        self._tools: list[Json] = []
        self._queue = asyncio.Lock()

    async def inspect(self) -> None:
        """Ask the server what its actions are."""
        timeout = aiohttp.ClientTimeout(total=self._config.environment_timeout)
        try:
            async with aiohttp.request("GET", f"{self._url}/schema", timeout=timeout, raise_for_status=True) as answer:
                schema = {**(await answer.json())["action"]}
            self._action = _without_noise(schema | {"properties": {**schema.get("properties", {})}})
            if schema.get("title") in _TOOL_ACTIONS:
                async with self._episode("step", {"type": "list_tools"}) as (_, listed):
                    self._tools = listed["tools"]
            names = [tool.name for tool in self._server_tools(None)]
        except (aiohttp.ClientError, TimeoutError, CallFailed, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"The {self._title} does not say what its actions are. Is it running? {type(error).__name__}: {error}"
            ) from None
        self.description = f"the {self._title}" + (f" with {', '.join(names)}" if names else "")
        self.fingerprint = hashlib.sha256(json.dumps([self._action, self._tools]).encode()).hexdigest()[:12]

    def check(self, prompt: Prompt) -> None:
        if not isinstance(arguments := prompt.columns.get("reset") or {}, Mapping):
            raise InputError(f'{prompt.id} has the reset {arguments!r:.80}. It must be an object, like {{"seed": 1}}.')

    def schemas(self, prompt: Prompt) -> Schemas:
        return [tool.schema for tool in self._server_tools(None)]

    async def __call__(self, prompt: Prompt, policy: Policy, session: Session) -> Ending:
        given = {name: value for name, value in (prompt.columns.get("reset") or {}).items() if value is not None}
        messages = prompt.messages
        prompt_messages = len(messages)
        async with self._episode("reset", self._config.options | given) as (episode, observation):
            if episode.is_done:
                raise CallFailed(f"The {self._title} ended the episode at its reset.")
            shown = [self._shown(observation)] if observation else []
            if not self._tools:
                shown.append(_how_to_act(self._action))
            messages[-1]["content"] = joined(messages[-1]["content"], "".join(f"\n\n{each}" for each in shown))
            try:
                if self._tools:
                    with contextlib.suppress(_Done):
                        await use_tools(session, messages, by_name(self._server_tools(episode)))
                else:
                    await self._take_turns(session, messages, episode)
            except LimitReached:
                if not session.has_replies:
                    raise
        turns = sum(each["role"] == "assistant" for each in messages[prompt_messages:])
        return Ending(self._reward(episode, turns, session.counts["malformed_calls"]))

    def _reward(self, episode: _Episode, turns: int, invalid_actions: int) -> dict[str, float]:
        """Return the score, which is the environment's rewards plus the penalties, and the parts to log."""
        penalty = invalid_actions * self._invalid_reward
        if not self._tools and not episode.is_done:  # or using up the tokens would dodge the later turns' charges
            penalty += (self._config.max_turns - turns) * min(episode.last_turn_reward, 0.0)
        parts = {f"metadata/{name}": each for name, each in episode.metadata.items() if isinstance(each, int | float)}
        parts |= {"environment": episode.total, "steps": episode.steps, "done": float(episode.is_done)}
        return parts | {"score": episode.total + penalty}

    @property
    def _invalid_reward(self) -> float:
        """Nonsense must not be a way to dodge a step's charge. With tools, a charge would favour calling none."""
        if self._config.invalid_action_reward is not None:
            return self._config.invalid_action_reward
        return 0.0 if self._tools else -1.0

    async def _take_turns(self, session: Session, messages: list[Any], episode: _Episode) -> None:
        while not episode.is_done:
            reply = await session.chat(Ask(messages))
            try:
                shown = self._shown(await episode.step(_read_action(reply.content, self._action)))
            except _InvalidAction as problem:
                session.counts["malformed_calls"] += 1
                episode.last_turn_reward = self._invalid_reward
                shown = shortened(f"That is no action: {problem}", self._config.max_result_chars)
            messages += [reply.message, {"role": "user", "content": shown}]

    def _server_tools(self, episode: _Episode | None) -> list[ServerTool]:
        return [
            ServerTool(
                each["name"], each["description"], each["input_schema"], partial(_call_tool, episode, each["name"])
            )
            for each in self._tools
        ]

    def _shown(self, observation: Json) -> str:
        return shortened(json.dumps(observation, ensure_ascii=False), self._config.max_result_chars)

    @contextlib.asynccontextmanager
    async def _episode(self, kind: str, data: Json) -> AsyncIterator[tuple[_Episode, Json]]:
        """Open a session, and yield it with the answer to its first message. At a full server, wait in line."""
        seconds = self._config.environment_timeout
        async with contextlib.AsyncExitStack() as cleanup:
            opened = await self._try_to_open(cleanup, kind, data)
            if opened is None:
                async with self._queue:
                    deadline = asyncio.get_running_loop().time() + seconds
                    while (opened := await self._try_to_open(cleanup, kind, data)) is None:
                        if asyncio.get_running_loop().time() > deadline:
                            raise CallFailed(
                                f"The {self._title} had no free session for {seconds:g} s (agent.environment_timeout)."
                            )
                        await asyncio.sleep(_POLL_SECONDS)
            yield opened

    async def _try_to_open(
        self, cleanup: contextlib.AsyncExitStack, kind: str, data: Json
    ) -> tuple[_Episode, Json] | None:
        seconds = self._config.environment_timeout
        async with contextlib.AsyncExitStack() as attempt:
            http = await attempt.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds)))
            try:
                socket = await http.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise CallFailed(f"The {self._title} cannot be reached. {type(error).__name__}: {error}") from None
            attempt.push_async_callback(_close, socket)
            episode = _Episode(socket, self._title, seconds)
            attempt.callback(asyncio.create_task(episode.listen()).cancel)
            try:
                observation, _ = await episode.exchange(kind, data)
            except _Full:
                return None
            cleanup.push_async_exit(attempt.pop_all())
            return episode, observation


async def _close(socket: aiohttp.ClientWebSocketResponse) -> None:
    with contextlib.suppress(ConnectionError, TimeoutError):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await socket.send_json({"type": "close"})
            await socket.close()


async def _call_tool(episode: _Episode | None, name: str, arguments: Json) -> object:
    assert episode is not None
    observation = await episode.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
    if episode.is_done:
        raise _Done
    if error := observation.get("error"):
        raise ToolFailed(error.get("message", error) if isinstance(error, dict) else error)
    result = observation.get("result", observation)
    return result["content"] if isinstance(result, dict) and result.get("content") else result


def _without_noise(schema: Any, *, is_top: bool = True) -> Any:
    """Drop the titles, which cost tokens in every rollout, and `metadata`, which is not for the model to fill."""
    if isinstance(schema, list):
        return [_without_noise(each, is_top=False) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: each for key, each in schema.items() if key != "title" or not isinstance(each, str)}
    if is_top:
        kept["properties"] = {name: each for name, each in kept.get("properties", {}).items() if name != "metadata"}
    return {key: _without_noise(each, is_top=False) for key, each in kept.items()}


def _only_field(schema: Json) -> str | None:
    names = schema.get("required") or list(schema["properties"])
    return names[0] if len(names) == 1 else None


def _how_to_act(schema: Json) -> str:
    if len(schema["properties"]) != 1:
        return f"Reply with your action alone, as a JSON object of this schema: {json.dumps(schema)}"
    ((name, field),) = schema["properties"].items()
    definitions = dict(schema.get("$defs", {}))
    if len(definitions) == 1 and "$ref" in field:
        field = definitions.popitem()[1] | {key: each for key, each in field.items() if key != "$ref"}
    return f"Reply with your {name} alone: {json.dumps(field | ({'$defs': definitions} if definitions else {}))}"


def _read_action(text: str, schema: Json) -> Json:
    """An action is a JSON object, perhaps in a code fence, or the bare value of the one field that it must have."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2].removesuffix("```").strip()
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        value = text
    if isinstance(value, dict):
        readings = [value]
    elif (name := _only_field(schema)) is not None:
        readings = [{name: value}, {name: text}]  # 42 may be meant as text
    else:
        raise _InvalidAction("it must be a JSON object")
    for action in readings:
        if not problems_with(action, schema):
            return action
    raise _InvalidAction(problems_with(readings[0], schema))
