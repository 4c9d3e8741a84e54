"""One decode step: a function of tensors whose shapes and addresses stay fixed, so that CUDA can replay it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollwright.engines.builtin import cache, sampler
from rollwright.engines.builtin.batch import ROW, DecodeBatch, Output
from rollwright.engines.builtin.cache import KVCache
from rollwright.engines.builtin.graphs import StepGraphs
from rollwright.models.blockwise import Scoring
from rollwright.models.kernels.experts import with_fixed_shapes
from rollwright.models.kernels.paged_attention import paged_kernel
from rollwright.models.language_model import PackedInputs, PackedModel
from rollwright.models.recurrence import SteppingRecurrence

_SETTINGS = slice(4, 4 + sampler.SETTINGS.itemsize // 4)
"""The columns that hold them when a `ROW` is read as int32."""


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
        flags = sampler.SamplerFlags.of(rows["settings"])
        step: Callable[[], Tensor] = partial(self._step, size, flags)
        output = step() if self._graphs is None else self._graphs.run((size, flags), step)
        return output[: len(rows)].cpu().numpy()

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
        drawn = sampler.sample(self._policy.logits(hidden), rows[:, _SETTINGS].view(torch.float32), flags)
        return drawn if routing is None else torch.cat([drawn, routing.chosen().flatten(1).int()], dim=1)
