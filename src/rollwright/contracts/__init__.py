"""Checks to run on your own plugins, as in a test. docs/reference/plugins.md says what each holds a plugin to.

Each takes a plugin as the config does, and raises `InputError` with what is wrong.
"""

from rollwright.contracts.agents import check_agent
from rollwright.contracts.engines import check_engine
from rollwright.contracts.functions import (
    check_advantage,
    check_callback,
    check_data,
    check_filter,
    check_loss,
    check_reward,
)

__all__ = [
    "check_advantage",
    "check_agent",
    "check_callback",
    "check_data",
    "check_engine",
    "check_filter",
    "check_loss",
    "check_reward",
]
