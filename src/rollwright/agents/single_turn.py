"""The default agent: one prompt, one response."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rollwright.core.protocols import Generate
from rollwright.core.reasoning import ReasoningFormat
from rollwright.core.types import Attempt, Prompt, Request, Rollout, Segment

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat


class SingleTurn:
    can_be_interrupted = True

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat
        self._last_rendered: tuple[Prompt, ReasoningFormat, bool, tuple[str, ...]] | None = None
        self._last_read: tuple[Prompt, Segment] | None = None

    async def counters(self) -> dict[str, float]:
        return {}

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        sampling, so_far = attempt.sampling, attempt.so_far
        form, opened, stops = self._render(attempt.prompt)
        segment = so_far.segments[0] if so_far else self._read(attempt.prompt)
        budget = sampling.max_new_tokens - segment.trained_tokens
        if self._chat.context is not None:
            budget = min(budget, self._chat.context - len(segment.ids))
        request = Request(
            attempt.id,
            segment.ids,
            replace(sampling, max_new_tokens=budget, stop=(*sampling.stop, *stops)),
            attempt.seed,
            prompt_length=len(segment.ids) - segment.trained_tokens,
            pixels=segment.pixels,
            routes=segment.routes,
            conversation_id=attempt.conversation_id,
        )
        generation = await generate(request)
        segment = segment.extended(generation)
        # A stop id is trained like any other token, but it is no part of the text.
        spoken = [token for token in segment.ids[segment.mask].tolist() if token not in sampling.stop_ids]
        text, reason = self._chat.decode(spoken), generation.finish_reason
        for end in stops:  # and neither is a text that stands in for one
            text = text.partition(end)[0]
        return Rollout(
            attempt.id, (segment,), text, reason, opened, max_length=sampling.max_new_tokens, reasoning_format=form
        )

    def _render(self, prompt: Prompt) -> tuple[ReasoningFormat, bool, tuple[str, ...]]:
        """Return the reasoning's format, whether the response starts in it, and the texts that end the turn."""
        if self._last_rendered is None or self._last_rendered[0] is not prompt:
            text = self._chat.render(prompt)
            self._last_rendered = prompt, *self._chat.reasoning_after(text), self._chat.stop_after(text)
        return self._last_rendered[1:]

    def _read(self, prompt: Prompt) -> Segment:
        """A group's rollouts begin one after another, so its prompt and images are processed once."""
        if self._last_read is None or self._last_read[0] is not prompt:
            self._last_read = prompt, self._chat.read(prompt)
        return self._last_read[1]
