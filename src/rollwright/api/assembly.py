"""Build the loop's parts from their sections of the config."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rollwright.agents.single_turn import SingleTurn
from rollwright.api.deployment import deploy_here
from rollwright.api.inputs import Inputs
from rollwright.api.on_cluster import deploy_on_cluster
from rollwright.api.sources import HeldOut
from rollwright.config import Config
from rollwright.engines.pool import Pool
from rollwright.engines.publisher import Publisher
from rollwright.loop import Parts
from rollwright.models.chat import Chat
from rollwright.protocols import Engine, Scorer
from rollwright.rollout.evaluation import Evaluator, Exam
from rollwright.rollout.flight import Flight, Recipe
from rollwright.rollout.probe import probe, require_full_logprobs
from rollwright.rollout.producer import Producer
from rollwright.runs.folder import RunFolder
from rollwright.runs.guard import Guard
from rollwright.runs.recorder import Recorder
from rollwright.runs.saver import Saver
from rollwright.runs.terminal import Terminal
from rollwright.types import Mismatch, derive_seed


@asynccontextmanager
async def assemble(inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    config, chat = inputs.config, inputs.chat
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.aclose)
        deploy = deploy_here if config.cluster.learners is None else deploy_on_cluster
        deployed = await deploy(inputs, folder, terminal, cleanup)
        engine, learner, limit = deployed.engine, deployed.learner, config.guard.limit(float32=deployed.is_float32)
        recipe, order = training_recipe(config, engine, chat, deployed.scorer), inputs.order()
        require_full_logprobs(engine.logprob_kind, recipe.sampling)
        first = order[order.next_usable(0)]

        async def probing(probed: Engine = engine) -> Mismatch:
            engines = len(probed.replicas) if isinstance(probed, Pool) else 1
            return await probe(SingleTurn(chat), probed, learner, first, recipe.sampling, max(1, engines))

        if isinstance(deployed.transport, Publisher):
            terminal.begin("testing that weights arrive", 0, "")
            await deployed.transport.choose(config.engine.transport, probing, limit)
            terminal.say(f"engine   {config.engine.kind}; weights go by {deployed.transport.way}")

        rollout = config.rollout.overlapped() if config.overlaps else config.rollout
        flight, fewest = Flight(recipe, rollout), config.algorithm.min_scored
        cleanup.push_async_callback(flight.close)
        producer = Producer(rollout, order, flight, engine, inputs.filter, terminal, fewest, overlaps=config.overlaps)
        recorder = Recorder(config.log, folder.logs, terminal, inputs.steps)
        exams = [make_exam(config, recipe, each) for each in inputs.held_out]
        yield Parts(
            producer=producer,
            make_batch=inputs.make_batch,
            engine=engine,
            learner=learner,
            transport=deployed.transport,
            guard=Guard(limit, float32=deployed.is_float32),
            recorder=recorder,
            evaluator=Evaluator(exams, config.eval.every, recorder, terminal),
            saver=Saver(config.checkpoint, folder, inputs.identity, learner, producer.save),
            probe=probing,
            gauges=deployed.gauges,
            store=deployed.store,
        )


def training_recipe(config: Config, engine: Engine, chat: Chat, scorer: Scorer) -> Recipe:
    return Recipe(SingleTurn(chat), engine, scorer, config.rollout.sampling(chat.stop_ids), config.seed)


def make_exam(config: Config, training: Recipe, held_out: HeldOut) -> Exam:
    settings = config.eval.chosen() | held_out.settings.chosen()
    if (samples := settings.pop("samples", 1)) == 1:  # several greedy samples would all be the same
        settings.setdefault("temperature", 0.0)
    recipe = replace(training, sampling=replace(training.sampling, **settings), seed=derive_seed(config.seed, "eval"))
    return Exam(held_out.prompts, samples, Flight(recipe, config.rollout))
