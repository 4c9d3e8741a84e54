"""One request's tokens, put together from a server's answers and held to the `Engine` protocol."""

import bisect
import math
from dataclasses import replace

import numpy as np

from rollwright.core.errors import RunError
from rollwright.core.routes import Routes
from rollwright.core.types import FinishReason, Generation, Ids, Request, Sampling
from rollwright.engines.servers.backend import Answer
from rollwright.engines.servers.spec import ServerSpec
from rollwright.models.routing import RouteShape

_FIRST_STRETCH = 64


class Continuation:
    """It takes several answers where a server stops at an end token that is not the run's, or knows no stop strings."""

    def __init__(self, request: Request, spec: ServerSpec) -> None:
        self._request, self._spec = request, spec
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

    def next_sampling(self, *, finds_stop_strings: bool) -> Sampling:
        sampling = self._request.sampling
        left = sampling.max_new_tokens - len(self._ids)
        if sampling.stop and not finds_stop_strings:  # doubling wastes at most half, and reads the prompt few times
            left = min(left, max(_FIRST_STRETCH, len(self._ids)))
        return replace(sampling, max_new_tokens=left)

    def add(self, answer: Answer) -> int:
        """Returns how many of its tokens were kept."""
        length, sampling = len(self._request.ids) + len(self._ids), self._request.sampling
        _check(answer, length)
        ids = list(answer.ids)
        if self._spec.routes is not None and ids:
            context_rows = length - 1 - self.routed
            rows = 0 if answer.routes is None else len(answer.routes)
            if rows < context_rows + len(ids) and answer.finish_reason != "abort":
                raise RunError(
                    f"The server gave routes for {rows} tokens of {context_rows + len(ids)}. If it cannot record this "
                    "model's, set model.routing_replay = false."
                )
            ids = ids[: max(0, rows - context_rows)]  # a token without its routes cannot be trained
        stop = self._first_stop(ids)
        ids = ids[:stop]
        if self._spec.routes is not None and answer.routes is not None and ids:
            self._routes.append(_as_recorded(answer.routes[: length - 1 - self.routed + len(ids)], self._spec.routes))
        self._ids += ids
        self._logprobs += answer.logprobs[: len(ids)]
        if stop is not None:
            self.finish_reason = "stop"
        elif len(self._ids) >= sampling.max_new_tokens:
            self.finish_reason = "length"
        elif answer.finish_reason == "abort":
            self.finish_reason = "abort"
        return len(ids)

    def generation(self) -> Generation:
        """At version 0: the pool knows better."""
        routes = np.concatenate(self._routes) if self._routes else None
        tokens = tuple(self._ids), tuple(self._logprobs), (0,) * len(self._ids)
        return Generation(*tokens, self.finish_reason or "abort", routes)

    def _first_stop(self, ids: list[int]) -> int | None:
        """How many of these tokens there are up to the first stop, and with it."""
        request, sampling = self._request, self._request.sampling
        end = next((place + 1 for place, token in enumerate(ids) if token in sampling.stop_ids), None)
        if not sampling.stop:
            return end
        # A server sees only the new text, but a stop string may have begun before an interruption.
        reach = max(len(stop.encode()) for stop in sampling.stop) + 4
        before = [*request.said[-reach:].tolist(), *self._ids][-reach:]

        def has_stopped(count: int) -> bool:
            text = self._spec.chat.decode(before + ids[:count])
            return any(stop in text for stop in sampling.stop)

        if not ids or not has_stopped(end or len(ids)):
            return end
        return bisect.bisect_left(range(end or len(ids)), True, lo=1, key=has_stopped)


def _check(answer: Answer, length: int) -> None:
    if len(answer.ids) != len(answer.logprobs):
        raise RunError(f"The server gave {len(answer.ids)} tokens and {len(answer.logprobs)} logprobs.")
    if not answer.ids and answer.finish_reason != "abort":
        raise RunError(f"The server has no room for a token after {length:,}. Raise its limits in engine.options.")
    if answer.ids and answer.prompt_tokens != length:
        raise RunError(
            f"The server read {answer.prompt_tokens} tokens where the learner has {length}. It cuts long prompts, or "
            "processes this model's images in another way."
        )
    if not all(map(math.isfinite, answer.logprobs)):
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
    return routes.astype(np.uint8 if shape.experts <= 256 else np.int16)
