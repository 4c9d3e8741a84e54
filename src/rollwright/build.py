"""Build the loop's parts from their sections of the config."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rollwright.chat.chat import Chat
from rollwright.config import Config
from rollwright.core.protocols import Engine, Scorer
from rollwright.core.types import derive_seed
from rollwright.deployment import Deployment, deploy
from rollwright.inputs.agent import Agents, start_agents
from rollwright.inputs.reading import Inputs
from rollwright.inputs.sources import HeldOut
from rollwright.loop import Parts
from rollwright.rollout.batches import Replayer
from rollwright.rollout.evaluation import Evaluator, Exam
from rollwright.rollout.producer import Producer
from rollwright.rollout.tasks import Recipe, RolloutTasks
from rollwright.runs.folder import RunFolder
from rollwright.runs.guard import Guard
from rollwright.runs.recorder import Recorder
from rollwright.runs.saver import Saver
from rollwright.runs.terminal import Terminal
from rollwright.runtime.trace import recording


@asynccontextmanager
async def assemble(inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    config, chat = inputs.config, inputs.chat
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.aclose)
        cleanup.callback(inputs.callbacks.close)
        recorder = Recorder(config.log, folder, terminal, inputs.steps, inputs.callbacks, inputs.scorer.part_names)
        cleanup.callback(recorder.close)
        cleanup.enter_context(recording(recorder.spans, "loop"))
        deployed = await deploy(inputs, folder, terminal, cleanup)
        limit = inputs.mismatch_limit(float32=deployed.is_float32)
        agents = await start_agents(config, inputs.program, chat, cleanup, folder.child_logs)
        recipe = training_recipe(config, agents, deployed.engine, chat, deployed.scorer)

        async def gauges() -> dict[str, float]:
            return {**await deployed.gauges(), **await agents.counters()}

        recorder.profile = deployed.profile
        producer = _producer(inputs, deployed, recipe, folder, terminal, cleanup)
        exams = [make_exam(config, agents, recipe, each) for each in inputs.held_out if config.batches.is_whole_run]
        yield Parts(
            producer=producer,
            make_batch=inputs.make_batch,
            engine=deployed.engine,
            learner=deployed.learner,
            transport=deployed.transport,
            guard=Guard(limit, float32=deployed.is_float32),
            recorder=recorder,
            evaluator=Evaluator(exams, config.eval.every, recorder, terminal),
            saver=Saver(config.checkpoint, folder, inputs.identity, deployed.learner, producer.save),
            probe=deployed.probe,
            gauges=gauges,
            store=deployed.store,
        )


def _producer(
    inputs: Inputs, deployed: Deployment, recipe: Recipe, folder: RunFolder, terminal: Terminal, cleanup: AsyncExitStack
) -> Producer | Replayer:
    config, images = inputs.config, inputs.chat.images
    if (replay := inputs.replay) is not None:
        return Replayer(replay.folder, replay.only_sampled, deployed.store, images.restore if images else None)
    rollout = config.rollout.overlapped() if config.overlaps else config.rollout
    cleanup.push_async_callback((flight := RolloutTasks(recipe, rollout)).close)
    parts = rollout, inputs.order(), flight, deployed.engine, inputs.filter, terminal, config.algorithm.min_scored
    saves = config.batches.save or config.batches.sample_only
    return Producer(*parts, overlaps=config.overlaps, batch_file=folder.batch if saves else None)


def training_recipe(config: Config, agents: Agents, engine: Engine, chat: Chat, scorer: Scorer) -> Recipe:
    sampling = config.rollout.sampling(chat.stop_ids)
    return Recipe(agents.agent, engine, scorer, sampling, config.seed, agents.training_caps)


def make_exam(config: Config, agents: Agents, training: Recipe, held_out: HeldOut) -> Exam:
    settings = config.eval.chosen() | held_out.settings.chosen()
    if (samples := settings.pop("samples", 1)) == 1:  # several greedy samples would all be the same
        settings.setdefault("temperature", 0.0)
    of_set = f" of {held_out.prompts.name}" if config.eval.sets or config.data.sources else ""  # each counts from 0
    sampling, seed = replace(training.sampling, **settings), derive_seed(config.seed, "eval")
    recipe = replace(
        training,
        sampling=sampling,
        seed=seed,
        caps=agents.evaluation_caps,
        track=lambda name: f"evaluation {name}{of_set}",
    )
    return Exam(held_out.prompts, samples, RolloutTasks(recipe, config.rollout))
