"""Build the loop's parts from their sections of the config."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from rollwright.agents.single_turn import SingleTurn
from rollwright.api.inputs import Inputs
from rollwright.config import Config
from rollwright.data.order import PromptOrder
from rollwright.engines.builtin.engine import BuiltinEngine, SharedWeights
from rollwright.learner.local import LearnerSettings, LocalLearner
from rollwright.loop import Parts
from rollwright.models.device import Device
from rollwright.models.loading import load_policy
from rollwright.rollout.groups import GroupMaker, evaluate
from rollwright.rollout.probe import probe, require_full_logprobs
from rollwright.rollout.producer import Producer
from rollwright.runs.folder import RunFolder
from rollwright.runs.guard import Guard
from rollwright.runs.recorder import Recorder
from rollwright.runs.terminal import Terminal
from rollwright.types import derive_seed


@asynccontextmanager
async def assemble(config: Config, inputs: Inputs, folder: RunFolder, terminal: Terminal) -> AsyncIterator[Parts]:
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback(inputs.scorer.close)
        device = Device(config.model, config.engine.timeout)
        cleanup.callback(device.close)
        terminal.say(f"model    {config.model.name} on {device}")
        policy = await device.prepare(partial(load_policy, config.model, device))

        sampling = config.rollout.sampling(inputs.chat.stop_ids)
        limit = config.guard.limit(float32=device.is_float32)
        settings = LearnerSettings(
            config.algorithm, config.optim, config.learner, sampling.logprob_temperature, inputs.steps, limit
        )
        learner = LocalLearner(settings, policy, device, terminal)
        engine = BuiltinEngine(config.engine, policy, device, inputs.chat.decode, terminal)
        cleanup.push_async_callback(engine.close)
        require_full_logprobs(engine.logprob_kind, sampling)

        agent = SingleTurn(engine, inputs.chat)
        maker = GroupMaker(agent, inputs.scorer, sampling, config.rollout.samples_per_prompt, config.seed, terminal)
        order = PromptOrder(inputs.train.prompts, config.seed, shuffle=config.data.shuffle)
        recorder = Recorder(config.log, folder.logs, terminal, inputs.steps, device.peak_bytes)
        eval_sampling = replace(sampling, temperature=config.eval.temperature)
        eval_maker = replace(maker, sampling=eval_sampling, size=1, seed=derive_seed(config.seed, "eval"))

        async def evaluate_held_out(step: int) -> None:
            if inputs.held_out is not None:
                recorder.evaluation(step, inputs.held_out.name, await evaluate(eval_maker, inputs.held_out.prompts))

        yield Parts(
            producer=Producer(maker, order, config.rollout.prompts_per_step),
            engine=engine,
            learner=learner,
            transport=SharedWeights(engine),
            guard=Guard(limit, float32=device.is_float32),
            recorder=recorder,
            folder=folder,
            probe=partial(probe, agent, learner, inputs.train.prompts[0], sampling),
            evaluate=evaluate_held_out,
        )
