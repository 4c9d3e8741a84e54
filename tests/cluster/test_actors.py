import asyncio

import pytest
from ray.exceptions import RayTaskError

from rollwright.cluster.actors import Actor
from rollwright.core.errors import RoutesLost


async def test_an_error_in_an_actor_is_raised_as_itself_with_the_actors_traceback():
    error = RayTaskError("call", "Traceback\n  its frames", RoutesLost("gone"), "actor", 1, "127.0.0.1")
    (result := asyncio.Future()).set_exception(error.as_instanceof_cause())  # as awaiting a reference gives it
    actor = Actor.__new__(Actor)
    actor.name = "engine-0"
    with pytest.raises(RoutesLost, match="gone") as raised:
        await actor._settle(result)
    assert "its frames" in str(raised.value.__cause__)
