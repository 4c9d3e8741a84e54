"""The deployment on Ray."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rollwright.cluster.runtime import connected
from rollwright.core.protocols import Replica, Scorer
from rollwright.deployment.absent import NoEngine, NoLearner, NoWeights
from rollwright.deployment.common import (
    Deployment,
    Site,
    blueprint,
    claim_published,
    own_engine,
    publisher,
    server_spec,
    start_pool,
    temporary_folder,
)
from rollwright.deployment.rounded_copies import RoundedCopies
from rollwright.inputs.reading import Inputs
from rollwright.learner.parallel.sharding import check_parallelism
from rollwright.models.config import ModelConfig
from rollwright.models.routing import RouteShape
from rollwright.runs.terminal import counted
from rollwright.weight_sync.publisher import Streamer
from rollwright.weight_sync.sinks import stream_sink

if TYPE_CHECKING:
    from rollwright.cluster.placement import Placement
    from rollwright.cluster.replicas import Surroundings


@dataclass(frozen=True)
class _Reserved:
    places: "Placement"
    model: ModelConfig
    """With the device and the type that those places call for."""
    around: "Surroundings"
    deployed: Callable[..., Deployment]


async def deploy_on_cluster(site: Site, inputs: Inputs, published: Path) -> Deployment:
    config = site.config
    check_parallelism(config.model, config.lora, config.cluster.sizes)
    folder = claim_published(site, published)
    reserved = await _reserve(site, config.cluster.sizes.ranks)

    from rollwright.cluster.learners import ClusterLearner  # imports Ray

    copies = RoundedCopies(site.terminal, partial(folder.new, "rounded"), asyncio.to_thread)
    plan = await blueprint(inputs, reserved.model, copies)
    reserved = replace(reserved, model=plan.model)
    site.terminal.begin("starting the learners", 0, "")
    learner = ClusterLearner(plan, reserved.places.learners, site.logs, site.terminal, config.cluster.timeout)
    site.cleanup.callback(learner.close)
    await learner.start(config.engine.timeout)
    deployed = partial(reserved.deployed, learner, peak_bytes=learner.peak_bytes, profile=learner.profile)
    if config.batches.replay is not None:
        return deployed(NoEngine(), NoWeights())

    engines, streamer = _engines(site, reserved, learner.routers)
    pool = await start_pool(site, engines)
    return deployed(pool, publisher(site, reserved.model, pool, learner, streamer, folder))


async def sample_on_cluster(site: Site) -> Deployment:
    """The engines on the model as it is, with no learner."""
    reserved = await _reserve(site, ranks=0)
    if not site.config.engine.is_apart:
        new_folder = partial(temporary_folder, site, site.logs)  # which every node can see
        copies = RoundedCopies(site.terminal, new_folder, asyncio.to_thread)
        reserved = replace(reserved, model=await copies.to_load(reserved.model))
    pool = await start_pool(site, _engines(site, reserved, None)[0])
    return reserved.deployed(NoLearner(), pool, NoWeights(pool.set_version))


async def _reserve(site: Site, ranks: int) -> _Reserved:
    config, cluster, terminal = site.config, site.config.cluster, site.terminal
    engines = (
        0 if config.batches.replay else len(config.engine.urls) or (1 if config.engine.is_own else cluster.engines)
    )
    launched = 0 if config.engine.is_apart else engines
    if not ranks:  # the one that is left takes no place of its own
        cluster = cluster.model_copy(update={"learners": 1, "colocate": True})
    terminal.begin("starting Ray", 0, "")
    site.cleanup.enter_context(connected(cluster.address, cluster.sizes.ranks + launched * config.engine.gpus))

    from rollwright.cluster import actors, placement, replicas, scorers, store  # these import Ray

    places = await placement.reserve(cluster, launched, config.engine.gpus, config.model.device)
    await site.cleanup.enter_async_context(placement.blaming_lost_nodes(places.engines, cluster.timeout))
    manner = "colocated" if config.is_colocated else "overlapping" if config.overlaps else "apart, taking turns"
    crew = f"{counted(ranks, 'learner')} and {counted(engines, 'engine')}" + f", {manner}" * bool(ranks and engines)
    terminal.say(f"cluster  {crew}, on {counted(places.nodes, 'node')}")

    dtype = config.model.dtype if config.model.dtype != "auto" else "bfloat16" if places.has_bfloat16 else "float32"
    model = config.model.model_copy(update={"device": places.device, "dtype": dtype})
    terminal.say(f"model    {model.name} on {model.device} in {dtype}")
    around = replicas.Surroundings(site.logs, store.ObjectStore(cluster.timeout), terminal)
    scorer: Scorer = site.scorer
    if cluster.scorers:
        scorer = scorers.SpreadScorer(config.reward, site.scorer, cluster.scorers, site.logs)
    site.cleanup.callback(actors.MEMORY.clear)
    deployed = partial(
        Deployment, scorer=scorer, is_float32=dtype == "float32", store=around.store, memory=actors.MEMORY
    )
    return _Reserved(places, model, around, deployed)


def _engines(site: Site, reserved: _Reserved, routes: RouteShape | None) -> tuple[list[Replica], Streamer]:
    from rollwright.cluster import engines, placement, servers  # these import Ray

    config, places, model, around = site.config, reserved.places, reserved.model, reserved.around
    if config.engine.is_own:
        return own_engine(config)
    if config.engine.kind == "builtin":
        served = engines.EnginePlan(config.engine, model, site.sample_image())
        actors: list[Replica] = [
            engines.ActorEngine(f"engine-{at}", served, place, around) for at, place in enumerate(places.engines)
        ]
        if config.cluster.colocate and model.device == "cuda":  # NCCL cannot join two processes on one GPU
            return actors, lambda replicas: None
        return actors, partial(engines.broadcast_to, places.learners[0].address, config.cluster.timeout)
    homes = places.engines or [placement.beside_driver() for _ in config.engine.urls]
    spec = server_spec(site, model, routes)
    actors = [servers.ActorServer(config.engine, model, spec, at, home, around) for at, home in enumerate(homes)]
    return actors, partial(stream_sink, config.engine, spec)
