"""One request on its way through the engine."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rollwright.types import FinishReason, Generation, Request

Decode = Callable[[Sequence[int]], str]


@dataclass(eq=False)
class Job:
    request: Request
    answer: asyncio.Future[Generation]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    @cached_property
    def prefix(self) -> bytes:
        """Equal for requests that begin from the same tokens."""
        return self.request.ids.tobytes()

    @property
    def length(self) -> int:
        return len(self.request.ids) + len(self.ids)

    @property
    def done(self) -> bool:
        """Finished, aborted, or cancelled by its caller."""
        return self.answer.done()

    def append(self, token: int, logprob: float, version: int, decode: Decode) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        sampling = self.request.sampling
        if token in sampling.stop_ids or self._reached_stop_string(decode):
            self.finish("stop")
        elif len(self.ids) >= sampling.max_new_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if not self.done:
            self.answer.set_result(Generation(tuple(self.ids), tuple(self.logprobs), tuple(self.versions), reason))

    def _reached_stop_string(self, decode: Decode) -> bool:
        if not (stops := self.request.sampling.stop):
            return False
        # A token is at least a byte. The spare tokens absorb what decoding does to the start of a text.
        tail = decode(self.ids[-max(len(stop.encode()) for stop in stops) - 4 :])
        return any(stop in tail for stop in stops)
