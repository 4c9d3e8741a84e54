"""From a config and the user's inputs to the parts that the training loop is given."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rollwright.agents.program import Program
from rollwright.agents.runner import AgentRunner
from rollwright.agents.single_turn import SingleTurn
from rollwright.algorithms.batch import BatchMaker
from rollwright.config import Config
from rollwright.core.protocols import Agent, AgentService, Engine, Learner, Transport
from rollwright.core.types import Mismatch, derive_seed
from rollwright.data.prompts import PromptSet
from rollwright.inputs.exporter import Exporter
from rollwright.inputs.reading import Inputs
from rollwright.rollout.evaluation import Evaluation, Evaluator
from rollwright.rollout.producer import Producer
from rollwright.rollout.replay import Replayer
from rollwright.rollout.storage import BulkLoader
from rollwright.rollout.supervised import DemonstrationProducer, HeldOutLoss
from rollwright.rollout.tasks import Pipeline, RolloutTasks
from rollwright.runs.checkpoints import Saver
from rollwright.runs.folder import RunFolder
from rollwright.runs.guard import Guard
from rollwright.runs.metrics import Metrics, step_metrics, supervised_metrics
from rollwright.runs.recorder import Recorder
from rollwright.runs.terminal import Terminal
from rollwright.runtime.trace import recording

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat
    from rollwright.deployment import Deployment


@dataclass(frozen=True)
class Parts:
    """What the loop drives."""

    producer: Producer | Replayer | DemonstrationProducer
    make_batch: BatchMaker
    step_metrics: Callable[..., Metrics]
    engine: Engine
    learner: Learner
    transport: Transport
    guard: Guard
    recorder: Recorder
    evaluator: Evaluator
    saver: Saver
    exporter: Exporter
    probe: Callable[[], Awaitable[Mismatch | None]]
    """Compares engine and learner on a few tokens. A run that has only one of them gets None."""
    gauges: Callable[[], Awaitable[Metrics]]
    """Reads the metrics that belong to no batch, such as memory."""
    overlapped_steps: range
    """In these steps the engine goes on generating, for the next one, while the learner updates."""
    samples_batches: bool
    sync_interval: int
    dtype: str
    """The name of the compute type."""

    def stop_reason(self) -> str | None:
        """Say why the run is to end before its last step, if it is."""
        return self.recorder.stop_reason or self.evaluator.stalled()


@asynccontextmanager
async def build(inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    """Start every part of a run, and close them all on the way out."""
    from rollwright.deployment import deploy  # imports torch, for which an error in the config need not wait

    config = inputs.config
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.aclose)
        recorder = Recorder(config.log, folder, terminal, inputs.steps, inputs.callbacks, inputs.scorer.part_names)
        cleanup.callback(recorder.close)
        cleanup.enter_context(recording(recorder.spans, "loop"))

        # The learner, the engine and the transport between them: in this process, or on a cluster.
        deployed = await deploy(inputs, folder, terminal, cleanup)
        recorder.profile = deployed.profile

        # How a prompt becomes a scored rollout.
        program = inputs.program if config.has_engine else None
        pipeline = await start_pipeline(config, program, inputs.chat, deployed, cleanup, folder.child_logs)

        producer = _build_producer(inputs, pipeline, deployed, folder, terminal, cleanup)

        async def gauges() -> Metrics:
            return {**await deployed.gauges(), **await pipeline.agent.counters()}

        held_out = inputs.held_out if config.batches.is_whole_run else []
        evaluations: list[Evaluation | HeldOutLoss] = [
            build_evaluation(config, pipeline, each)
            if config.has_engine or inputs.demonstrator is None
            else HeldOutLoss(each, inputs.demonstrator, deployed.learner)
            for each in held_out
        ]
        exporter = Exporter(inputs, deployed.learner, folder)
        yield Parts(
            producer=producer,
            make_batch=inputs.make_batch,
            step_metrics=supervised_metrics if config.is_supervised else step_metrics,
            engine=deployed.engine,
            learner=deployed.learner,
            transport=deployed.transport,
            guard=Guard(inputs.mismatch_limit(deployed.dtype), float32=inputs.is_all_float32(deployed.dtype)),
            recorder=recorder,
            evaluator=Evaluator(
                evaluations, config.eval, recorder, terminal, deployed.engine.metrics, exporter.best_model()
            ),
            saver=Saver(config.checkpoint, folder.path, inputs.identity, deployed.learner, producer.save),
            exporter=exporter,
            probe=deployed.probe,
            gauges=gauges,
            overlapped_steps=range(inputs.synchronous_steps, inputs.steps) if config.overlaps else range(0),
            samples_batches=not config.is_supervised,
            sync_interval=inputs.steps if config.is_supervised else config.rollout.sync_interval,  # or to evaluate
            dtype=deployed.dtype,
        )


def _build_producer(
    inputs: Inputs,
    pipeline: Pipeline,
    deployed: "Deployment",
    folder: RunFolder,
    terminal: Terminal,
    cleanup: AsyncExitStack,
) -> Producer | Replayer | DemonstrationProducer:
    """Choose where batches come from: the data's own responses, the files of another run, or the pipeline."""
    config, images = inputs.config, inputs.chat.images
    if inputs.demonstrator is not None:
        rows = config.rollout.prompts_per_step
        return DemonstrationProducer(inputs.order(), rows, inputs.demonstrator, deployed.engine)
    bulk = BulkLoader(deployed.store, images.restore if images else None)
    if inputs.replay is not None:
        return Replayer(inputs.replay.folder, inputs.replay.only_sampled, bulk)
    rollout = config.rollout.overlapped() if config.overlaps else config.rollout
    tasks = RolloutTasks(pipeline, rollout)
    cleanup.push_async_callback(tasks.close)
    return Producer(
        rollout,
        inputs.order(),
        tasks,
        inputs.filter,
        terminal,
        config.algorithm.min_scored,
        overlaps=config.overlaps,
        synchronous_steps=inputs.synchronous_steps,
        in_waves=config.engine.kind != "builtin",  # the built-in engine must get the same batches on a rerun
        batch_file=folder.batch if config.batches.save or config.batches.sample_only else None,
        bulk=bulk,
    )


async def start_pipeline(
    config: Config, program: Program | None, chat: "Chat", deployed: "Deployment", cleanup: AsyncExitStack, logs: Path
) -> Pipeline:
    """Start the run's agent, and join it to the engine and the scorer."""
    agent: Agent = SingleTurn(chat)
    limits = []
    if program is not None:
        context = min(filter(None, (chat.context, deployed.context)), default=None)
        agent = service = _agent_service(config, program, replace(chat, context=context), logs)
        cleanup.push_async_callback(service.aclose)
        await service.start()
        # Rollouts that are held over keep their places, so training leaves some free for an evaluation.
        most = config.agent.max_open
        spared = max(1, most // 4) if config.evaluates_in_a_pause else 0
        limits = [asyncio.Semaphore(most - spared), asyncio.Semaphore(most)]
    sampling = config.rollout.sampling(chat.stop_ids)
    return Pipeline(agent, deployed.engine, deployed.scorer, sampling, config.seed, limits)


def _agent_service(config: Config, program: Program, chat: "Chat", logs: Path) -> AgentService:
    if not config.cluster.agents:
        return AgentRunner(
            config.agent, program, chat, must_reward=config.agent_must_reward, has_grader=config.has_grader
        )

    from rollwright.cluster.agents import AgentPlan, SpreadAgents  # imports Ray

    # The variables that agent.env passes on are this process's, which another node does not have.
    settings = config.agent.model_copy(update={"env": config.agent.variables()})
    plan = AgentPlan(
        settings, config.model, chat.raw, chat.now, chat.context, config.agent_must_reward, config.has_grader
    )
    return SpreadAgents(plan, config.cluster.agents, logs)


def build_evaluation(config: Config, training: Pipeline, held_out: PromptSet) -> Evaluation:
    """A held-out set goes through the training pipeline, with its own sampling and seed."""
    settings = config.eval.chosen_for(held_out.config)
    samples = settings.pop("samples", 1)
    if samples == 1:  # several greedy samples would all be the same
        settings.setdefault("temperature", 0.0)
    has_several_sets = config.eval.sets or config.data.sources
    suffix = f" of {held_out.name}" if has_several_sets else ""  # the ids of each set count from 0
    pipeline = replace(
        training,
        sampling=replace(training.sampling, **settings),
        seed=derive_seed(config.seed, "eval"),
        limits=training.limits[1:],  # without the one that holds only training back
        track=lambda rollout_id: f"evaluation {rollout_id}{suffix}",
    )
    return Evaluation(held_out, samples, RolloutTasks(pipeline, config.rollout))
