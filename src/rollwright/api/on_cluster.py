"""The deployment on Ray."""

from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from rollwright.api.deployment import Deployment, blueprint, own_engine, publisher, server_spec, start_pool
from rollwright.api.halves import NoEngine, NoLearner, NoWeights
from rollwright.api.inputs import Inputs
from rollwright.cluster.runtime import connected
from rollwright.engines.publisher import Streamer
from rollwright.engines.servers import stream_sink
from rollwright.learner.config import Blueprint
from rollwright.models.routing import RouteShape
from rollwright.models.sharding import check_parallelism
from rollwright.protocols import Replica, Scorer
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal, counted

if TYPE_CHECKING:
    from rollwright.cluster.placement import Placement
    from rollwright.cluster.replicas import Surroundings


async def deploy_on_cluster(
    inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack
) -> Deployment:
    config, cluster, logs = inputs.config, inputs.config.cluster, folder.child_logs
    places = await _reserve(inputs, terminal, cleanup)

    from rollwright.cluster import actors, learners, replicas, scorers, store  # these import Ray

    dtype = config.model.dtype if config.model.dtype != "auto" else "bfloat16" if places.has_bfloat16 else "float32"
    model = config.model.model_copy(update={"device": places.device, "dtype": dtype})
    terminal.say(f"model    {model.name} on {model.device} in {dtype}")
    plan, around = blueprint(inputs, model), replicas.Surroundings(logs, store.ObjectStore(cluster.timeout), terminal)
    scorer: Scorer = inputs.scorer
    if cluster.scorers:
        scorer = scorers.SpreadScorer(config.reward, inputs.scorer, cluster.scorers, logs)
    cleanup.callback(actors.MEMORY.clear)
    deployed = partial(
        Deployment, scorer=scorer, is_float32=dtype == "float32", store=around.store, memory=actors.MEMORY
    )

    if config.batches.sample_only:
        pool = await start_pool(
            config, _engines(inputs, plan, places, around, None, terminal)[0], terminal, cleanup, sleeps=False
        )
        return deployed(NoLearner(), pool, NoWeights(pool.adopt))

    terminal.begin("starting the learners", 0, "")
    learner = learners.ClusterLearner(plan, places.learners, logs, terminal, cluster.timeout)
    cleanup.callback(learner.close)
    await learner.start(config.engine.timeout)
    deployed = partial(deployed, learner, peak_bytes=learner.peak_bytes, profile=learner.profile)
    if config.batches.replay is not None:
        return deployed(NoEngine(), NoWeights())

    engines, streamer = _engines(inputs, plan, places, around, learner.routers, terminal)
    pool = await start_pool(config, engines, terminal, cleanup, sleeps=config.is_colocated)
    return deployed(pool, publisher(inputs, model, pool, learner, streamer, folder, cleanup))


async def _reserve(inputs: Inputs, terminal: Terminal, cleanup: AsyncExitStack) -> "Placement":
    config, cluster = inputs.config, inputs.config.cluster
    check_parallelism(config.model, config.lora, cluster.sizes)
    ranks = 0 if config.batches.sample_only else cluster.sizes.ranks
    engines = (
        0 if config.batches.replay else len(config.engine.urls) or (1 if config.engine.is_own else cluster.engines)
    )
    launched = 0 if config.engine.is_apart else engines
    if not ranks:  # the one that is left takes no place of its own
        cluster = cluster.model_copy(update={"learners": 1, "colocate": True})
    terminal.begin("starting Ray", 0, "")
    cleanup.enter_context(connected(cluster.address, cluster.sizes.ranks + launched * config.engine.gpus))

    from rollwright.cluster.placement import reserve  # imports Ray

    places = await reserve(cluster, launched, config.engine.gpus, config.model.device)
    manner = "colocated" if config.is_colocated else "overlapping" if config.overlaps else "apart, taking turns"
    crew = f"{counted(ranks, 'learner')} and {counted(engines, 'engine')}" + f", {manner}" * bool(ranks and engines)
    terminal.say(f"cluster  {crew}, on {counted(places.nodes, 'node')}")
    return places


def _engines(
    inputs: Inputs,
    plan: Blueprint,
    places: "Placement",
    around: "Surroundings",
    routes: RouteShape | None,
    terminal: Terminal,
) -> tuple[list[Replica], Streamer]:
    from rollwright.cluster import engines, placement, servers  # these import Ray

    config, model = inputs.config, plan.model
    if config.engine.is_own:
        return own_engine(config)
    if config.engine.kind == "builtin":
        served = engines.EnginePlan(config.engine, model, plan.with_image)
        actors: list[Replica] = [
            engines.ActorEngine(f"engine-{at}", served, place, around) for at, place in enumerate(places.engines)
        ]
        if config.cluster.colocate and model.device == "cuda":  # NCCL cannot join two processes on one GPU
            return actors, lambda replicas: None
        return actors, partial(engines.broadcast_to, places.learners[0].address, config.cluster.timeout)
    homes = places.engines or [placement.beside_driver() for _ in config.engine.urls]
    spec = server_spec(config, inputs.chat, model, routes, around.logs, terminal, config.is_colocated)
    actors = [servers.ActorServer(config.engine, model, spec, at, home, around) for at, home in enumerate(homes)]
    return actors, partial(stream_sink, config.engine, spec)
