"""One request on its way through the engine."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rollwright.core.routes import Routes, join_routes, resolve_routes
from rollwright.core.types import FinishReason, Generation, Request
from rollwright.models.packing import Context

Decode = Callable[[Sequence[int]], str]


@dataclass(eq=False)
class Job:
    request: Request
    result: asyncio.Future[Generation]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)
    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float | None = None
    first_token_at: float | None = None

    @cached_property
    def context(self) -> Context:
        return Context(self.request.ids, self.request.pixels, resolve_routes(self.request.routes))

    @cached_property
    def prefix_length(self) -> int:
        """Where the prefix that it may share ends, and its own tokens begin."""
        return self.request.prompt_length or len(self.request.ids)

    @cached_property
    def prefix_key(self) -> bytes:
        """A key that is equal for requests whose prompts are the same in tokens, images and routes."""
        return self.context.keys[: self.prefix_length].tobytes()

    @cached_property
    def input_key(self) -> bytes:
        """A key for all that the request holds. It differs from `prefix_key` in a rollout that goes on."""
        return self.context.keys.tobytes()

    @property
    def max_own_tokens(self) -> int:
        return len(self.request.ids) - self.prefix_length + self.request.sampling.max_new_tokens

    @property
    def length(self) -> int:
        return len(self.request.ids) + len(self.ids)

    @property
    def processed(self) -> Context:
        """All that the model has processed, which leaves out the last new token."""
        ids = np.append(self.request.ids, np.array(self.ids[:-1], np.int32))
        return Context(ids, self.request.pixels, resolve_routes(join_routes(self.context.routes, *self.routes)))

    @property
    def done(self) -> bool:
        """Whether it has finished, been aborted, or been cancelled by its caller."""
        return self.result.done()

    def append(self, token: int, logprob: float, version: int, routes: Routes | None, decode: Decode) -> None:
        """Add a sampled token. `routes` are those of the tokens that were processed to draw it."""
        if routes is not None:
            self.routes.append(routes)
        if not self.ids:
            self.first_token_at = time.monotonic()
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        sampling = self.request.sampling
        if token in sampling.stop_ids or self.request.has_stop_string(self.ids, 1, decode):
            self.finish("stop")
        elif len(self.ids) >= sampling.max_new_tokens:
            self.finish("length")

    def restart(self) -> None:
        """Forget the sampled tokens. The same seed draws them again."""
        self.ids, self.logprobs, self.versions, self.routes = [], [], [], []

    def finish(self, reason: FinishReason) -> None:
        if self.done:
            return
        now = time.monotonic()
        admitted_at = self.admitted_at or now
        queued, prefill = admitted_at - self.arrived_at, (self.first_token_at or now) - admitted_at
        ids, logprobs, versions = tuple(self.ids), tuple(self.logprobs), tuple(self.versions)
        self.result.set_result(Generation(ids, logprobs, versions, reason, join_routes(*self.routes), queued, prefill))
