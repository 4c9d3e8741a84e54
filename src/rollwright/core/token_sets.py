"""The tokens that a grammar allowed at one position, in a form that is small enough to keep for every token."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Allowed(NamedTuple):
    tokens: bytes
    """A bit for each token of the vocabulary, the lowest bit first, compressed by zlib."""
    logprob: float
    """The log of the probability that the sampler gave to all of them together."""


@lru_cache(maxsize=256)
def compress(bitmask: bytes) -> bytes:
    """A grammar comes back to the same few sets, so its tokens share these objects."""
    return zlib.compress(bitmask, 1)


def as_mask(tokens: bytes, vocabulary: int) -> NDArray[np.bool_]:
    """Return [vocabulary]. A model's head may have more rows than its tokenizer has tokens, and none of those is in."""
    bits = np.frombuffer(zlib.decompress(tokens), np.uint8)
    return np.unpackbits(bits, count=vocabulary, bitorder="little").view(np.bool_)
