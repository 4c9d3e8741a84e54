"""What happens between a run's failure on a cluster and its next start."""

import asyncio
import os
import signal

import pytest

import rollwright
from rollwright import InputError, RunError, training
from rollwright.core.errors import NodeLost


@pytest.fixture
def lose_a_node_and_then(monkeypatch):
    def arrange(second_start):
        async def first_start(inputs, folder, terminal, stop):
            monkeypatch.setattr(training, "_train", second_start)
            await stop.unless_requested(asyncio.sleep(0))
            raise NodeLost("A node is lost.")

        monkeypatch.setattr(training, "_train", first_start)

    return arrange


def test_too_few_nodes_for_a_restart_are_a_failed_run_and_not_bad_input(run_settings, lose_a_node_and_then):
    async def start(*_):
        raise InputError("The run needs 2 GPUs.")

    lose_a_node_and_then(start)
    with pytest.raises(RunError, match=r"needs 2 GPUs.\n.*the same command"):
        rollwright.train(run_settings)


def test_a_signal_ends_the_wait_for_other_nodes(run_settings, lose_a_node_and_then):
    async def start(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(20)
        pytest.fail("it waited on")

    lose_a_node_and_then(start)
    with pytest.raises(KeyboardInterrupt, match="the same command"):
        rollwright.train(run_settings)
