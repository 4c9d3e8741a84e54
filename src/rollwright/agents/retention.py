"""What is kept of an agent's rollout. Its reward sees all of it, and files get no secret and nothing huge."""

from dataclasses import replace

from rollwright.agents.tools import shortened
from rollwright.core.types import Rollout

_RESPONSE_CHARS = 20_000
_CHARS_PER_TOKEN = 32
"""Far more than text has, so that what the model itself wrote is kept whole."""


def as_kept(rollout: Rollout) -> Rollout:
    """Drop what only the reward needed: the environment's attributes, and the middle of a huge returned text."""
    if rollout.episode is None:
        return rollout
    response = shortened(rollout.response, _response_limit(rollout))
    return replace(rollout, response=response, episode=replace(rollout.episode, state={}))


def as_saved(rollout: Rollout | None) -> Rollout | None:
    """Return None for a rollout whose reward still needs what `as_kept` drops. A resume begins it again."""
    if rollout is None or rollout.episode is None:
        return rollout
    if rollout.reward is not None or rollout.error is not None:
        return rollout
    is_storable = not rollout.episode.state and len(rollout.response) <= _response_limit(rollout)
    return rollout if is_storable else None


def _response_limit(rollout: Rollout) -> int:
    return max(_RESPONSE_CHARS, _CHARS_PER_TOKEN * rollout.length)
