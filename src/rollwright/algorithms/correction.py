"""Importance weights, for tokens that were sampled by other weights or other kernels than the learner's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollwright.algorithms.config import CorrectionConfig
from rollwright.algorithms.losses import safe_exp, sequence_mean, sequence_sum


class Correction(NamedTuple):
    """Each token's weight, and whether that was truncated, masked or vetoed. All have the shape [tokens]."""

    weights: Tensor
    truncated: Tensor
    masked: Tensor
    vetoed: Tensor


def correct(learner: Tensor, sampler: Tensor, lengths: Sequence[int], config: CorrectionConfig) -> Correction:
    """Compare the logprobs [tokens] of consecutive sequences of `lengths`. The learner's are before any update."""
    gaps = learner - sampler
    if config.level == "token":
        log_ratios = gaps
    elif config.level == "sequence":
        log_ratios = sequence_sum(gaps, lengths)
    elif config.level == "geometric":
        log_ratios = sequence_mean(gaps, lengths)
    else:
        log_ratios = torch.zeros_like(gaps)
    ratios = safe_exp(log_ratios)

    bounded = ratios if config.mode == "mask" else ratios.clamp(config.truncate_low, config.truncate_high)
    masked = _outside(ratios, config.mask_low, config.mask_high) & (config.mode != "truncate")
    vetoed = sequence_sum(_outside(gaps.exp(), config.veto_low, config.veto_high), lengths) > 0
    return Correction(bounded.masked_fill(masked | vetoed, 0), bounded != ratios, masked, vetoed)


def _outside(ratios: Tensor, low: float, high: float | None) -> Tensor:
    return (ratios < low) | (ratios > (high or torch.inf))
