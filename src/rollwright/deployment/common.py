"""A learner, an engine and a transport that belong together, and the steps that every way of placing them takes."""

import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.core.protocols import Engine, Learner, Replica, Scorer, Transport
from rollwright.core.routes import RouteStore
from rollwright.core.types import Mismatch, Segment, derive_seed
from rollwright.deployment.rounded_copies import RoundedCopies
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.plugin import PluginReplica, load_engine
from rollwright.engines.pool import Pool
from rollwright.engines.servers import ServerSpec
from rollwright.inputs.reading import Inputs
from rollwright.learner.config import LearnerSettings, LearnerSpec
from rollwright.models.config import ModelConfig
from rollwright.models.export import export_description
from rollwright.models.routing import RouteShape
from rollwright.rewards.scorer import RewardScorer
from rollwright.runs.terminal import Terminal
from rollwright.runtime.memory import memory_now
from rollwright.weight_sync.folder import PublishedFolder
from rollwright.weight_sync.publisher import Publisher, Streamer


@dataclass(frozen=True)
class Site:
    """What engines need to be started, with a learner or without one."""

    config: Config
    chat: Chat
    scorer: RewardScorer
    has_images: bool
    logs: Path
    terminal: Terminal
    cleanup: AsyncExitStack

    def sample_image(self) -> Segment | None:
        return self.chat.read_sample_image() if self.has_images else None


async def _no_probe() -> None:
    return None


@dataclass(frozen=True)
class Deployment:
    learner: Learner
    engine: Engine
    transport: Transport
    scorer: Scorer
    is_float32: bool
    probe: Callable[[], Awaitable[Mismatch | None]] = _no_probe
    """Compares the running engine with the learner on a few tokens. It gives None in a run that lacks either."""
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


def own_engine(config: Config) -> tuple[list[Replica], Streamer]:
    factory = load_engine(config.engine.kind, config.engine.options)
    return [PluginReplica(factory, config.model.name, config.engine.options)], lambda replicas: None


def claim_published(site: Site, path: Path) -> PublishedFolder:
    """Clear away what a killed run left in the folder, and have it cleared again when this run ends."""
    published = PublishedFolder(path)
    published.clear()
    site.cleanup.callback(published.clear)
    return published


def temporary_folder(site: Site, within: Path | None = None) -> Path:
    """Make a folder that lasts as long as the site, by default among the system's temporary files."""
    if within is not None:
        within.mkdir(parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(prefix="rollwright-", dir=within, ignore_cleanup_errors=True)
    return Path(site.cleanup.enter_context(folder))


async def blueprint(inputs: Inputs, model: ModelConfig, copies: RoundedCopies) -> LearnerSpec:
    """`model` names its device and its type."""
    config, sampling = inputs.config, inputs.config.rollout.sampling(inputs.chat.stop_ids)
    limit = inputs.mismatch_limit(float32=model.dtype == "float32")
    loaded, algorithm = await copies.to_load(model), config.algorithm
    if algorithm.teacher is not None:
        teacher = await copies.to_load(model.model_copy(update={"name": algorithm.teacher}))
        algorithm = algorithm.model_copy(update={"teacher": teacher.name})
    sections = algorithm, config.correction, config.optim, config.learner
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
    copied_from = None if loaded is model else model.name
    cluster = config.cluster
    return LearnerSpec(settings, loaded, config.lora, seed, with_image, cluster.sizes, cluster.offloads, copied_from)


def server_spec(site: Site, model: ModelConfig, routes: RouteShape | None) -> ServerSpec:
    config, chat = site.config, site.chat
    sampling, device = config.rollout.sampling(chat.stop_ids), model.device.partition(":")[0]
    return ServerSpec(
        model.name,
        model.dtype,
        device,
        chat,
        sampling,
        site.logs,
        routes,
        config.is_colocated,
        config.seed,
        site.terminal,
    )


async def start_pool(site: Site, replicas: Sequence[Replica]) -> Pool:
    pool = Pool(site.config.engine, replicas, sleeps=site.config.is_colocated)
    site.cleanup.push_async_callback(pool.close)
    site.terminal.begin("starting the engines", 0, "")
    await pool.start()
    return pool


def publisher(
    site: Site, model: ModelConfig, pool: Pool, learner: Learner, streamer: Streamer, published: PublishedFolder
) -> Publisher:
    def describe(files: Path) -> None:
        export_description(model.name, model.dtype, files)
        site.chat.save(files)

    return Publisher(pool, learner, published.path, describe, streamer)
