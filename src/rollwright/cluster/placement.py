"""Reserve the run's GPUs, and say which process gets which."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollwright.cluster.config import ClusterConfig
from rollwright.core.errors import EngineDown, InputError, NodeLost, RolloutError
from rollwright.runtime.cpu import has_fast_bfloat16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    """The address at which other nodes reach it."""
    gpus: tuple[str, ...]
    """Its entries of CUDA_VISIBLE_DEVICES. Without GPUs, each is empty and a CPU stands for it."""
    threads: int


@dataclass(frozen=True)
class Placement:
    learners: list[Place]
    engines: list[Place]
    device: str
    has_bfloat16: bool
    memory: int | None
    """The bytes of the smallest GPU, or None on CPUs."""


async def reserve(config: ClusterConfig, engines: int, engine_gpus: int, device: str) -> Placement:
    """An engine's GPUs are on one node, and a colocated learner takes those first. It all ends with the connection."""
    on_gpus = await _has_gpus(config) if device == "auto" else device == "cuda"
    resource = "GPU" if on_gpus else "CPU"
    for_learner_alone = config.sizes.ranks - (engines * engine_gpus if config.colocate else 0)
    sizes = [engine_gpus] * engines + [1] * max(0, for_learner_alone)
    together = f", {engine_gpus} on one node for each engine" if engine_gpus > 1 else ""
    needs = f"The run needs {sum(sizes)} {resource}s{together}"
    present = ray.cluster_resources().get(resource, 0)
    if config.address is None and sum(sizes) > present:
        raise InputError(f"{needs}, and this machine has {present:g}. Lower cluster.learners or cluster.engines.")
    group = placement_group([{resource: size} for size in sizes], "PACK")
    try:
        await asyncio.wait_for(group.ready(), config.timeout)
    except TimeoutError:
        free = ray.available_resources().get(resource, 0)
        raise InputError(f"{needs}, and after {config.timeout:g} s (cluster.timeout) {free:g} are free.") from None

    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(len(sizes))]
    # A worker that has started CUDA is bound to its first GPUs for good, so Ray must not use it again.
    task: Any = ray.remote(max_calls=1)(_inspect_bundle) if on_gpus else ray.remote(_inspect_bundle)
    found = await asyncio.gather(
        *(
            task.options(num_cpus=0, num_gpus=size * on_gpus, scheduling_strategy=strategy).remote(on_gpus)
            for size, strategy in zip(sizes, strategies, strict=True)
        )
    )
    bundles, slots = share_cores(
        [replace(place, gpus=place.gpus or ("",) * size) for size, (place, *_) in zip(sizes, found, strict=True)]
    )
    learners = slots[: config.sizes.ranks] if config.colocate else slots[-config.sizes.ranks :]
    learners.sort(key=lambda place: (place.node, place.gpus))  # so that a tensor group is on one node
    _, have_bfloat16, memories = zip(*found, strict=True)
    return Placement(
        learners, bundles[:engines], "cuda" if on_gpus else "cpu", all(have_bfloat16), min(memories) or None
    )


def share_cores(bundles: Sequence[Place]) -> tuple[list[Place], list[Place]]:
    """Given bundles with all their nodes' cores, return them and a place for each of their GPUs with their shares."""
    on_node = Counter(bundle.node for bundle in bundles for _ in bundle.gpus)

    def part(bundle: Place, gpus: tuple[str, ...]) -> Place:
        return replace(bundle, gpus=gpus, threads=max(1, bundle.threads * len(gpus) // on_node[bundle.node]))

    return [part(each, each.gpus) for each in bundles], [part(each, (gpu,)) for each in bundles for gpu in each.gpus]


async def _has_gpus(config: ClusterConfig) -> bool:
    """A running cluster's GPU nodes may be yet to join, or may have been lost. Asking for one starts an autoscaler."""
    has_had_some = any("GPU" in node["Resources"] for node in ray.nodes())
    if has_had_some or config.address is None:
        return has_had_some
    log.warning(
        'The cluster has no GPU, so the run waits up to %g s (cluster.timeout). For CPUs, set model.device = "cpu".',
        config.timeout,
    )
    request = placement_group([{"GPU": 1}])
    try:
        await asyncio.wait_for(request.ready(), config.timeout)
    except TimeoutError:
        return "GPU" in ray.cluster_resources()
    finally:
        remove_placement_group(request)
    return True


async def run_at(place: Place, function: Callable[[], Any]) -> Any:
    """Call a function in a process on that node."""
    task: Any = ray.remote(lambda: function())
    strategy = NodeAffinitySchedulingStrategy(place.node, soft=False)
    try:
        return await task.options(num_cpus=0, scheduling_strategy=strategy).remote()
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise NodeLost(f"The node at {place.address} is lost.") from error


@asynccontextmanager
async def blaming_lost_nodes(places: Sequence[Place], timeout: float) -> AsyncIterator[None]:
    """If the block's engines fail and one of these nodes is gone, that is raised as the cause."""
    try:
        yield
    except (RolloutError, EngineDown) as error:
        nodes = {place.node: place for place in places}.values()
        alive = await asyncio.gather(*(_is_alive(place, timeout) for place in nodes))
        if lost := [place for place, is_alive in zip(nodes, alive, strict=True) if not is_alive]:
            raise NodeLost(f"The node at {lost[0].address} is lost, and its engines with it.") from error
        raise


async def _is_alive(place: Place, timeout: float) -> bool:
    """Find out by running a task there, since Ray lists a dead node as alive until it has missed several heartbeats."""
    try:
        async with asyncio.timeout(timeout):
            await run_at(place, lambda: None)
    except (NodeLost, TimeoutError):
        return False
    return True


def this_node() -> Place:
    return Place(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), (), 1)


def _inspect_bundle(on_gpus: bool) -> tuple[Place, bool, int]:
    """Return this task's place, with all its node's cores as threads, whether it has bfloat16, and its GPU's bytes."""
    has_bfloat16, memory = has_fast_bfloat16(), 0
    if on_gpus:
        import torch

        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        memory = torch.cuda.get_device_properties(0).total_memory
    gpus = tuple(map(str, ray.get_gpu_ids()))
    process = psutil.Process()  # a job may be confined to some of the node's cores
    cores = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return replace(this_node(), gpus=gpus, threads=cores or 1), has_bfloat16, memory
