"""OpenEnv's protocol, against a stand-in that can be made to go wrong. `make environments` has the real server."""

import asyncio
import contextlib
import json
import threading

import pytest
from aiohttp import web

import rollwright
from rollwright.contracts.agents import scripted
from rollwright.core.errors import InputError, RolloutError
from tests.agents.rig import chat_of
from tests.conftest import rows_of
from tests.environments.rig import player, tiny_run

ACTION = {"title": "Move", "properties": {"metadata": {}, "move": {"type": "string"}}, "required": ["move"]}
FAULTS = {
    "prose": ("Hello!", "no observation"),
    "list": ("[1]", "no observation"),
    "nan": ('{"type": "observation", "data": {"observation": {}, "reward": NaN}}', "finite reward"),
    "text": ('{"type": "observation", "data": {"observation": {}, "reward": "1"}}', "finite reward"),
    "raise": ('{"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "no board"}}', "no board"),
    "own": (
        '{"type": "error", "data": {"code": "VALIDATION_ERROR", "message": "", "errors": [{"loc": ["left"]}]}}',
        "VALIDATION_ERROR",
    ),
    "die": (None, "closed the connection"),
    "hang": (None, "agent.environment_timeout"),
}


class StandIn:
    """Each move earns its length, and the second ends the episode. A move that names a fault causes it."""

    def __init__(self, places=100, ping_seconds=None):
        self.ping_seconds = ping_seconds
        self.places, self.sessions, self.opened, self.resets = places, 0, 0, []
        self.fault_of = lambda move, session: move
        self.reward_of = len

    async def schema(self, request):
        return web.json_response({"action": ACTION})

    async def session(self, request):
        socket = web.WebSocketResponse(heartbeat=self.ping_seconds)
        await socket.prepare(request)
        if self.sessions == self.places:
            await socket.send_json({"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "full"}})
            return socket
        self.sessions, self.opened = self.sessions + 1, self.opened + 1
        try:
            await self._play(request, socket, self.opened)
        finally:
            self.sessions -= 1
        return socket

    async def _play(self, request, socket, number):
        self.resets.append((await socket.receive_json())["data"])
        await socket.send_json({"type": "observation", "data": {"observation": {"left": 2}}})
        for left in 1, 0:
            if (message := await socket.receive_json())["type"] == "close":
                return
            move = message["data"]["move"]
            fault = self.fault_of(move, number)
            if fault == "die":
                request.transport.abort()
            elif fault == "hang":
                await socket.receive(timeout=30)
            elif fault in FAULTS:
                await socket.send_str(FAULTS[fault][0])
            else:
                seen = {"left": left, "metadata": {"style": 0.5, "note": "text"}}
                result = {"observation": seen, "reward": self.reward_of(move), "done": not left}
                await socket.send_json({"type": "observation", "data": result})


@contextlib.contextmanager
def serving(stand_in):
    loop, app = asyncio.new_event_loop(), web.Application()
    app.add_routes([web.get("/schema", stand_in.schema), web.get("/ws", stand_in.session)])
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=True)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(30)

    try:
        run(runner.setup())
        run(web.TCPSite(runner, "127.0.0.1", 0).start())
        yield f"openenv:http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def test_the_steps_rewards_are_summed_and_what_is_no_action_is_the_models_fault():
    with serving(stand_in := StandIn()) as url:
        async with player(environment=url, options={"level": 3}, invalid_action_reward=-0.25) as play:
            rollout = await play(["123", '{"mov": "a"}', '```json\n{"move": "ab"}\n```'])
    reward = rollout.episode.reward
    assert reward.score == 3 + 2 - 0.25
    assert reward.parts == {"environment": 5, "steps": 2, "done": 1, "metadata/style": 0.5}
    first, second, third = (each["content"] for each in rollout.episode.conversations[0] if each["role"] == "user")
    assert first == 'What is 2 + 3?\n\n{"left": 2}\n\nReply with your move alone: {"type": "string"}'
    assert json.loads(second) == {"left": 1} and "'move' is a required property" in third
    assert stand_in.resets == [{"level": 3}] and len(rollout.segments) == 1


async def test_by_default_nonsense_costs_more_than_a_move():
    with serving(stand_in := StandIn()) as url:
        stand_in.reward_of = lambda move: -0.125
        async with player(environment=url, max_turns=2) as play:
            moved, nonsense = await play(["a"]), await play(["{}"])
    assert (moved.episode.reward.score, nonsense.episode.reward.score) == (-0.25, -2)


@pytest.mark.parametrize(("move_reward", "score"), [(-0.125, -0.5), (1, 1)])
async def test_using_up_the_tokens_does_not_dodge_the_charges_of_later_turns(move_reward, score):
    with serving(stand_in := StandIn()) as url:
        stand_in.reward_of = lambda move: move_reward
        async with player(environment=url, max_turns=4) as play:
            rollout = await play(["x " * 10_000])
    assert rollout.episode.counts["turns"] == 1 and rollout.episode.reward.score == score


async def test_an_episode_that_is_cut_short_keeps_what_it_has_earned():
    with serving(StandIn()) as url:
        async with player(environment=url, max_turns=1) as play:
            rollout = await play(["abc"])
    assert (rollout.finish_reason, rollout.episode.reward.score, rollout.episode.reward.parts["done"]) == (
        "length",
        3,
        0,
    )


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_of_the_server_is_a_failure_and_never_a_score(fault):
    with serving(stand_in := StandIn()) as url:
        async with player(environment=url, environment_timeout=1) as play:
            failed, fine = await play(["a", fault]), await play(["a"])
    assert FAULTS[fault][1] in failed.error and failed.episode.reward is None
    assert fine.episode.reward.score == 2 and stand_in.sessions == 0


async def test_the_servers_pings_are_answered_while_the_model_has_the_turn():
    async def slowly(request):
        await asyncio.sleep(2)
        return await scripted(chat_of(), ["a"])(request)

    with serving(StandIn(ping_seconds=1)) as url:
        async with player(environment=url, max_turns=1) as play:
            rollout = await play(slowly)
    assert rollout.error is None and rollout.episode.reward.score == 1


async def test_a_schema_that_makes_no_sense_is_a_failure(monkeypatch):
    monkeypatch.setitem(ACTION, "properties", {"move": {"type": "banana"}})
    with serving(StandIn()) as url:
        async with player(environment=url) as play:
            assert "schema cannot be applied" in (await play(["a"])).error


async def test_an_exception_in_a_step_can_be_given_a_score():
    with serving(StandIn()) as url:
        async with player(environment=url, on_error={"StepError": -1}) as play:
            assert (await play(["raise"])).episode.reward.score == -1


async def test_rollouts_wait_for_a_full_server_but_not_for_ever():
    with serving(stand_in := StandIn(places=1)) as url:
        async with player(environment=url, environment_timeout=2) as play:
            rollouts = await asyncio.gather(*(play(["a"]) for _ in range(6)))
            assert [each.episode.reward.score for each in rollouts] == [2] * 6
            stand_in.places = 0
            assert "no free session for 2 s" in (await play(["a"])).error


async def test_a_server_that_is_not_there_is_refused_at_the_start():
    with serving(StandIn()) as url:
        pass
    with pytest.raises(InputError, match="Is it running"):
        async with player(environment=url):
            pass


def test_a_run_counts_its_lost_rollouts_and_stops_with_the_cause_once_all_are_lost(tmp_path):
    stand_in, settings = StandIn(), tiny_run(tmp_path)
    settings["rollout"] |= {"retries": 0, "prompts_per_step": 4}
    rows = [{"prompt": "Go.", "reset": {"seed": seed}} for seed in range(4)]
    stand_in.fault_of = lambda move, session: {1: "die", 2: "prose"}.get(session)
    with serving(stand_in) as url:
        rollwright.train(**settings, data=rows, agent={"environment": url, "max_turn_tokens": 2})
    steps = rows_of(tmp_path / "run/metrics.jsonl")
    assert [step["reward/failures"] for step in steps] == [2, 0]
    assert sorted(each["seed"] for each in stand_in.resets) == sorted([0, 1, 2, 3] * 8)

    stand_in.fault_of = lambda move, session: "die"
    with serving(stand_in) as moved, pytest.raises(RolloutError, match="closed the connection"):
        rollwright.train(**settings | {"steps": 3}, data=rows, agent={"environment": moved, "max_turn_tokens": 2})
    assert stand_in.sessions == 0
