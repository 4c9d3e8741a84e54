"""Draw tokens from logits, each rollout from a random stream of its own."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from rollwright.core.requests import Sampling
from rollwright.models.restriction import keep_min_p, keep_top

SETTINGS = np.dtype([("temperature", "f4"), ("top_k", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("uniforms", "f4", 2)])
"""All that decides one draw. On the device it is a row of six float32 numbers."""

_BLOCK = 128


def settings_of(sampling: Sampling) -> tuple[Any, ...]:
    """Return a record of `SETTINGS`, whose random numbers are yet to be set by `uniforms`."""
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, (1, 1)


PLAIN_SETTINGS = settings_of(Sampling(1))


class SamplerFlags(NamedTuple):
    """The parts of the sampler that some row of a batch needs. They fix the operators that it runs."""

    tempers: bool
    is_greedy: bool
    top_k: int
    """The largest top-k of any row."""
    top_p_of_all: bool
    """Some row takes its top-p set from the whole vocabulary."""
    has_min_p: bool

    @classmethod
    def of(cls, settings: NDArray[Any]) -> Self:
        temperature, top_k = settings["temperature"], settings["top_k"]
        is_greedy, of_all = temperature == 0, (settings["top_p"] < 1) & (top_k == 0)
        is_tempered = ~is_greedy & (temperature != 1)
        has_min_p = bool(settings["min_p"].any())
        return cls(bool(is_tempered.any()), bool(is_greedy.any()), int(top_k.max()), bool(of_all.any()), has_min_p)


def sample(logits: Tensor, settings: Tensor, flags: SamplerFlags) -> Tensor:
    """Draw a token for each row of `logits` [rows, vocabulary], by `settings` [rows, 6].

    Returns [rows, 2] in int32: the token, and the bits of its logprob over the whole tempered vocabulary.
    """
    temperature, top_k, top_p, min_p, uniform = settings.split([1, 1, 1, 1, 2], dim=1)
    logits = logits.float()
    probabilities = (logits / torch.where(temperature == 0, 1, temperature) if flags.tempers else logits).softmax(-1)
    weights = keep_top(probabilities, top_k, top_p, flags.top_k, flags.top_p_of_all)
    if flags.has_min_p:
        weights = keep_min_p(weights, min_p)
    tokens = _draw(weights, uniform)
    if flags.is_greedy:
        tokens = torch.where(temperature[:, 0] == 0, logits.argmax(-1), tokens)
    tokens = tokens.clamp(max=logits.shape[1] - 1)[:, None]  # NaN logits can point past the end; the logprob shows them
    return torch.cat([tokens.int(), probabilities.gather(1, tokens).log().view(torch.int32)], dim=1)


def draw(logits: Tensor, settings: NDArray[Any]) -> NDArray[np.int32]:
    """Run `sample` for `SETTINGS` that are on the host, and bring its result there."""
    on_device = torch.from_numpy(settings.copy().view(np.float32).reshape(len(settings), -1)).to(logits.device)
    return sample(logits, on_device, SamplerFlags.of(settings)).cpu().numpy()


def draw_within(logits: Tensor, settings: NDArray[Any], masks: Tensor) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Draw as `draw` does, among the tokens of `masks` [rows, vocabulary]. Also returns each set's logprob."""
    within = logits.float().masked_fill(~masks, -torch.inf)
    output = draw(within, settings)
    temperature = within.new_tensor(np.where(settings["temperature"] == 0, 1, settings["temperature"]))[:, None]
    of_sets = ((within / temperature).logsumexp(-1) - (logits.float() / temperature).logsumexp(-1)).cpu().numpy()
    output[:, 1] = (output[:, 1].view(np.float32) + of_sets).view(np.int32)
    return output, of_sets


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Choose a block of the vocabulary, then a token in it.

    One running sum over the whole vocabulary would be slower, would round rare tokens away in float32, and would
    let noise in the last bits of the logits change which of them is drawn.
    """
    if spare := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block = _invert_cdf(blocks.sum(-1), uniform[:, 0])
    return block * _BLOCK + _invert_cdf(blocks[torch.arange(len(blocks), device=block.device), block], uniform[:, 1])


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first place with some weight whose running sum reaches `uniform` [rows] times the total."""
    sums = weights.cumsum(-1).masked_fill(weights == 0, 0)
    return (sums >= uniform[:, None] * sums.amax(-1, keepdim=True)).byte().argmax(-1)


def uniforms(seeds: Any, positions: Any) -> NDArray[np.float32]:
    """[rows, 2] in (0, 1]: the two halves of output number `position` of SplitMix64, started from `seed`."""
    x = np.array(seeds, np.uint64) + (np.array(positions, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    halves = np.stack([x >> np.uint64(32), x & np.uint64(0xFFFFFFFF)], axis=1)
    return ((halves + 1.0) / 2**32).astype(np.float32)
