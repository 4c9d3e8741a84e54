import pytest

from rollwright.cluster import spread
from tests.cluster import standins


async def test_work_goes_to_the_least_busy_actor_and_a_dead_one_is_replaced_once(tmp_path, monkeypatch):
    async def build(actor):
        built.append(actor.name)

    monkeypatch.setattr(spread, "Actor", standins.Actor)
    actors, built = spread.Spread("scorer", 2, tmp_path, build), []
    with pytest.raises(spread.ActorDown):
        async with actors.least_busy() as first:
            async with actors.least_busy() as second:
                pass
            async with actors.least_busy() as again:
                assert again is second
            raise spread.ActorDown
    async with actors.least_busy() as replacement, actors.least_busy() as again:
        assert replacement is not first
        assert again is second
    assert built == ["scorer-0", "scorer-1", "scorer-0"]
