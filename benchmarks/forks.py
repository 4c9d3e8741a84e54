"""The learner's time on conversations with forks, against training each call as a sequence of its own."""

import argparse
import asyncio
import math
import random
import time
from dataclasses import replace
from unittest.mock import patch

from workloads import MODEL

from rollwright.agents.config import AgentConfig
from rollwright.algorithms.config import AlgorithmConfig, CorrectionConfig
from rollwright.chat.chat import Chat
from rollwright.chat.loading import load_chat
from rollwright.contracts.agents import play, scripted
from rollwright.core.protocols import Progress
from rollwright.core.types import Attempt, Batch, Example, Generation, Request, Sampling, Segment
from rollwright.extensions import Policy, Prompt
from rollwright.learner.batching import TokenBudget
from rollwright.learner.config import LearnerConfig, LearnerSettings, OptimConfig
from rollwright.learner.learner import LocalLearner
from rollwright.models.config import LoraConfig, ModelConfig
from rollwright.models.device import Device
from rollwright.models.loading import load_policy

TURNS, FORKS = 8, (2, 5)
TASK, REPLY, RESULT = 128, 32, 32
"""In words, each of which is one token."""
WORDS = ("the", "file", "test", "run", "line", "value", "error", "read", "list", "time", "code", "name")


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


async def converse(prompt: Prompt, policy: Policy) -> None:
    """After two of its turns it asks a question on the side, which the conversation does not keep."""
    rng, messages = random.Random(policy.seed), prompt.messages
    for turn in range(TURNS):
        messages.append((await policy.chat(messages)).message)
        if turn in FORKS:
            await policy.chat([*messages, {"role": "user", "content": words(rng, RESULT)}])
        messages.append({"role": "user", "content": words(rng, RESULT)})


async def examples(chat: Chat, seed: int) -> tuple[list[Example], list[Example]]:
    """One rollout, by its segments and by its calls. The replies are made up, which the learner's time cannot tell."""
    rng, calls = random.Random(-seed), []
    generate = scripted(chat, [words(rng, REPLY) for _ in range(TURNS + len(FORKS))])

    async def noting(request: Request) -> Generation:
        calls.append(Segment.of_context(request.ids).extended(generation := await generate(request)))
        return generation

    attempt = Attempt(
        f"0.{seed}", Prompt("task", words(random.Random(0), TASK)), Sampling(10_000, stop_ids=chat.stop_ids), seed
    )
    rollout = await play(AgentConfig(name=converse), chat, attempt, noting)
    by_segment, by_call = (
        [Example(each, (-1) ** seed, rollout.id) for each in own] for own in (rollout.segments, calls)
    )
    return by_segment, by_call


async def measure(rollouts: int, device_name: str) -> None:
    config = ModelConfig(name=MODEL, device=device_name)
    device, chat = Device(config), load_chat(config)
    policy = load_policy(config, LoraConfig(), device, 0, None)
    sections = AlgorithmConfig(), CorrectionConfig(), OptimConfig(lr=1e-12), LearnerConfig()
    settings = LearnerSettings(*sections, 1.0, 10, math.inf, 10_000)
    made = [await examples(chat, seed) for seed in range(1, rollouts + 1)]
    shared, apart = ([each for pair in made for each in pair[side]] for side in (0, 1))
    learner = LocalLearner(settings, policy, device, Progress())

    async def seconds(name: str, group: list[Example], layout: TokenBudget) -> float:
        with patch.object(learner, "_stepper", replace(learner._stepper, layout=layout)):
            began = time.perf_counter()
            metrics = (await learner.update(Batch(1, [group]))).metrics
        spent, tokens, norm = time.perf_counter() - began, metrics["tokens/computed"], metrics["optim/grad_norm"]
        print(f"{name}: {len(group)} sequences, {tokens:,} tokens, {spent:.1f} s, gradient norm {norm:.5g}", flush=True)
        return spent

    await seconds("warm-up", apart[:1], learner.layout)
    fast = await seconds("shared", shared, learner.layout)
    slow = await seconds("each call alone", apart, replace(learner.layout, budget=1))
    print(f"{slow / fast:.2f} times as fast")
    device.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    asyncio.run(measure(args.rollouts, args.device))


if __name__ == "__main__":
    main()
