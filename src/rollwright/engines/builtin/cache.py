"""Keys and values, in dense rows that attention reads where they lie."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollwright.models.language_model import KeyValueShape

Owner = TypeVar("Owner", bound=Hashable)


class KVCache(Generic[Owner]):
    """For each layer, keys and values of the shape [rows, kv_heads, length, dim], or recurrent states [rows, ...].

    The rows in use are always the first ones, so a pass reads a slice and gathers nothing. Unused places hold
    zeros or old values, never uninitialised memory, where a NaN would get past the mask as 0 x NaN.
    """

    def __init__(
        self, layers: Sequence[KeyValueShape], states: Sequence[Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.owners: list[Owner] = []
        self.states = [torch.zeros(0, *state.shape, dtype=state.dtype, device=device) for state in states]
        self.keys = [torch.zeros(0, layer.heads, 0, layer.key_dim, dtype=dtype, device=device) for layer in layers]
        self.values = [torch.zeros(0, layer.heads, 0, layer.value_dim, dtype=dtype, device=device) for layer in layers]

    def keep(self, wanted: Container[Owner]) -> None:
        """Free all other owners' rows, and fill the holes from the end."""
        kept = [row for row, owner in enumerate(self.owners) if owner in wanted]
        holes = sorted(set(range(len(kept))).difference(kept))
        for hole, row in zip(holes, kept[len(kept) - len(holes) :], strict=True):
            self.owners[hole] = self.owners[row]
            for tensor in (*self.keys, *self.values, *self.states):
                tensor[hole] = tensor[row]
        del self.owners[len(kept) :]

    def writer(self, paths: Mapping[int, NDArray[np.int64]]) -> Callable[[Tensor, Tensor], None]:
        """Make a function that takes each layer's packed keys and values in turn, and fills each row from its path."""
        triples = [(row, place, source) for row, path in paths.items() for place, source in enumerate(path.tolist())]
        rows, places, sources = torch.tensor(triples, dtype=torch.int64, device=self.keys[0].device).view(-1, 3).T
        layers = zip(self.keys, self.values, strict=True)

        def write(key: Tensor, value: Tensor) -> None:
            keys, values = next(layers)
            keys[rows, :, places], values[rows, :, places] = key[sources], value[sources]

        return write

    def copy_of(self, owner: Owner, length: int) -> tuple[list[Tensor], list[Tensor]]:
        """For each layer in turn, a row's first keys and values as [length, kv_heads, dim]; and its states."""
        row = self.owners.index(owner)
        tensors = [tensor for layer in zip(self.keys, self.values, strict=True) for tensor in layer]
        keys_and_values = [each[row, :, :length].transpose(0, 1).clone() for each in tensors]
        return keys_and_values, [each[row].clone() for each in self.states]

    def resize(self, rows: int, length: int) -> None:
        """Resize one tensor at a time, so that the old and the new cache never both exist whole."""
        for tensors in (self.keys, self.values):
            for layer, old in enumerate(tensors):
                tensors[layer] = _resized(old, rows, length, len(self.owners))
        for index, old in enumerate(self.states):
            self.states[index] = _resized(old, rows, old.shape[2], len(self.owners))


def _resized(old: Tensor, rows: int, length: int, used: int) -> Tensor:
    if (old.shape[0], old.shape[2]) == (rows, length):
        return old
    new = old.new_zeros(rows, old.shape[1], length, *old.shape[3:])
    shared = min(length, old.shape[2])
    new[:used, :, :shared] = old[:used, :, :shared]
    return new
