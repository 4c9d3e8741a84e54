"""Build the loop's parts from their sections of the config."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from rollwright.agents.single_turn import SingleTurn
from rollwright.api.inputs import Inputs
from rollwright.config import Config
from rollwright.data.order import PromptOrder
from rollwright.engines.builtin.engine import BuiltinEngine
from rollwright.engines.builtin.transport import CopiedWeights, SharedWeights
from rollwright.learner.local import LearnerSettings, LocalLearner
from rollwright.loop import Parts
from rollwright.models.device import Device
from rollwright.models.loading import load_policy
from rollwright.models.views import frozen_copy
from rollwright.rollout.evaluation import Evaluator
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
async def assemble(config: Config, inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.close)
        device = Device(config.model, config.engine.timeout)
        cleanup.callback(device.close)
        terminal.say(f"model    {config.model.name} on {device}")
        with_image = inputs.chat.read_sample_image() if inputs.has_images else None
        seed = derive_seed(config.seed, "lora")
        policy = await device.prepare(partial(load_policy, config.model, config.lora, device, seed, with_image))

        sampling = config.rollout.sampling(inputs.chat.stop_ids)
        limit = config.guard.limit(float32=device.is_float32)
        sections = config.algorithm, config.correction, config.optim, config.learner
        settings = LearnerSettings(*sections, sampling.logprob_temperature, inputs.steps, limit)
        learner = LocalLearner(settings, policy, device, terminal)
        served = policy if config.rollout.sync_interval == 1 else frozen_copy(policy)
        engine = BuiltinEngine(config.engine, served, device, inputs.chat.decode, terminal)
        cleanup.push_async_callback(engine.close)
        require_full_logprobs(engine.logprob_kind, sampling)

        recipe = Recipe(SingleTurn(engine, inputs.chat), inputs.scorer, sampling, config.seed)
        flight = Flight(recipe, config.rollout)
        cleanup.push_async_callback(flight.close)
        order = PromptOrder(inputs.train.prompts, config.seed, shuffle=config.data.shuffle)
        producer = Producer(config.rollout, order, flight, engine, inputs.filter, terminal)
        recorder = Recorder(config.log, folder.logs, terminal, inputs.steps, device.peak_bytes)
        eval_sampling = replace(sampling, temperature=config.eval.temperature)
        eval_recipe = replace(recipe, sampling=eval_sampling, seed=derive_seed(config.seed, "eval"))

        yield Parts(
            producer=producer,
            engine=engine,
            learner=learner,
            transport=SharedWeights(engine) if served is policy else CopiedWeights(engine, policy, served, device),
            guard=Guard(limit, float32=device.is_float32),
            recorder=recorder,
            evaluator=Evaluator(
                inputs.held_out, config.eval.every, Flight(eval_recipe, config.rollout), recorder, terminal
            ),
            saver=Saver(config.checkpoint, folder, inputs.identity, learner, producer.save),
            probe=partial(probe, recipe.agent, learner, inputs.train.prompts[0], sampling),
        )
