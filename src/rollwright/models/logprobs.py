"""Logprobs of chosen tokens, without ever holding tokens x vocabulary logits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwright.models.host_memory import SLAB_BYTES

CHUNK_BYTES = {"cpu": SLAB_BYTES, "cuda": 512 << 20}
"""The size of one chunk's logits."""
KEPT_CHUNKS = {"cpu": 7, "cuda": 2}
"""How many chunks, the last ones, keep their probabilities for the backward pass. The others are computed again."""
_CACHED_BYTES = 2 << 20
"""A CPU goes through a chunk in parts of this size, which stay in its cache."""


class Scores(NamedTuple):
    """What a model says of a micro-batch's trained tokens, in float32."""

    logprobs: Tensor
    """[trained tokens], as is the entropy."""
    entropy: Tensor
    rerouted: Tensor | None = None
    """[computed tokens]: the share of routers that would not have chosen the experts that were replayed."""
    values: Tensor | None = None
    """[trained tokens]: a value head's estimate, made before each token was drawn."""

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        logprobs, entropy = torch.cat([part.logprobs for part in parts]), torch.cat([part.entropy for part in parts])
        rerouted = [part.rerouted for part in parts if part.rerouted is not None]
        values = [part.values for part in parts if part.values is not None]
        return cls(logprobs, entropy, *(torch.cat(each) if each else None for each in (rerouted, values)))


def score_in_chunks(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, temperature: float, vocabulary: int
) -> Scores:
    """Score `targets` [tokens] by the logits that `head` makes of `hidden` [tokens, width]. They are overwritten."""

    def score(rows: Tensor, ids: Tensor) -> Scores:
        logits = head(rows).float()
        tempered = logits if temperature == 1 else logits / temperature
        return Scores(*_Pick.apply(tempered, ids))  # type: ignore[no-untyped-call]

    kind = "cuda" if hidden.is_cuda else "cpu"
    size = max(1, CHUNK_BYTES[kind] // (4 * vocabulary))
    chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
    return Scores.join(
        [
            checkpoint(score, rows, ids, use_reentrant=False, preserve_rng_state=False)
            if index < len(chunks) - KEPT_CHUNKS[kind] and torch.is_grad_enabled()
            else score(rows, ids)
            for index, (rows, ids) in enumerate(chunks)
        ]
    )


class _Pick(torch.autograd.Function):
    """log_softmax and gather in one, which turns the logits in place into probabilities and then the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, parts = logits.data, []  # with a version of its own, which no view of the logits shares
        size = max(1, _CACHED_BYTES // logits[0].nbytes) if logits.is_cpu else len(logits)
        for rows, ids in zip(probabilities.split(size), targets.split(size), strict=True):
            shares = rows.sub_(rows.amax(-1, keepdim=True)).softmax(-1)
            total = -shares.amax(-1).log()  # the log-sum-exp, since the largest logit is now 0
            picked = rows.gather(1, ids[:, None]).squeeze(1) - total
            parts.append(Scores(picked, total - rows.mul_(shares).nansum(-1)))  # 0 x -inf is NaN
            rows.copy_(shares)
        picked, entropy, *_ = Scores.join(parts)
        ctx.save_for_backward(probabilities, targets, entropy)
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        probabilities, targets, entropy = ctx.saved_tensors
        of_picked, of_entropy = grads
        grad = (torch.zeros_like(entropy) if of_picked is None else of_picked)[:, None]
        factor = -grad
        if of_entropy is not None:  # d entropy / d logit = -p (log p + entropy)
            logs = probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log_()
            factor = logs.add_(entropy[:, None]).mul_(-of_entropy[:, None]).add_(factor)
        return probabilities.mul_(factor).scatter_add_(1, targets[:, None], grad), None
