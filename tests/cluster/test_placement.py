"""Which device a run gets, and how a node's cores are shared."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.remote_function import RemoteFunction

from rollwright.cluster import placement
from rollwright.cluster.config import ClusterConfig
from rollwright.cluster.placement import Place, share_cores


def test_a_nodes_cores_are_divided_among_the_gpus_that_the_run_has_there():
    pairs = [Place("a", "", (str(gpu), str(gpu + 1)), 64) for gpu in (0, 2, 4, 6)]
    bundles, slots = share_cores([*pairs, Place("b", "", ("0",), 16)])
    assert [each.threads for each in bundles] == [16] * 5
    assert [each.threads for each in slots] == [8] * 8 + [16]


@pytest.mark.parametrize(
    ("address", "nodes", "joins", "expected", "waits"),
    [
        ("head:6379", [{"CPU": 8}], True, True, True),
        ("head:6379", [{"CPU": 8}], False, False, True),
        ("head:6379", [{"CPU": 8}, {"GPU": 8}], False, True, False),  # which may be a node that has been lost
        (None, [{"CPU": 8}], False, False, False),
    ],
)
async def test_gpu_nodes_that_have_yet_to_join_are_waited_for(monkeypatch, address, nodes, joins, expected, waits):
    request, removed = SimpleNamespace(ready=lambda: asyncio.sleep(0 if joins else 60)), []
    monkeypatch.setattr(placement.ray, "nodes", lambda: [{"Resources": each} for each in nodes])
    monkeypatch.setattr(placement.ray, "cluster_resources", lambda: {"CPU": 8})
    monkeypatch.setattr(placement, "placement_group", lambda bundles: request)
    monkeypatch.setattr(placement, "remove_placement_group", removed.append)
    assert await placement._has_gpus(ClusterConfig(address=address, timeout=0.05)) == expected
    assert removed == [request] * waits


@pytest.mark.parametrize(("device", "max_calls"), [("cuda", 1), ("cpu", 0)])
async def test_a_worker_that_has_inspected_gpus_is_not_used_again(monkeypatch, device, max_calls):
    """Ray sees to that by itself only where `num_gpus` is in the decorator. A `max_calls` of 0 is no limit."""
    submitted = []

    async def submit(task, *args, **options):
        submitted.append(task._max_calls)
        return Place("a", "", ("0",), 8), True, 0

    monkeypatch.setattr(RemoteFunction, "_remote", submit)
    monkeypatch.setattr(placement.ray, "cluster_resources", lambda: {"CPU": 8, "GPU": 1})
    monkeypatch.setattr(placement, "placement_group", lambda *_: SimpleNamespace(ready=lambda: asyncio.sleep(0)))
    await placement.reserve(ClusterConfig(), 1, 1, device)
    assert submitted == [max_calls]
