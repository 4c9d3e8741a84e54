"""Start a run's learner, engine and transport, in this process or on a cluster."""

from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from rollwright.agents.single_turn import SingleTurn
from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.core.protocols import Engine
from rollwright.core.types import Mismatch
from rollwright.deployment.common import Deployment, Site
from rollwright.deployment.local import deploy_here, sample_here
from rollwright.deployment.on_cluster import deploy_on_cluster, sample_on_cluster
from rollwright.engines.pool import Pool
from rollwright.inputs.reading import Inputs
from rollwright.rewards.scorer import RewardScorer
from rollwright.rollout.config import BatchesConfig
from rollwright.rollout.probe import probe, require_full_logprobs
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal
from rollwright.weight_sync.publisher import Publisher

__all__ = ["Deployment", "deploy", "deploy_engines"]


async def deploy(inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack) -> Deployment:
    """Start what a training run needs, and test that weights reach its engines. `cleanup` ends it all."""
    config, chat, logs = inputs.config, inputs.chat, folder.child_logs
    if config.batches.sample_only:
        deployed = await deploy_engines(config, chat, inputs.scorer, logs, terminal, cleanup, images=inputs.has_images)
    else:
        site = Site(config, chat, inputs.scorer, inputs.has_images, logs, terminal, cleanup)
        start = deploy_here if config.cluster.learners is None else deploy_on_cluster
        deployed = await start(site, inputs, folder.published)
    sampling = config.rollout.sampling(chat.stop_ids)
    require_full_logprobs(deployed.engine.logprob_kind, sampling)
    if not config.batches.is_whole_run:
        return deployed
    order = inputs.order()
    first = order[order.next_usable(0)]

    async def probing(probed: Engine = deployed.engine) -> Mismatch:
        engines = len(probed.replicas) if isinstance(probed, Pool) else 1
        return await probe(SingleTurn(chat), probed, deployed.learner, first, sampling, max(1, engines))

    if isinstance(deployed.transport, Publisher):
        terminal.begin("testing that weights arrive", 0, "")
        limit = inputs.mismatch_limit(float32=deployed.is_float32)
        await deployed.transport.choose(config.engine.transport, probing, limit)
        terminal.say(f"engine   {config.engine.name}; weights go by {deployed.transport.way}")
    return replace(deployed, probe=probing)


async def deploy_engines(
    config: Config,
    chat: Chat,
    scorer: RewardScorer,
    logs: Path,
    terminal: Terminal,
    cleanup: AsyncExitStack,
    *,
    images: bool,
) -> Deployment:
    """Start engines on the model as it is, with no learner. They may be paused. `images`: some prompts have them."""
    config = config.model_copy(update={"batches": BatchesConfig(sample_only=True)})
    start = sample_here if config.cluster.learners is None else sample_on_cluster
    return await start(Site(config, chat, scorer, images, logs, terminal, cleanup))
