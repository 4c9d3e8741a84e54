"""The default agent: one prompt, one response."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from rollwright.chat.decoding import BatchDecoder
from rollwright.core.prompts import Prompt
from rollwright.core.protocols import Generate
from rollwright.core.requests import Request
from rollwright.core.types import Attempt, Rollout, Segment

if TYPE_CHECKING:
    from rollwright.chat.chat import Chat


class SingleTurn:
    can_be_interrupted = True

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat
        self._decode = BatchDecoder(chat)
        self._last: _Rendered | None = None

    async def counters(self) -> dict[str, float]:
        return {}

    async def __call__(self, attempt: Attempt, generate: Generate) -> Rollout:
        sampling, so_far = attempt.sampling, attempt.so_far
        prompt = self._render(attempt.prompt)
        form, opened, stops = prompt.reasoning_format, prompt.opens_reasoning, prompt.stops
        segment = so_far.segments[0] if so_far else prompt.context
        sampled = segment.trained_tokens
        budget = sampling.max_new_tokens - sampled
        if self._chat.context is not None:
            budget = min(budget, self._chat.context - len(segment.ids))
        is_as_given = budget == sampling.max_new_tokens and not stops
        request = Request(
            attempt.id,
            segment.ids,
            sampling if is_as_given else replace(sampling, max_new_tokens=budget, stop=(*sampling.stop, *stops)),
            attempt.seed,
            prompt_length=len(segment.ids) - sampled,
            pixels=segment.pixels,
            routes=segment.routes,
            conversation_id=attempt.conversation_id,
        )
        generation = await generate(request)
        segment, reason = segment.extended(generation), generation.finish_reason
        # A stop id is trained like any other token, but it is no part of the text.
        spoken = segment.ids[segment.mask]
        for token in sampling.stop_ids.intersection(spoken.tolist()):
            spoken = spoken[spoken != token]
        # A pause waits only briefly for what it has aborted, which is therefore handed in at once.
        text = self._chat.decode(spoken) if reason == "abort" else await self._decode(spoken)
        for end in stops:  # a text that stands in for a stop id is left out too
            text = text.partition(end)[0]
        return Rollout(
            attempt.id, (segment,), text, reason, opened, max_length=sampling.max_new_tokens, reasoning_format=form
        )

    def _render(self, prompt: Prompt) -> "_Rendered":
        """A group's rollouts begin one after another, so its prompt and images are processed once."""
        if self._last is None or self._last.prompt is not prompt:
            self._last = _Rendered(self._chat, prompt)
        return self._last


class _Rendered:
    def __init__(self, chat: "Chat", prompt: Prompt) -> None:
        self._chat, self.prompt, self._text = chat, prompt, chat.render(prompt)
        self.reasoning_format, self.opens_reasoning = chat.reasoning_after(self._text)
        self.stops = chat.stop_after(self._text)

    @cached_property
    def context(self) -> Segment:
        """The prompt's tokens. They are made on demand, since a rollout that goes on from a pause has them."""
        return self._chat.read(self.prompt, self._text)
