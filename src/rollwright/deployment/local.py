"""The deployment without Ray: the learner in this process, and the engine with it or in a server."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rollwright.core.protocols import Engine, Learner, Transport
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
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.pool import Pool
from rollwright.engines.servers import make_replica
from rollwright.engines.servers.host import LocalHost
from rollwright.inputs.reading import Inputs
from rollwright.learner.building import build_learner
from rollwright.learner.learner import LocalLearner
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device, Profiler
from rollwright.models.language_model import LanguageModel
from rollwright.models.loading import load_policy
from rollwright.models.routing import RouteShape
from rollwright.models.views import frozen_copy
from rollwright.weight_sync.publisher import Streamer
from rollwright.weight_sync.shared import CopiedWeights, SharedWeights
from rollwright.weight_sync.sinks import stream_sink


async def deploy_here(site: Site, inputs: Inputs, published: Path) -> Deployment:
    config, (device, deployed) = site.config, _prepare(site)
    folder = claim_published(site, published)
    copies = RoundedCopies(site.terminal, partial(folder.new, "rounded"), device.prepare)
    plan = await blueprint(inputs, _pinned(config.model, device), copies)
    learner: LocalLearner = await device.prepare(partial(build_learner, plan, device, site.terminal))
    if config.batches.replay is not None:
        return deployed(learner, NoEngine(), NoWeights())
    if config.engine.kind != "builtin":
        pool, streamer = await _serve(site, plan.model, learner.routers)
        return deployed(learner, pool, publisher(site, plan.model, pool, learner, streamer, folder))
    policy = learner.policy
    served = policy if config.rollout.sync_interval == 1 else frozen_copy(policy)
    engine = _builtin(site, served, device)
    return deployed(
        learner, engine, SharedWeights(engine) if served is policy else CopiedWeights(engine, policy, served, device)
    )


async def sample_here(site: Site) -> Deployment:
    """The engine on the model as it is, with no learner."""
    config, (device, deployed) = site.config, _prepare(site)
    model = _pinned(config.model, device)
    if not config.engine.is_apart:
        copies = RoundedCopies(site.terminal, partial(temporary_folder, site), device.prepare)
        model = await copies.to_load(model)
    engine: BuiltinEngine | Pool
    if config.engine.kind == "builtin":
        load = partial(load_policy, model, LoraConfig(), device, 0, site.sample_image())
        engine = _builtin(site, await device.prepare(load), device)
    else:
        engine, _ = await _serve(site, model, None)
    return deployed(NoLearner(), engine, NoWeights(engine.set_version))


def _prepare(site: Site) -> tuple[Device, Callable[[Learner, Engine, Transport], Deployment]]:
    device = Device(site.config.model, site.config.engine.timeout)
    site.cleanup.callback(device.close)
    site.terminal.say(f"model    {site.config.model.name} on {device}")
    site.cleanup.push_async_callback((profiler := Profiler(device)).switch, None)

    async def peak_bytes() -> int:
        return device.peak_bytes()

    return device, partial(
        Deployment, scorer=site.scorer, is_float32=device.is_float32, peak_bytes=peak_bytes, profile=profiler.switch
    )


def _builtin(site: Site, policy: LanguageModel, device: Device) -> BuiltinEngine:
    engine = BuiltinEngine(site.config.engine, policy, device, site.chat.decode, site.terminal)
    site.cleanup.push_async_callback(engine.close)
    return engine


async def _serve(site: Site, model: ModelConfig, routes: RouteShape | None) -> tuple[Pool, Streamer]:
    if (config := site.config.engine).is_own:
        replicas, streamer = own_engine(site.config)
    else:
        spec = server_spec(site, model, routes)
        replicas = [make_replica(config, spec, at, LocalHost()) for at in range(len(config.urls) or 1)]
        streamer = partial(stream_sink, config, spec)
    return await start_pool(site, replicas), streamer


def _pinned(model: ModelConfig, device: Device) -> ModelConfig:
    return model.model_copy(update={"device": str(device.torch), "dtype": device.dtype_name})
