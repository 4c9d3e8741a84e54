"""Round float32 weights to bfloat16 without erasing what training has changed.

An update is typically far smaller than the gap between two bfloat16 numbers. Rounding to the nearest takes such a
weight back to where it began. Stochastic rounding moves it a whole gap with a small probability, which is right on
average.
"""

import torch
from torch import Tensor

from rollwright.core.types import derive_seed

_DROPPED_BITS = 16
"""A bfloat16 is the upper half of a float32."""


def round_stochastically(weight: Tensor, name: str) -> Tensor:
    """Round a whole float32 tensor to bfloat16. A value that bfloat16 can hold stays as it is.

    The dither depends on the name and the position alone, so every rank, device and step rounds a value alike.
    """
    bits = weight.view(torch.int32) + _dither(name, weight.shape, weight.device)
    rounded = bits.bitwise_right_shift_(_DROPPED_BITS).to(torch.int16).view(torch.bfloat16)
    return rounded.masked_fill_(weight.isnan(), torch.nan)  # the carry can turn a NaN into a zero


def _dither(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Tabulation hashing: the XOR of one random number for each coordinate is uniform and pairwise independent."""
    generator = torch.Generator().manual_seed(derive_seed("dither", name))
    dither = torch.zeros((), dtype=torch.int32, device=device)
    for length in shape:
        table = torch.randint(1 << _DROPPED_BITS, (length,), generator=generator, dtype=torch.int32, device="cpu")
        dither = dither[..., None] ^ table.to(device)
    return dither
