"""Reserve the run's GPUs, and say which process gets which."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollwright.cluster.config import ClusterConfig
from rollwright.core.errors import EngineDown, InputError, NodeLost, RolloutError
from rollwright.runtime.cpu import has_fast_bfloat16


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
    on_gpus = "GPU" in ray.cluster_resources() if device == "auto" else device == "cuda"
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
    task: Any = ray.remote(_inspect_bundle)
    found = await asyncio.gather(
        *(
            task.options(num_cpus=0, num_gpus=size * on_gpus, scheduling_strategy=strategy).remote(on_gpus)
            for size, strategy in zip(sizes, strategies, strict=True)
        )
    )
    per_node = Counter(place.node for place, *_ in found)
    bundles = [
        replace(place, gpus=place.gpus or ("",) * size, threads=max(1, place.threads // per_node[place.node]))
        for size, (place, *_) in zip(sizes, found, strict=True)
    ]
    slots = [replace(bundle, gpus=(gpu,)) for bundle in bundles for gpu in bundle.gpus]
    learners = slots[: config.sizes.ranks] if config.colocate else slots[-config.sizes.ranks :]
    learners.sort(key=lambda place: (place.node, place.gpus))  # so that a tensor group is on one node
    _, have_bfloat16, memories = zip(*found, strict=True)
    return Placement(
        learners, bundles[:engines], "cuda" if on_gpus else "cpu", all(have_bfloat16), min(memories) or None
    )


@asynccontextmanager
async def blaming_lost_nodes(places: Sequence[Place], timeout: float) -> AsyncIterator[None]:
    """If the block's engines fail and one of these nodes is gone, that is raised as the cause."""
    try:
        yield
    except (RolloutError, EngineDown) as error:
        addresses = {place.node: place.address for place in places}
        alive = await asyncio.gather(*(_is_alive(node, timeout) for node in addresses))
        if lost := [address for address, is_alive in zip(addresses.values(), alive, strict=True) if not is_alive]:
            raise NodeLost(f"The node at {lost[0]} is lost, and its engines with it.") from error
        raise


async def _is_alive(node: str, timeout: float) -> bool:
    """Find out by running a task there, since Ray lists a dead node as alive until it has missed several heartbeats."""
    task: Any = ray.remote(lambda: None)
    try:
        async with asyncio.timeout(timeout):
            await task.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote()
    except (RayError, TimeoutError):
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
    return replace(this_node(), gpus=gpus, threads=os.cpu_count() or 1), has_bfloat16, memory
