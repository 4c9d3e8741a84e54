import asyncio

import pytest

from rollwright.cluster import actor_pool
from tests.cluster import standins


async def test_work_goes_to_the_least_busy_actor_and_a_dead_one_is_replaced_once(tmp_path, monkeypatch):
    async def build(actor):
        built.append(actor.name)

    monkeypatch.setattr(actor_pool, "Actor", standins.Actor)
    actors, built = actor_pool.ActorPool("scorer", 2, tmp_path, build), []
    with pytest.raises(actor_pool.ActorDown):
        async with actors.least_busy() as first:
            async with actors.least_busy() as second:
                pass
            async with actors.least_busy() as again:
                assert again is second
            raise actor_pool.ActorDown
    async with actors.least_busy() as replacement, actors.least_busy() as again:
        assert replacement is not first
        assert again is second
    assert built == ["scorer-0", "scorer-1", "scorer-0"]


async def test_an_actor_that_freezes_while_it_has_work_is_killed(tmp_path, monkeypatch):
    killed = asyncio.Event()

    async def build(actor):
        actor.ping, actor.kill = asyncio.Event().wait, killed.set

    monkeypatch.setattr(actor_pool, "Actor", standins.Actor)
    monkeypatch.setattr(actor_pool, "_PING_SECONDS", 0.01)
    monkeypatch.setattr(actor_pool, "_FROZEN_SECONDS", 0.01)
    async with actor_pool.ActorPool("scorer", 1, tmp_path, build).least_busy(), asyncio.timeout(10):
        assert await killed.wait()
