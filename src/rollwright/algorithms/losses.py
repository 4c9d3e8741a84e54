"""Losses per token. Every tensor here has the shape [tokens]; the caller sums and divides."""

import torch
from torch import Tensor

from rollwright.algorithms.config import AlgorithmConfig

# Past this, exp() heads for infinity, and a clipped branch's zero gradient times infinity is NaN.
MAX_LOG_RATIO = 20.0


def clipped_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate with the dual clip of Ye et al. 2020, and which tokens either clip silenced."""
    ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    bounded = torch.where(
        advantages >= 0,
        ratio.clamp(max=1 + config.clip_high),
        ratio.clamp(min=1 - config.clip_low, max=config.dual_clip),
    )
    return -advantages * bounded, bounded != ratio


def k3_kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy ‖ reference) that is never negative: e^x - x - 1 for x = reference - policy."""
    log_ratio = (reference - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
