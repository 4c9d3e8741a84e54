"""The cache's tensors: keys and values in blocks, and a row of recurrent states for each job that decodes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwright.models.language_model import KeyValueShape

BLOCK_SIZE = 32
"""The tokens in a block."""
STATES_SHARE = 0.5
"""Recurrent states take at most this share of the cache's memory, and keys and values have the rest."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def slots_of(blocks: NDArray[np.int32], start: int, end: int) -> NDArray[np.int64]:
    """Return where a sequence's tokens from `start` to `end` lie, counted in tokens from the cache's beginning."""
    places = np.arange(start, end)
    return blocks[places // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + places % BLOCK_SIZE


def stored_itemsize(device_type: str, itemsize: int) -> int:
    """Return the bytes of one cached number, given those of the compute type.

    A CPU's kernel gives scores in the cache's type, and they must be float32, as those of the learner are.
    """
    return 4 if device_type == "cpu" else itemsize


class KVCache:
    """Each layer has keys [blocks, kv_heads, dim, BLOCK_SIZE] and values [blocks, kv_heads, BLOCK_SIZE, dim].

    Unused places hold zeros or old values, never uninitialised memory, where a NaN would get past a mask as 0 x NaN.
    """

    def __init__(
        self, layers: Sequence[KeyValueShape], states: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        like = torch.zeros(0, device=device, dtype=torch.float32 if stored_itemsize(device.type, 2) == 4 else dtype)
        self.keys = [like.new_zeros(0, layer.heads, layer.key_dim, BLOCK_SIZE) for layer in layers]
        self.values = [like.new_zeros(0, layer.heads, BLOCK_SIZE, layer.value_dim) for layer in layers]
        self.states = [like.new_zeros(0, *state.shape, dtype=state.dtype) for state in states]
        self.device, self.blocks, self.rows = device, 0, 0
        self.moves = 0
        """How often the tensors have moved. A CUDA graph holds their addresses."""

    @property
    def block_bytes(self) -> int:
        return sum(each.shape[1:].numel() * each.itemsize for each in (*self.keys, *self.values))

    @property
    def row_bytes(self) -> int:
        return sum(each.shape[1:].numel() * each.itemsize for each in self.states)

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes + self.rows * self.row_bytes

    def resize_blocks(self, blocks: int) -> None:
        self.blocks = blocks
        self._resize(self.keys, blocks)
        self._resize(self.values, blocks)

    def resize_rows(self, rows: int) -> None:
        self.rows = rows
        self._resize(self.states, rows)

    def copy_blocks(self, copies: Mapping[int, int]) -> None:
        """Fill each block from its source, as that was before any of these copies."""
        if copies:
            targets, sources = torch.tensor([list(copies), list(copies.values())], device=self.device)
            for tensor in (*self.keys, *self.values):
                tensor[targets] = tensor[sources]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Store `key` and `value` [tokens, kv_heads, dim] in `slots` [tokens]."""
        keys, values, blocks, places = self.keys[layer], self.values[layer], slots // BLOCK_SIZE, slots % BLOCK_SIZE
        keys[blocks, :, :, places], values[blocks, :, places] = key.to(keys.dtype), value.to(values.dtype)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        blocks, places = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        return self.keys[layer][blocks, :, :, places], self.values[layer][blocks, :, places]

    def states_of(self, row: int) -> list[Tensor]:
        return [each[row] for each in self.states]

    def set_states(self, row: int, states: Sequence[Tensor]) -> None:
        for stored, state in zip(self.states, states, strict=True):
            stored[row] = state

    def _resize(self, tensors: list[Tensor], size: int) -> None:
        """Resize one tensor at a time, so that the old and the new cache never both exist whole."""
        for index, old in enumerate(tensors):
            self.moves += 1
            tensors[index] = new = old.new_zeros(size, *old.shape[1:])
            new[: len(old)] = old[:size]
