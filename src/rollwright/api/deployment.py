"""Put the learner in this process, and the engine with it or in a server. A cluster shares some of these steps."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rollwright.api.halves import NoEngine, NoLearner, NoWeights
from rollwright.api.inputs import Inputs
from rollwright.config import Config
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.builtin.transport import CopiedWeights, SharedWeights
from rollwright.engines.plugin import PluginReplica, load_engine
from rollwright.engines.pool import Pool
from rollwright.engines.publisher import Publisher, Streamer
from rollwright.engines.servers import ServerSpec, make_replica, stream_sink
from rollwright.engines.servers.host import LocalHost
from rollwright.learner.config import LearnerSettings
from rollwright.learner.local import LocalLearner
from rollwright.learner.sharded import Blueprint, build_learner
from rollwright.models.chat import Chat
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import export_description, load_policy
from rollwright.models.profiling import Profiler
from rollwright.models.routing import RouteShape
from rollwright.models.views import frozen_copy
from rollwright.protocols import Engine, Learner, Replica, Scorer, Transport
from rollwright.routes import RouteStore
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal
from rollwright.types import derive_seed
from rollwright.usage import memory_now


@dataclass(frozen=True)
class Deployment:
    learner: Learner
    engine: Engine
    transport: Transport
    scorer: Scorer
    is_float32: bool
    peak_bytes: Callable[[], Awaitable[int]] | None = None
    profile: Callable[[Path | None], Awaitable[None]] | None = None
    """Switches PyTorch's profiler to a file, or off."""
    store: RouteStore | None = None
    """Where routes lie, if they are handles."""
    memory: Mapping[str, float] = field(default_factory=dict)
    """What other processes have last said of theirs."""

    async def gauges(self) -> dict[str, float]:
        of_engine = await self.engine.metrics() if isinstance(self.engine, Pool | BuiltinEngine) else {}
        peak = {"memory/peak_bytes": await self.peak_bytes()} if self.peak_bytes else {}
        return {**of_engine, **peak, **memory_now("driver"), **self.memory}


async def deploy_here(inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack) -> Deployment:
    config = inputs.config
    device = open_device(config, terminal, cleanup)
    plan, profiler = blueprint(inputs, pinned(config.model, device)), Profiler(device)
    cleanup.push_async_callback(profiler.switch, None)

    async def peak_bytes() -> int:
        return device.peak_bytes()

    async def serve(routes: RouteShape | None) -> tuple[Pool, Streamer]:
        spec = server_spec(config, inputs.chat, plan.model, routes, folder.child_logs, terminal, config.is_colocated)
        replicas, streamer = own_engine(config) if config.engine.is_own else _servers_here(config, spec)
        return await start_pool(config, replicas, terminal, cleanup, sleeps=config.is_colocated), streamer

    deployed = partial(
        Deployment, scorer=inputs.scorer, is_float32=device.is_float32, peak_bytes=peak_bytes, profile=profiler.switch
    )
    if config.batches.sample_only:
        alone: BuiltinEngine | Pool
        if config.engine.kind == "builtin":
            alone = await engine_alone(
                config, inputs.chat, terminal, cleanup, with_images=inputs.has_images, device=device
            )
        else:
            alone, _ = await serve(None)
        return deployed(NoLearner(), alone, NoWeights(alone.adopt))

    learner: LocalLearner = await device.prepare(partial(build_learner, plan, device, terminal))
    if config.batches.replay is not None:
        return deployed(learner, NoEngine(), NoWeights())
    if config.engine.kind != "builtin":
        pool, streamer = await serve(learner.routers)
        return deployed(learner, pool, publisher(inputs, plan.model, pool, learner, streamer, folder, cleanup))
    policy = learner.policy
    served = policy if config.rollout.sync_interval == 1 else frozen_copy(policy)
    engine = BuiltinEngine(config.engine, served, device, inputs.chat.decode, terminal)
    cleanup.push_async_callback(engine.close)
    return deployed(
        learner, engine, SharedWeights(engine) if served is policy else CopiedWeights(engine, policy, served, device)
    )


async def engine_alone(
    config: Config,
    chat: Chat,
    terminal: Terminal,
    cleanup: AsyncExitStack,
    *,
    with_images: bool,
    device: Device | None = None,
) -> BuiltinEngine:
    """The built-in engine on the model as it is, in this process and with no learner."""
    device = device or open_device(config, terminal, cleanup)
    with_image = chat.read_sample_image() if with_images else None
    policy = await device.prepare(partial(load_policy, config.model, LoraConfig(), device, 0, with_image))
    engine = BuiltinEngine(config.engine, policy, device, chat.decode, terminal)
    cleanup.push_async_callback(engine.close)
    return engine


def own_engine(config: Config) -> tuple[list[Replica], Streamer]:
    factory = load_engine(config.engine.kind, config.engine.options)
    return [PluginReplica(factory, config.model.name, config.engine.options)], lambda replicas: None


def _servers_here(config: Config, spec: ServerSpec) -> tuple[list[Replica], Streamer]:
    replicas = [make_replica(config.engine, spec, at, LocalHost()) for at in range(len(config.engine.urls) or 1)]
    return replicas, partial(stream_sink, config.engine, spec)


def open_device(config: Config, terminal: Terminal, cleanup: AsyncExitStack) -> Device:
    device = Device(config.model, config.engine.timeout)
    cleanup.callback(device.close)
    terminal.say(f"model    {config.model.name} on {device}")
    return device


def pinned(model: ModelConfig, device: Device) -> ModelConfig:
    return model.model_copy(update={"device": str(device.torch), "dtype": device.dtype_name})


def blueprint(inputs: Inputs, model: ModelConfig) -> Blueprint:
    """`model` names its device and its type."""
    config, sampling = inputs.config, inputs.config.rollout.sampling(inputs.chat.stop_ids)
    limit = inputs.mismatch_limit(float32=model.dtype == "float32")
    sections = config.algorithm, config.correction, config.optim, config.learner
    settings = LearnerSettings(
        *sections,
        sampling.logprob_temperature,
        inputs.steps,
        limit,
        sampling.max_new_tokens,
        config.engine.kind == "builtin",
    )
    with_image = inputs.chat.read_sample_image() if inputs.has_images else None
    seed = derive_seed(config.seed, "lora")
    return Blueprint(settings, model, config.lora, seed, with_image, config.cluster.sizes, config.cluster.offloads)


def server_spec(
    config: Config,
    chat: Chat,
    model: ModelConfig,
    routes: RouteShape | None,
    logs: Path,
    terminal: Terminal,
    colocated: bool,
) -> ServerSpec:
    sampling, device = config.rollout.sampling(chat.stop_ids), model.device.partition(":")[0]
    return ServerSpec(model.name, model.dtype, device, chat, sampling, logs, routes, colocated, config.seed, terminal)


async def start_pool(
    config: Config, replicas: Sequence[Replica], terminal: Terminal, cleanup: AsyncExitStack, *, sleeps: bool
) -> Pool:
    pool = Pool(config.engine, replicas, sleeps=sleeps)
    cleanup.push_async_callback(pool.close)
    terminal.begin("starting the engines", 0, "")
    await pool.start()
    return pool


def publisher(
    inputs: Inputs,
    model: ModelConfig,
    pool: Pool,
    learner: Learner,
    streamer: Streamer,
    folder: RunFolder,
    cleanup: AsyncExitStack,
) -> Publisher:
    def describe(files: Path) -> None:
        export_description(model.name, model.dtype, files)
        inputs.chat.save(files)

    made = Publisher(pool, learner, folder.published, describe, streamer)
    cleanup.callback(made.close)
    return made
