"""Keep the keys and values of conversations that are between turns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollwright.engines.builtin.job import Job
from rollwright.models.packing import Keys, shared_length


@dataclass(frozen=True, eq=False)
class Block:
    """Some tokens' keys and values: for each layer in turn, both as [tokens, kv_heads, dim]."""

    tensors: Sequence[Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])


@dataclass(frozen=True, eq=False)
class CachedTurn:
    conversation_id: str | None
    keys: Keys
    prefix: Block
    """One object for all the entries that begin with the same prompt."""
    own: Block
    states: Sequence[Tensor]
    """The recurrent layers' states after the last token."""

    def first(self, count: int, tensor: int) -> Tensor:
        """The rows for the first `count` tokens of the tensor with this index."""
        own_count = max(0, count - len(self.prefix))
        return torch.cat([self.prefix.tensors[tensor][:count], self.own.tensors[tensor][:own_count]])


class PrefixCache:
    """It takes only the part of the budget that running requests leave, and the oldest entries give way."""

    def __init__(self, state_tokens: int, max_entries: int) -> None:
        self._state_tokens, self._max_entries = state_tokens, max_entries
        self._entries: list[CachedTurn] = []

    @property
    def tokens(self) -> int:
        prefixes = {entry.prefix for entry in self._entries}
        return sum(map(len, prefixes)) + sum(len(entry.own) + self._state_tokens for entry in self._entries)

    def prefix_like(self, keys: Keys) -> Block | None:
        for entry in self._entries:
            if len(entry.prefix) == len(keys) == shared_length(entry.keys, keys):
                return entry.prefix
        return None

    def put(self, entry: CachedTurn) -> None:
        """Add a turn, in place of the earlier turn of its conversation."""
        self._entries = [
            each
            for each in self._entries
            if each.conversation_id != entry.conversation_id or shared_length(each.keys, entry.keys) < len(each.keys)
        ]
        self._entries.append(entry)

    def find(self, job: Job) -> tuple[CachedTurn, int] | None:
        """The entry that has the most of a job's tokens, and how many. At least one is left to prefill."""
        keys, pixels = job.context.keys[:-1], job.request.pixels
        fewest = 1 if pixels is None else int(pixels.places[-1]) + 1
        found = [
            (each, shared_length(each.keys, keys))
            for each in self._entries
            if each.conversation_id == job.request.conversation_id
        ]
        # A recurrent state is known at the end alone.
        usable = [(each, size) for each, size in found if size >= max(fewest, len(each.keys) if each.states else 0)]
        return max(usable, key=lambda pair: pair[1], default=None)

    def shrink_to(self, tokens: int) -> None:
        while self._entries and (len(self._entries) > self._max_entries or self.tokens > tokens):
            del self._entries[0]

    def clear(self) -> None:
        self._entries = []
