"""Run the model for the scheduler: a pass of prefill over some chunks, or a decode step for the batch."""

import copy
import itertools
from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rollwright.engines.builtin.batch import DecodeBatch, Output
from rollwright.engines.builtin.cache import KVCache, slots_of
from rollwright.engines.builtin.decoding import DecodeStep
from rollwright.engines.builtin.job import Job, draw_for
from rollwright.engines.builtin.scheduler import Chunk
from rollwright.models.blockwise import Scoring
from rollwright.models.costs import Flops
from rollwright.models.language_model import LanguageModel, PackedModel, PlainModel
from rollwright.models.packing import Pack
from rollwright.models.recurrence import RememberingRecurrence


class ModelRunner(Protocol):
    flops: float
    """FLOPs of all forward passes so far."""

    @property
    def nbytes(self) -> int:
        """What it holds on the device between passes, beside the cache."""

    def prefill(self, chunks: Sequence[Chunk]) -> Tensor:
        """Read the chunks, and return logits [chunks that end their context, vocabulary]."""

    def decode(self, batch: DecodeBatch) -> Output:
        """Read each row's newest token, and draw its next."""


def make_runner(policy: LanguageModel, cache: KVCache) -> ModelRunner:
    if isinstance(policy, PackedModel):
        return PackedRunner(policy, cache)
    assert isinstance(policy, PlainModel)
    return PlainRunner(policy)


class PackedRunner:
    """Runs all jobs in one forward pass, on the paged cache."""

    def __init__(self, policy: PackedModel, cache: KVCache) -> None:
        self._policy, self._cache, self._costs, self.flops = policy, cache, Flops(policy), 0.0
        self._step = DecodeStep(policy, cache)

    @property
    def nbytes(self) -> int:
        return self._step.nbytes

    def decode(self, batch: DecodeBatch) -> Output:
        self.flops += self._costs.of_pass([1] * len(batch), batch.lengths.tolist(), len(batch))
        return self._step(batch)

    def prefill(self, chunks: Sequence[Chunk]) -> Tensor:
        """Prefill as one pack, so that a prompt, and even a system message that prompts share, is computed once."""
        alike: dict[tuple[bytes, int, int], list[Job]] = {}
        for job, start, end in chunks:
            alike.setdefault((job.context.keys.tobytes(), start, end), []).append(job)
        groups, distinct = list(alike.values()), [Chunk(jobs[0], *key[1:]) for key, jobs in alike.items()]
        tokens, flat = self._policy.lay_out_chunks([(job.context, start, end) for job, start, end in distinct])
        cached, slots, sources = self._slots(tokens, groups, distinct)
        attend, layers = self._policy.kernel(tokens, self._cache.device), itertools.count()

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            self._cache.write(layer := next(layers), slots, key[sources], value[sources])
            if len(cached):
                keys, values = self._cache.read(layer, cached)
                key, value = torch.cat([key, keys.to(key.dtype)]), torch.cat([value, values.to(value.dtype)])
            return attend(query, key, value, scoring)

        recur = RememberingRecurrence(tokens, self._cache.device, [chunk.job.states for chunk in distinct])
        hidden, routing = self._policy.hidden(flat, attend_and_store, recur)
        routes, last = None if routing is None else routing.used(), {}
        for jobs, (_, start, end), path, states in zip(groups, distinct, tokens.paths, recur.states, strict=True):
            for job in jobs:
                job.computed, job.states, job.position = end, states, int(flat.positions[:, path[start:]].max()) + 1
                last[job] = int(path[-1])
                if routes is not None:
                    job.record_routes(start, routes[path[start:]])
        rows = [last[chunk.job] for chunk in chunks if not chunk.job.is_prefilling]
        sizes, lengths = [span.size for span in tokens.spans], [len(span.path) for span in tokens.spans]
        mixed = sum(end - start for _, start, end in distinct)
        self.flops += self._costs.of_pass(sizes, lengths, len(rows), flat.images, mixed=mixed)
        return self._policy.logits(hidden[rows])

    def _slots(self, tokens: Pack, groups: Sequence[Sequence[Job]], chunks: Sequence[Chunk]) -> list[Tensor]:
        """Return the slots of the cached tokens that the pack refers to, the slots to fill, and each one's token."""
        cached = np.empty(max(int(path.max()) + 1 for path in tokens.paths) - tokens.size, np.int64)
        slots, sources = [], []
        for jobs, (first, start, end), path in zip(groups, chunks, tokens.paths, strict=True):
            cached[path[:start] - tokens.size] = slots_of(first.blocks, 0, start)
            slots += [slots_of(job.blocks, start, end) for job in jobs]
            sources += [path[start:]] * len(jobs)
        distinct, firsts = np.unique(np.concatenate(slots), return_index=True)  # a shared block is filled once
        arrays = cached, distinct, np.concatenate(sources)[firsts]
        return [torch.from_numpy(each).to(self._cache.device) for each in arrays]


class PlainRunner:
    """Runs a model that is off the fast path, with a forward pass and a cache of the model's own for each job."""

    nbytes = 0

    def __init__(self, policy: PlainModel) -> None:
        self._policy, self._costs, self.flops = policy, Flops(policy), 0.0
        self._caches: WeakKeyDictionary[Job, object] = WeakKeyDictionary()

    def prefill(self, chunks: Sequence[Chunk]) -> Tensor:
        """Such a cache takes one token at a time, so each context is read whole, whatever its chunk says."""
        prefilled: dict[bytes, tuple[Tensor, object]] = {}
        logits = []
        for job, *_ in chunks:
            if (key := job.context.keys.tobytes()) not in prefilled:
                self.flops += self._costs.of_pass([job.length], [job.length], 1, filter(None, [job.request.pixels]))
                prefilled[key] = self._policy.extend(job.context, None)
            logits.append(prefilled[key][0])
            job.computed, self._caches[job] = job.length, copy.deepcopy(prefilled[key][1])
        return torch.stack(logits)

    def decode(self, batch: DecodeBatch) -> Output:
        rows, logits = batch.rows[: len(batch)], []
        for job in batch.jobs:
            batch.collect(job)
            row, self._caches[job] = self._policy.extend(job.context_of(job.length, None), self._caches[job])
            self.flops += self._costs.of_pass([1 if self._policy.caches else job.length], [job.length], 1)
            logits.append(row)
        return draw_for(batch.jobs, torch.stack(logits), rows["settings"])
