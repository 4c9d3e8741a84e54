"""Keys and values, in dense rows that attention reads where they lie."""

from collections.abc import Container, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from rollwright.models.policy import KeyValueShape

Owner = TypeVar("Owner", bound=Hashable)


class Rows(Generic[Owner]):
    """For each layer, keys and values of the shape [rows, kv_heads, length, dim].

    The rows in use are always the first ones, so a pass reads a slice and gathers nothing. Unused places hold
    zeros or old values, never uninitialised memory, where a NaN would get past the mask as 0 x NaN.
    """

    def __init__(self, layers: Sequence[KeyValueShape], dtype: torch.dtype, device: torch.device) -> None:
        self.owners: list[Owner] = []
        self.keys = [torch.zeros(0, layer.heads, 0, layer.key_dim, dtype=dtype, device=device) for layer in layers]
        self.values = [torch.zeros(0, layer.heads, 0, layer.value_dim, dtype=dtype, device=device) for layer in layers]

    def keep(self, wanted: Container[Owner]) -> None:
        """Free all other owners' rows, and fill the holes from the end."""
        kept = [row for row, owner in enumerate(self.owners) if owner in wanted]
        holes = sorted(set(range(len(kept))).difference(kept))
        for hole, row in zip(holes, kept[len(kept) - len(holes) :], strict=True):
            self.owners[hole] = self.owners[row]
            for tensor in (*self.keys, *self.values):
                tensor[hole] = tensor[row]
        del self.owners[len(kept) :]

    def resize(self, rows: int, length: int) -> None:
        """One tensor at a time, so that the old and the new cache never both exist whole."""
        for tensors in (self.keys, self.values):
            for layer, old in enumerate(tensors):
                tensors[layer] = _resized(old, rows, length, len(self.owners))


def _resized(old: Tensor, rows: int, length: int, used: int) -> Tensor:
    if (old.shape[0], old.shape[2]) == (rows, length):
        return old
    new = old.new_zeros(rows, old.shape[1], length, old.shape[3])
    shared = min(length, old.shape[2])
    new[:used, :, :shared] = old[:used, :, :shared]
    return new
