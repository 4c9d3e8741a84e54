"""One request's tokens, put together from a server's replies and held to the `Engine` protocol."""

import bisect
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rollwright.core.errors import RunError
from rollwright.core.requests import FinishReason, Generation, Ids, Request, Sampling
from rollwright.core.routes import Routes, route_type
from rollwright.engines.servers.backend import ServerReply
from rollwright.models.routing import RouteShape

_FIRST_CHUNK_TOKENS = 64


class Continuation:
    """A request takes several replies if a server stops at an end token not the run's, or knows no stop strings."""

    def __init__(self, request: Request, route_shape: RouteShape | None, decode: Callable[[list[int]], str]) -> None:
        self._request, self._route_shape, self._decode = request, route_shape, decode
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._routes: list[Routes] = []
        self.finish_reason: FinishReason | None = None if request.sampling.max_new_tokens > 0 else "length"

    @property
    def sequence(self) -> Ids:
        return np.append(self._request.ids, np.array(self._ids, np.int32))

    @property
    def routed(self) -> int:
        """How many tokens have their routes."""
        return sum(len(each) for each in (self._request.routes, *self._routes) if each is not None)

    @property
    def length(self) -> int:
        return len(self._request.ids) + len(self._ids)

    def next_sampling(self, context: int | None, *, finds_stop_strings: bool) -> Sampling:
        sampling = self._request.sampling
        left = sampling.max_new_tokens - len(self._ids)
        if context is not None:
            left = min(left, context - self.length)
        if sampling.stop and not finds_stop_strings:  # doubling wastes at most half, and reads the prompt few times
            left = min(left, max(_FIRST_CHUNK_TOKENS, len(self._ids)))
        return replace(sampling, max_new_tokens=left)

    def end_at_context_limit(self) -> None:
        """A prompt that leaves no room for a reply is a failure, for which the model must not get a score."""
        if not (self._ids or len(self._request.said) or self._request.is_turn):
            raise ValueError(
                f"The server's context has no room for a reply to {self.length:,} tokens. Raise its limit in "
                "engine.options, or set data.max_prompt_tokens."
            )
        self.finish_reason = "length"

    def add(self, reply: ServerReply, asked: int) -> int:
        """Take the tokens, up to the first stop, of a reply that was `asked` for so many. Return how many those are."""
        length, sampling = self.length, self._request.sampling
        _check(reply, length)
        ids = list(reply.ids)
        if self._route_shape is not None and ids:
            context_rows = length - 1 - self.routed
            rows = 0 if reply.routes is None else len(reply.routes)
            if rows < context_rows + len(ids) and reply.finish_reason != "abort":
                raise RunError(
                    f"The server gave routes for {rows} tokens of {context_rows + len(ids)}. If it cannot record this "
                    "model's, set model.routing_replay = false."
                )
            ids = ids[: max(0, rows - context_rows)]  # a token without its routes cannot be trained
        stop = self._first_stop(ids)
        ids = ids[:stop]
        if self._route_shape is not None and reply.routes is not None and ids:
            self._routes.append(_as_recorded(reply.routes[: length - 1 - self.routed + len(ids)], self._route_shape))
        self._ids += ids
        self._logprobs += reply.logprobs[: len(ids)]
        if stop is not None:
            self.finish_reason = "stop"
        elif len(self._ids) >= sampling.max_new_tokens:
            self.finish_reason = "length"
        elif reply.finish_reason == "abort":
            self.finish_reason = "abort"
        elif reply.finish_reason == "length" and len(ids) < asked:
            self.end_at_context_limit()
        return len(ids)

    def generation(self) -> Generation:
        """The tokens so far, at version 0. The pool stamps the true version on them."""
        routes = np.concatenate(self._routes) if self._routes else None
        versions = (0,) * len(self._ids)
        return Generation(tuple(self._ids), tuple(self._logprobs), versions, self.finish_reason or "abort", routes)

    def _first_stop(self, ids: list[int]) -> int | None:
        """How many of these tokens there are up to the first stop, and with it."""
        stop_ids = self._request.sampling.stop_ids
        end = next((place + 1 for place, token in enumerate(ids) if token in stop_ids), None)

        def has_stopped(count: int) -> bool:
            return self._request.has_stop_string(self._ids + ids[:count], count, self._decode)

        if not ids or not has_stopped(end or len(ids)):
            return end
        return bisect.bisect_left(range(end or len(ids)), True, lo=1, key=has_stopped)


def _check(reply: ServerReply, length: int) -> None:
    if len(reply.ids) != len(reply.logprobs):
        raise RunError(f"The server gave {len(reply.ids)} tokens and {len(reply.logprobs)} logprobs.")
    if not reply.ids and reply.finish_reason == "stop":
        raise RunError("The server stopped, and gave no token.")
    if reply.ids and reply.prompt_tokens != length:
        raise RunError(
            f"The server read {reply.prompt_tokens} tokens where the learner has {length}. It cuts long prompts, or "
            "processes this model's images in another way."
        )
    if not all(map(math.isfinite, reply.logprobs)):
        raise RunError("The model's logits hold NaN or infinity. After training, try a lower optim.lr.")


def _as_recorded(routes: Routes, shape: RouteShape) -> Routes:
    """Servers have a row for a dense layer too. Those come first in the models that have any."""
    routes = np.sort(routes[:, -shape.routers :], axis=-1)
    if (
        routes.shape[1:] != (shape.routers, shape.top_k)
        or not 0 <= routes.min() <= routes.max() < shape.experts
        or (routes[..., 1:] == routes[..., :-1]).any()
    ):
        raise RunError(
            f"The server's routes are not {shape.top_k} of {shape.experts} experts in each of the last "
            f"{shape.routers} layers. Set model.routing_replay = false."
        )
    return routes.astype(route_type(shape.experts))
