"""Start a run's learner, engine and transport, in this process or on a cluster."""

from contextlib import AsyncExitStack
from pathlib import Path

from rollwright.chat.chat import Chat
from rollwright.cluster.runtime import connect
from rollwright.config import Config
from rollwright.core.protocols import Scorer
from rollwright.deployment.local import Deployment
from rollwright.inputs.reading import Inputs
from rollwright.learner.parallel.sharding import check_parallelism
from rollwright.memory.advice import describe
from rollwright.memory.estimate import Workload
from rollwright.memory.target import allows_cpu_bfloat16
from rollwright.models.quantization import require_plain_checkpoint
from rollwright.rollout.config import BatchesConfig
from rollwright.rollout.probe import require_full_logprobs
from rollwright.runs.folder import RunFolder
from rollwright.runs.terminal import Terminal
from rollwright.weight_sync.files import PublishedFolder

__all__ = ["Deployment", "deploy", "deploy_engines"]


async def deploy(inputs: Inputs, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack) -> Deployment:
    """Start what a training run needs, and test that weights reach its engines. `cleanup` ends it all."""
    config, chat, logs = inputs.config, inputs.chat, folder.child_logs
    workload = Workload.of_run(inputs)
    if config.batches.sample_only:
        deployed = await deploy_engines(config, chat, inputs.scorer, logs, terminal, cleanup, workload)
        require_full_logprobs(deployed.engine.logprob_kind, deployed.sampling)
        return deployed

    if config.cluster.learners is not None:
        check_parallelism(config.model, config.lora, config.cluster.sizes)
    if config.engine.is_server:  # it would hold the checkpoint's weights quantized, and be sent plain ones
        require_plain_checkpoint(config.model.name, config.engine.name)
    published = PublishedFolder(folder.published)
    published.clear()  # of what a killed run has left
    cleanup.callback(published.clear)
    deployed = await _take_devices(config, chat, inputs.scorer, logs, terminal, cleanup)
    terminal.say(f"memory   {describe(await deployed.follow_plan(workload))}")
    await deployed.start_for_training(inputs, published)
    return deployed


async def deploy_engines(
    config: Config,
    chat: Chat,
    scorer: Scorer,
    logs: Path,
    terminal: Terminal,
    cleanup: AsyncExitStack,
    workload: Workload,
) -> Deployment:
    """Start engines on the model as it is, with no learner. They may be paused."""
    config = config.model_copy(update={"batches": BatchesConfig(sample_only=True)})
    deployed = await _take_devices(config, chat, scorer, logs, terminal, cleanup)
    if not config.engine.is_external:
        await deployed.follow_plan(workload)
    await deployed.start_for_sampling(chat.read_sample_image() if workload.has_images else None)
    return deployed


async def _take_devices(
    config: Config, chat: Chat, scorer: Scorer, logs: Path, terminal: Terminal, cleanup: AsyncExitStack
) -> Deployment:
    cluster, cpu_bfloat16 = config.cluster, allows_cpu_bfloat16(config)
    if cluster.learners is None:
        deployed = Deployment(config, chat, scorer, logs, terminal, cleanup)
        deployed.choose_device(cpu_bfloat16=cpu_bfloat16)
        return deployed
    if config.batches.sample_only:  # the one rank that is left takes no place of its own
        cluster = cluster.model_copy(update={"learners": 1, "colocate": True})
    engines = 0 if config.engine.is_external or not config.has_engine else cluster.engines
    terminal.begin("starting Ray", 0, "")
    connect(cluster.address, cluster.sizes.ranks + engines * config.engine.gpus, cleanup)

    from rollwright.deployment.on_cluster import ClusterDeployment  # imports Ray

    deployed = ClusterDeployment(config, chat, scorer, logs, terminal, cleanup)
    await deployed.reserve(cluster, engines, cpu_bfloat16=cpu_bfloat16)
    return deployed
