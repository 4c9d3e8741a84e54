"""The deployment without Ray: the learner in this process, and the engine with it or in a server."""

from contextlib import AsyncExitStack
from functools import partial

from rollwright.api.deployment import Deployment, blueprint, own_engine, publisher, server_spec, start_pool
from rollwright.api.halves import NoEngine, NoLearner, NoWeights
from rollwright.api.inputs import Inputs
from rollwright.config import Config
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.builtin.transport import CopiedWeights, SharedWeights
from rollwright.engines.pool import Pool
from rollwright.engines.publisher import Streamer
from rollwright.engines.servers import ServerSpec, make_replica, stream_sink
from rollwright.engines.servers.host import LocalHost
from rollwright.learner.building import build_learner
from rollwright.learner.local import LocalLearner
from rollwright.models.chat import Chat
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_policy
from rollwright.models.profiling import Profiler
from rollwright.models.routing import RouteShape
from rollwright.models.views import frozen_copy
from rollwright.protocols import Replica
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal


async def deploy_here(inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack) -> Deployment:
    config = inputs.config
    device = _open_device(config, terminal, cleanup)
    plan, profiler = blueprint(inputs, _pinned(config.model, device)), Profiler(device)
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
    device = device or _open_device(config, terminal, cleanup)
    with_image = chat.read_sample_image() if with_images else None
    policy = await device.prepare(partial(load_policy, config.model, LoraConfig(), device, 0, with_image))
    engine = BuiltinEngine(config.engine, policy, device, chat.decode, terminal)
    cleanup.push_async_callback(engine.close)
    return engine


def _servers_here(config: Config, spec: ServerSpec) -> tuple[list[Replica], Streamer]:
    replicas = [make_replica(config.engine, spec, at, LocalHost()) for at in range(len(config.engine.urls) or 1)]
    return replicas, partial(stream_sink, config.engine, spec)


def _open_device(config: Config, terminal: Terminal, cleanup: AsyncExitStack) -> Device:
    device = Device(config.model, config.engine.timeout)
    cleanup.callback(device.close)
    terminal.say(f"model    {config.model.name} on {device}")
    return device


def _pinned(model: ModelConfig, device: Device) -> ModelConfig:
    return model.model_copy(update={"device": str(device.torch), "dtype": device.dtype_name})
