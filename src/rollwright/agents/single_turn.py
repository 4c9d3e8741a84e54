"""The default agent: one prompt, one response."""

from dataclasses import replace

from rollwright.models.chat import Chat
from rollwright.protocols import Engine
from rollwright.types import Prompt, Request, Rollout, Sampling, Segment


class SingleTurn:
    def __init__(self, engine: Engine, chat: Chat) -> None:
        self._engine, self._chat = engine, chat
        self._last: tuple[Prompt, Segment, bool] | None = None

    async def __call__(
        self, prompt: Prompt, sampling: Sampling, rollout_id: str, seed: int, so_far: Rollout | None = None
    ) -> Rollout:
        segment, in_reasoning = (so_far.segments[0], so_far.starts_in_reasoning) if so_far else self._open(prompt)
        budget = sampling.max_new_tokens - segment.trained_tokens
        if self._chat.context is not None:
            budget = min(budget, self._chat.context - len(segment.ids))
        request = Request(
            rollout_id,
            segment.ids,
            replace(sampling, max_new_tokens=budget),
            seed,
            prompt_length=len(segment.ids) - segment.trained_tokens,
            pixels=segment.pixels,
            routes=segment.routes,
            kin=rollout_id.partition(".")[0],
        )
        generation = await self._engine.generate(request)
        segment = segment.extended(generation)
        # A stop id is trained like any other token, but it is no part of the text.
        spoken = [token for token in segment.ids[segment.mask].tolist() if token not in sampling.stop_ids]
        text, reason = self._chat.decode(spoken), generation.finish_reason
        return Rollout(rollout_id, (segment,), text, reason, in_reasoning, max_length=sampling.max_new_tokens)

    def _open(self, prompt: Prompt) -> tuple[Segment, bool]:
        """A group's rollouts begin one after another, so its prompt and images are processed once."""
        if self._last is None or self._last[0] is not prompt:
            self._last = prompt, self._chat.read(prompt), self._chat.render(prompt).rstrip().endswith("<think>")
        return self._last[1:]
