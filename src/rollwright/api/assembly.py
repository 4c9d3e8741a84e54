"""Build the loop's parts from their sections of the config."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from rollwright.agents.single_turn import SingleTurn
from rollwright.api.inputs import Inputs
from rollwright.api.sources import HeldOut
from rollwright.config import Config
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.builtin.transport import CopiedWeights, SharedWeights
from rollwright.learner.config import LearnerSettings
from rollwright.learner.local import LocalLearner
from rollwright.loop import Parts
from rollwright.models.chat import Chat
from rollwright.models.config import LoraConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_policy, load_teacher
from rollwright.models.views import frozen_copy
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
from rollwright.types import derive_seed


@asynccontextmanager
async def assemble(inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    config, chat = inputs.config, inputs.chat
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.aclose)
        device = _open_device(config, terminal, cleanup)
        with_image = chat.read_sample_image() if inputs.has_images else None
        seed = derive_seed(config.seed, "lora")
        policy = await device.prepare(partial(load_policy, config.model, config.lora, device, seed, with_image))
        teacher = None
        if (name := config.algorithm.teacher) is not None:
            teacher = await device.prepare(partial(load_teacher, name, config.model, device, with_image))

        sampling = config.rollout.sampling(chat.stop_ids)
        limit = config.guard.limit(float32=device.is_float32)
        sections = config.algorithm, config.correction, config.optim, config.learner
        settings = LearnerSettings(
            *sections, sampling.logprob_temperature, inputs.steps, limit, sampling.max_new_tokens
        )
        learner = LocalLearner(settings, policy, device, terminal, teacher)
        served = policy if config.rollout.sync_interval == 1 else frozen_copy(policy)
        engine = BuiltinEngine(config.engine, served, device, chat.decode, terminal)
        cleanup.push_async_callback(engine.close)
        require_full_logprobs(engine.logprob_kind, sampling)

        recipe = training_recipe(config, engine, chat, inputs.scorer)
        flight, order = Flight(recipe, config.rollout), inputs.order()
        cleanup.push_async_callback(flight.close)
        producer = Producer(config.rollout, order, flight, engine, inputs.filter, terminal, config.algorithm.min_scored)
        recorder = Recorder(config.log, folder.logs, terminal, inputs.steps, device.peak_bytes)
        exams = [make_exam(config, recipe, each) for each in inputs.held_out]

        yield Parts(
            producer=producer,
            make_batch=inputs.make_batch,
            engine=engine,
            learner=learner,
            transport=SharedWeights(engine) if served is policy else CopiedWeights(engine, policy, served, device),
            guard=Guard(limit, float32=device.is_float32),
            recorder=recorder,
            evaluator=Evaluator(exams, config.eval.every, recorder, terminal),
            saver=Saver(config.checkpoint, folder, inputs.identity, learner, producer.save),
            probe=partial(probe, recipe.agent, learner, order[order.next_usable(0)], sampling),
        )


@asynccontextmanager
async def engine_alone(config: Config, chat: Chat, terminal: Terminal, *, with_images: bool) -> AsyncIterator[Engine]:
    """For sampling from the model as it is, with no learner."""
    async with AsyncExitStack() as cleanup:
        device = _open_device(config, terminal, cleanup)
        with_image = chat.read_sample_image() if with_images else None
        policy = await device.prepare(partial(load_policy, config.model, LoraConfig(), device, 0, with_image))
        engine = BuiltinEngine(config.engine, policy, device, chat.decode, terminal)
        cleanup.push_async_callback(engine.close)
        yield engine


def training_recipe(config: Config, engine: Engine, chat: Chat, scorer: Scorer) -> Recipe:
    return Recipe(SingleTurn(engine, chat), scorer, config.rollout.sampling(chat.stop_ids), config.seed)


def make_exam(config: Config, training: Recipe, held_out: HeldOut) -> Exam:
    settings = config.eval.chosen() | held_out.settings.chosen()
    if (samples := settings.pop("samples", 1)) == 1:  # several greedy samples would all be the same
        settings.setdefault("temperature", 0.0)
    recipe = replace(training, sampling=replace(training.sampling, **settings), seed=derive_seed(config.seed, "eval"))
    return Exam(held_out.prompts, samples, Flight(recipe, config.rollout))


def _open_device(config: Config, terminal: Terminal, cleanup: AsyncExitStack) -> Device:
    device = Device(config.model, config.engine.timeout)
    cleanup.callback(device.close)
    terminal.say(f"model    {config.model.name} on {device}")
    return device
