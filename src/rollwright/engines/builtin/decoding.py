"""One decode step: a function of tensors whose shapes and addresses stay fixed, so that CUDA can replay it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rollwright.engines.builtin import cache, sampler
from rollwright.engines.builtin.batch import ROW, DecodeBatch, Output
from rollwright.engines.builtin.cache import KVCache
from rollwright.engines.builtin.graphs import StepGraphs
from rollwright.engines.builtin.job import draw_for
from rollwright.models.blockwise import Scoring
from rollwright.models.kernels.experts import with_fixed_shapes
from rollwright.models.kernels.paged_attention import paged_kernel
from rollwright.models.language_model import PackedInputs, PackedModel
from rollwright.models.recurrence import SteppingRecurrence

T = TypeVar("T")

_SETTINGS = slice(4, 4 + sampler.SETTINGS.itemsize // 4)
"""The columns that hold the sampler's settings when a `ROW` is read as int32."""


def padded_size(rows: int) -> int:
    """Return the size of the graph that serves so many rows. The compiler would treat a single row apart."""
    step = 2 if rows <= 4 else 8 if rows <= 64 else 16 if rows <= 256 else 64
    return -(-rows // step) * step


class DecodeStep:
    """It copies the batch's rows to the device, runs the model and the sampler, and waits once for their output."""

    def __init__(self, policy: PackedModel, kv_cache: KVCache) -> None:
        self._policy, self._cache, device = policy, kv_cache, kv_cache.device
        shapes = {(each.queries, each.heads, each.key_dim, each.value_dim, cache.BLOCK_SIZE) for each in policy.layers}
        self._kernel = paged_kernel(device, policy.model.dtype, frozenset(shapes))
        self._has_switch = policy.rope_switch is not None
        self._graphs = StepGraphs() if device.type == "cuda" else None
        self._rows = self._table = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self._cache_moves = kv_cache.moves

    @property
    def nbytes(self) -> int:
        return 0 if self._graphs is None else self._graphs.nbytes

    def __call__(self, batch: DecodeBatch) -> Output:
        rows = batch.rows[: len(batch)]
        size = len(rows) if self._graphs is None else min(padded_size(len(rows)), self._cache.rows)
        self._upload(batch, size)
        if batch.with_grammar:
            return self._with_grammars(batch, size)
        flags = sampler.SamplerFlags.of(rows["settings"])
        return self._run((size, flags), partial(self._step, size, flags))[: len(rows)].cpu().numpy()

    def _with_grammars(self, batch: DecodeBatch, size: int) -> Output:
        """Decode a batch in which some job has a grammar. Masks are made on the host, so the graph has no sampler."""
        logits, routes = self._run(size, partial(self._forward, size))
        for job in batch.with_grammar:
            batch.collect(job)
        drawn = draw_for(batch.jobs, logits[: len(batch)], batch.rows["settings"][: len(batch)])
        return drawn if routes is None else np.concatenate([drawn, routes[: len(batch)].cpu().numpy()], axis=1)

    def _run(self, key: Hashable, step: Callable[[], T]) -> T:
        return step() if self._graphs is None else self._graphs.run(key, step)

    def _upload(self, batch: DecodeBatch, size: int) -> None:
        if self._table.shape != batch.table.shape or self._cache_moves != self._cache.moves:
            if self._graphs is not None:
                self._graphs.clear()
            self._rows = self._rows.new_zeros(len(batch.rows), ROW.itemsize // 4)
            self._table, self._cache_moves = self._table.new_zeros(batch.table.shape), self._cache.moves
        rows = batch.rows[:size].view(np.int32).reshape(size, -1)
        self._rows[:size].copy_(torch.from_numpy(rows), non_blocking=True)
        self._table[:size].copy_(torch.from_numpy(batch.table[:size]), non_blocking=True)

    def _step(self, size: int, flags: sampler.SamplerFlags) -> Tensor:
        logits, routes = self._forward(size)
        drawn = sampler.sample(logits, self._rows[:size, _SETTINGS].view(torch.float32), flags)
        return drawn if routes is None else torch.cat([drawn, routes], dim=1)

    def _forward(self, size: int) -> tuple[Tensor, Tensor | None]:
        """Return the logits [size, vocabulary], and the routes [size, routers x top_k] if they are recorded."""
        rows = self._rows[:size]
        tokens, positions, is_long = rows[:, :3].T.contiguous().long()
        kernel = self._kernel(self._table[:size], rows[:, 3].contiguous())
        layers = zip(self._cache.keys, self._cache.values, strict=True)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return kernel(query, key, value, *next(layers), scoring=scoring)

        inputs = PackedInputs(tokens, positions, is_long=is_long if self._has_switch else None)
        recur = SteppingRecurrence([each[:size] for each in self._cache.states])
        with with_fixed_shapes():
            hidden, routing = self._policy.hidden(inputs, attend, recur)
        return self._policy.logits(hidden), None if routing is None else routing.chosen().flatten(1).int()
