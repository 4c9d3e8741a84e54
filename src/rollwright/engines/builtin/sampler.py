"""Draw tokens from logits, each rollout from a random stream of its own."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rollwright.core.types import Sampling

_BLOCK = 128
_LIKELY_ENOUGH = 512
"""So many tokens nearly always hold a top-p set, which spares a CPU the sorting of a whole vocabulary."""


def sample(
    logits: Tensor, settings: Sequence[Sampling], seeds: Sequence[int], positions: Sequence[int]
) -> tuple[list[int], list[float]]:
    """A token for each row of `logits` [rows, vocabulary], with its logprob over the whole tempered vocabulary."""
    uniforms = torch.from_numpy(_uniforms(seeds, positions)).to(logits.device)
    rows_of = defaultdict(list)
    for row, each in enumerate(settings):
        rows_of[each.temperature, each.top_k, each.top_p].append(row)
    tokens = torch.empty(len(settings), dtype=torch.int64, device=logits.device)
    logprobs = torch.empty(len(settings), device=logits.device)
    for rows in rows_of.values():
        index = slice(None) if len(rows_of) == 1 else rows
        tokens[index], logprobs[index] = _sample_alike(logits[index].float(), settings[rows[0]], uniforms[index])
    return tokens.tolist(), logprobs.tolist()


def _sample_alike(logits: Tensor, settings: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    temperature = settings.logprob_temperature
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if settings.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        tokens = _draw(_restrict(probabilities, settings.top_k, settings.top_p), uniforms)
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN logits can point past the end; the logprob shows them
    return tokens, probabilities.gather(1, tokens[:, None]).squeeze(1).log()


def _restrict(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the top k tokens, then all but the fewest that hold `top_p` of what is left. Ties stay."""
    vocabulary = probabilities.shape[1]
    if not top_k and top_p == 1:
        return probabilities
    guess = _LIKELY_ENOUGH if probabilities.device.type == "cpu" else vocabulary
    top = probabilities.topk(min(top_k or guess, vocabulary)).values
    if not top_k and top.shape[1] < vocabulary and bool((top.sum(-1) < top_p).any()):
        top = probabilities.sort(descending=True).values
    if top_p < 1:
        mass_before = top.cumsum(-1) - top
        wanted = top_p * top.sum(-1, keepdim=True) if top_k else top_p
        top = top.masked_fill(mass_before >= wanted, torch.inf)
    return probabilities.masked_fill(probabilities < top.amin(-1, keepdim=True), 0)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Choose a block of the vocabulary, then a token in it.

    One running sum over the whole vocabulary would be slower, would round rare tokens away in float32, and would
    let noise in the last bits of the logits change which of them is drawn.
    """
    if spare := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.view(len(weights), -1, _BLOCK)
    block = _invert_cdf(blocks.sum(-1), uniforms[:, 0])
    return block * _BLOCK + _invert_cdf(blocks[torch.arange(len(blocks), device=block.device), block], uniforms[:, 1])


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first place with some weight whose running sum reaches `uniform` [rows] times the total."""
    sums = weights.cumsum(-1).masked_fill(weights == 0, 0)
    return (sums >= uniform[:, None] * sums.amax(-1, keepdim=True)).byte().argmax(-1)


def _uniforms(seeds: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """[rows, 2] in (0, 1]: the two halves of output number `position` of SplitMix64, started from `seed`."""
    x = np.array(seeds, np.uint64) + (np.array(positions, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    halves = np.stack([x >> np.uint64(32), x & np.uint64(0xFFFFFFFF)], axis=1)
    return ((halves + 1.0) / 2**32).astype(np.float32)
