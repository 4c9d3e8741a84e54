"""The deployment on Ray."""

from contextlib import AsyncExitStack
from functools import partial

from rollwright.api.deployment import Deployment, blueprint, publisher, server_spec, start_pool
from rollwright.api.inputs import Inputs
from rollwright.cluster.runtime import connected
from rollwright.engines.publisher import Streamer
from rollwright.models.sharding import check_parallelism
from rollwright.protocols import Replica, Scorer
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal, counted


async def deploy_on_cluster(
    inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack
) -> Deployment:
    config, cluster, logs = inputs.config, inputs.config.cluster, folder.child_logs
    check_parallelism(config.model, config.lora, cluster.sizes)
    terminal.begin("starting Ray", 0, "")
    launched = 0 if config.engine.urls else cluster.engines
    cleanup.enter_context(connected(cluster.address, cluster.sizes.ranks + launched * config.engine.gpus))

    from rollwright.cluster import engines, learners, placement, scorers, servers  # these import Ray
    from rollwright.cluster.replicas import Surroundings
    from rollwright.cluster.store import ObjectStore

    places = await placement.reserve(cluster, launched, config.engine.gpus, config.model.device)
    dtype = config.model.dtype if config.model.dtype != "auto" else "bfloat16" if places.has_bfloat16 else "float32"
    model = config.model.model_copy(update={"device": places.device, "dtype": dtype})
    terminal.say(f"model    {model.name} on {model.device} in {dtype}")
    crew = f"{counted(cluster.sizes.ranks, 'learner')} and {counted(launched or len(config.engine.urls), 'engine')}"
    manner = "colocated" if config.is_colocated else "overlapping" if config.overlaps else "apart, taking turns"
    terminal.say(f"cluster  {crew}, {manner}, on {counted(places.nodes, 'node')}")

    terminal.begin("starting the learners", 0, "")
    plan = blueprint(inputs, model)
    learner = learners.ClusterLearner(plan, places.learners, logs, terminal, cluster.timeout)
    cleanup.callback(learner.close)
    await learner.start(config.engine.timeout)

    replicas: list[Replica]
    streamer: Streamer
    around = Surroundings(logs, ObjectStore(cluster.timeout), terminal)
    if config.engine.kind == "builtin":
        served = engines.EnginePlan(config.engine, model, plan.with_image)
        replicas = [
            engines.ActorEngine(f"engine-{index}", served, place, around) for index, place in enumerate(places.engines)
        ]
        streamer = partial(engines.broadcast_to, places.learners[0].address, cluster.timeout)
        if cluster.colocate and model.device == "cuda":  # NCCL cannot join two processes on one GPU
            streamer = lambda replicas: None  # noqa: E731
    else:
        homes = places.engines or [placement.beside_driver() for _ in config.engine.urls]
        spec = server_spec(config, inputs.chat, model, learner.routers, logs, terminal, config.is_colocated)
        replicas = [servers.ActorServer(config.engine, model, spec, at, home, around) for at, home in enumerate(homes)]
        streamer = partial(servers.stream_to, config.engine, spec)
    pool = await start_pool(config, replicas, terminal, cleanup, sleeps=config.is_colocated)

    scorer: Scorer = inputs.scorer
    if cluster.scorers:
        scorer = scorers.SpreadScorer(config.reward, inputs.scorer, cluster.scorers, logs)
    transport = publisher(inputs, model, pool, learner, streamer, folder, cleanup)
    return Deployment(learner, pool, transport, scorer, dtype == "float32", learner.peak_bytes, around.store)
