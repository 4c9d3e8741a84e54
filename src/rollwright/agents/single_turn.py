"""The default agent: one prompt, one response."""

import functools
from dataclasses import replace

from rollwright.models.chat import Chat
from rollwright.protocols import Engine
from rollwright.types import Prompt, Request, Rollout, Sampling, Segment


class SingleTurn:
    def __init__(self, engine: Engine, chat: Chat) -> None:
        self._engine, self._chat = engine, chat
        self._encode = functools.lru_cache(maxsize=1)(chat.encode)  # a group's rollouts begin one after another

    async def __call__(self, prompt: Prompt, sampling: Sampling, rollout_id: str, seed: int) -> Rollout:
        rendered = self._chat.render(prompt)
        ids = self._encode(rendered)
        if self._chat.context is not None:
            sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, self._chat.context - len(ids)))
        generation = await self._engine.generate(Request(rollout_id, ids, sampling, seed))
        # A stop id is trained like any other token, but it is no part of the text.
        spoken = [token for token in generation.ids if token not in sampling.stop_ids]
        return Rollout(
            id=rollout_id,
            segments=(Segment.of_context(ids).extended(generation),),
            response=self._chat.decode(spoken),
            finish_reason=generation.finish_reason,
            starts_in_reasoning=rendered.rstrip().endswith("<think>"),
        )
