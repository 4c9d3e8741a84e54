"""Losses per token, and their denominators. Every tensor has the shape [tokens]; the caller weights and sums them.

A policy loss names the arguments that it wants of `ARGUMENTS`, as a user's own does. Beside the loss it may return
which tokens it clipped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwright.algorithms.config import AlgorithmConfig, KlEstimator, Normalization
from rollwright.core.errors import CallFailed, RunError, Stopped
from rollwright.runtime.executor import Executor, Limits
from rollwright.runtime.plugins import require_plain

ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "entropy", "lengths", "config")

# Past this, exp() heads for infinity, and a clipped branch's zero gradient times infinity is NaN.
MAX_LOG_RATIO = 20.0

Loss = tuple[Tensor, Tensor]


def clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Loss:
    """PPO's surrogate (Schulman et al. 2017, arXiv:1707.06347) with the dual clip of Ye et al. 2020."""
    return _surrogate(safe_exp(logprobs - old_logprobs), advantages, config)


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], config: AlgorithmConfig
) -> Loss:
    """The surrogate of a sequence's geometric mean ratio (Zheng et al. 2025, arXiv:2507.18071).

    This is the paper's token form, which has the same gradient and allows an advantage for each token.
    """
    mean = sequence_mean((logprobs - old_logprobs).detach(), lengths)
    return _surrogate(safe_exp(mean + (logprobs - logprobs.detach())), advantages, config)


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Loss:
    """The ratio is clipped as a weight, so every token keeps a gradient (MiniMax 2025, arXiv:2506.13585)."""
    ratio = safe_exp(logprobs - old_logprobs).detach()
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weight * advantages * logprobs, weight != ratio


def oreal(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Loss:
    """The surrogate, and cross-entropy on the better rollouts (Lyu et al. 2025, arXiv:2502.06781).

    As in XTuner, there is no token-level reward model.
    """
    loss, was_clipped = clipped(logprobs, old_logprobs, advantages, config)
    return loss - logprobs * (advantages > 0), was_clipped


def cross_entropy(logprobs: Tensor) -> Loss:
    """The loss of supervised training."""
    return -logprobs, torch.zeros_like(logprobs)


BUILTINS: dict[str, Callable[..., Any]] = {
    "clipped": clipped,
    "gspo": gspo,
    "cispo": cispo,
    "oreal": oreal,
    "cross_entropy": cross_entropy,
}


def load_loss(config: AlgorithmConfig) -> Executor:
    limits = Limits(config.timeout, "algorithm.timeout", holds_up_stop=True)
    loss = Executor(config.loss, "loss", limits, builtins=BUILTINS, offers=ARGUMENTS)
    require_plain(loss.function, "loss")
    return loss


def per_token(
    function: Executor, logprobs: Tensor, old: Tensor, advantages: Tensor, entropy: Tensor, **rest: Any
) -> Loss:
    """Call a loss, which may be a user's. All the tensors are [tokens]."""
    offered = {"logprobs": logprobs, "old_logprobs": old, "advantages": advantages, "entropy": entropy, **rest}

    def on_its_thread(start: Callable[[], Any]) -> Any:
        with torch.enable_grad(), torch.cuda.device_of(logprobs):  # PyTorch keeps both for each thread
            return start()

    try:
        result = function.call_blocking(wrapper=on_its_thread, **offered)
    except (CallFailed, Stopped) as error:  # not a plain stop, since the step may have changed the weights already
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise error.__cause__ from None
        raise RunError(f"algorithm.loss failed. {error}") from error
    loss, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(old))
    if not isinstance(loss, Tensor) or loss.shape != old.shape or not loss.requires_grad:
        raise RunError(
            f"algorithm.loss must give a tensor with a gradient and an entry for each of the {len(old)} tokens, "
            f"not yet summed, but it gave {loss!r:.120}."
        )
    return loss, clipped


def kl(logprobs: Tensor, reference: Tensor, estimator: KlEstimator) -> Tensor:
    """Schulman's estimates of KL(policy ‖ reference), from tokens that the policy drew."""
    gap = (logprobs - reference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if estimator == "k1":
        return gap
    return gap.square() / 2 if estimator == "k2" else (-gap).expm1() + gap


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error. A value gains nothing by moving further than `clip` within a step."""
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def denominators(
    lengths: Sequence[int], advantages: Sequence[float], kind: Normalization, max_new_tokens: int
) -> list[int]:
    """Return what each rollout's loss is divided by. It is fixed for a whole update, before that is split."""
    if kind == "token":
        return [sum(lengths)] * len(lengths)
    if kind == "sign":
        signs = np.sign(advantages)
        tokens = {sign: int(np.sum(lengths, where=signs == sign)) for sign in (-1, 0, 1)}
        return [tokens[sign] for sign in signs]
    rollouts = sum(length > 0 for length in lengths)
    return [rollouts * (max_new_tokens if kind == "constant" else length) for length in lengths]


def sequence_sum(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Return for each token the sum over its sequence."""
    sums = torch.stack([each.sum() for each in values.split(list(lengths))])
    return sums.repeat_interleave(torch.tensor(lengths, device=values.device), output_size=len(values))


def sequence_mean(values: Tensor, lengths: Sequence[int]) -> Tensor:
    return sequence_sum(values, lengths) / sequence_sum(torch.ones_like(values), lengths)


def safe_exp(log_ratio: Tensor) -> Tensor:
    """Return the probability ratio, held within exp(±`MAX_LOG_RATIO`)."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Loss:
    bounded = torch.where(
        advantages >= 0,
        ratio.clamp(max=1 + config.clip_high),
        ratio.clamp(min=1 - config.clip_low, max=config.dual_clip),
    )
    return -advantages * bounded, bounded != ratio
