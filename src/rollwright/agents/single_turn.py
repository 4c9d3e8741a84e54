"""The default agent: one prompt, one response."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rollwright.protocols import Generate
from rollwright.types import Attempt, Prompt, Request, Rollout, Segment

if TYPE_CHECKING:
    from rollwright.models.chat import Chat


class SingleTurn:
    can_be_interrupted = True

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat
        self._last: tuple[Prompt, Segment, bool] | None = None

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        sampling, so_far = attempt.sampling, attempt.so_far
        segment, in_reasoning = (so_far.segments[0], so_far.starts_in_reasoning) if so_far else self._open(attempt)
        budget = sampling.max_new_tokens - segment.trained_tokens
        if self._chat.context is not None:
            budget = min(budget, self._chat.context - len(segment.ids))
        request = Request(
            attempt.id,
            segment.ids,
            replace(sampling, max_new_tokens=budget),
            attempt.seed,
            prompt_length=len(segment.ids) - segment.trained_tokens,
            pixels=segment.pixels,
            routes=segment.routes,
            kin=attempt.kin,
        )
        generation = await generate(request)
        segment = segment.extended(generation)
        # A stop id is trained like any other token, but it is no part of the text.
        spoken = [token for token in segment.ids[segment.mask].tolist() if token not in sampling.stop_ids]
        text, reason = self._chat.decode(spoken), generation.finish_reason
        return Rollout(attempt.id, (segment,), text, reason, in_reasoning, max_length=sampling.max_new_tokens)

    def _open(self, attempt: Attempt) -> tuple[Segment, bool]:
        """A group's rollouts begin one after another, so its prompt and images are processed once."""
        if self._last is None or self._last[0] is not attempt.prompt:
            prompt = attempt.prompt
            self._last = prompt, self._chat.read(prompt), self._chat.render(prompt).rstrip().endswith("<think>")
        return self._last[1:]
