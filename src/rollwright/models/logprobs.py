"""Logprobs of chosen tokens, without ever holding tokens x vocabulary logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollwright.models.compiler import Compiled, mark_tokens
from rollwright.models.host_memory import SLAB_BYTES
from rollwright.models.restriction import Restriction

CHUNK_BYTES = {"cpu": SLAB_BYTES, "cuda": 512 << 20}
"""The size of one chunk's logits."""
KEPT_CHUNKS = {"cpu": 7, "cuda": 2}
"""How many chunks, the last ones, keep their probabilities for the backward pass. The others are computed again."""
_CACHED_BYTES = 2 << 20
"""A CPU goes through a chunk in parts of this size, which stay in its cache."""
_RESTRICTED_COPIES = 4
"""Finding what could be drawn takes several copies of a chunk's logits, so its chunks are so many times smaller."""
_UNFUSED_PARTS = 16
"""Where the fused kernels cannot be compiled, their float32 temporaries are made for so many parts of a chunk."""


class Scores(NamedTuple):
    """What a model says of a micro-batch's trained tokens, in float32."""

    logprobs: Tensor
    """[trained tokens], as is the entropy."""
    entropy: Tensor
    rerouted: Tensor | None = None
    """[computed tokens]: the share of routers that would not have chosen the experts that were replayed."""
    values: Tensor | None = None
    """[trained tokens]: a value head's estimate, made before each token was drawn."""
    restricted: Tensor | None = None
    """[trained tokens]: the logprobs among the tokens that could be drawn, if those were not all."""
    allowed: Tensor | None = None
    """[trained tokens], along with that: the logprob of the set that a grammar allowed, or 0. It has no gradient."""

    @property
    def as_drawn(self) -> Tensor:
        """The logprobs under the distribution that the tokens were drawn from."""
        return self.logprobs if self.restricted is None else self.restricted

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        logprobs, entropy, *others = (
            [each for each in field if each is not None] for field in zip(*parts, strict=True)
        )
        return cls(torch.cat(logprobs), torch.cat(entropy), *(torch.cat(each) if each else None for each in others))


class LogitScaling(NamedTuple):
    """What a model does to its head's output."""

    factor: float | None
    divisor: float | None
    cap: float | None

    @classmethod
    def of(cls, config: object) -> Self:
        names = "logit_scale", "logits_scaling", "final_logit_softcapping"
        return cls(*(getattr(config, name, None) for name in names))

    def apply(self, logits: Tensor) -> Tensor:
        if self.factor:
            logits = logits * self.factor
        if self.divisor:
            logits = logits / self.divisor
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def slope(self, scaled: Tensor) -> Tensor | float:
        """Return the derivative of `apply`, given its result."""
        linear = (self.factor or 1) / (self.divisor or 1)
        return linear * (1 - (scaled / self.cap).square()) if self.cap else linear


def score_in_chunks(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    vocabulary: int,
    restriction: Restriction | None = None,
) -> Scores:
    """Score `targets` [tokens] by the logits that `head` makes of `hidden` [tokens, width]. They are overwritten."""

    def score(rows: Tensor, tokens: slice) -> Scores:
        logits, ids = head(rows).float(), targets[tokens]
        tempered = logits if temperature == 1 else logits / temperature
        if restriction is None:
            return _pick(tempered, ids)
        support, allowed = restriction[tokens].support(tempered, ids)
        restricted = _pick(tempered.masked_fill(~support, -torch.inf), ids).logprobs
        return _pick(tempered, ids)._replace(restricted=restricted, allowed=allowed)

    return _by_chunk(score, hidden, 4 * vocabulary * (1 if restriction is None else _RESTRICTED_COPIES))


def score_fused(
    head: Callable[[Tensor], Tensor],
    scaling: LogitScaling,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    vocabulary: int,
) -> Scores:
    """Score as `score_in_chunks` does, in compiled kernels that widen the logits to float32 only as they read them."""

    def score(rows: Tensor, tokens: slice) -> Scores:
        return Scores(*_FusedPick.apply(head(rows), targets[tokens], scaling, temperature))  # type: ignore[no-untyped-call]

    return _by_chunk(score, hidden, hidden.itemsize * vocabulary)


def _by_chunk(score: Callable[[Tensor, slice], Scores], hidden: Tensor, row_bytes: int) -> Scores:
    kind = "cuda" if hidden.is_cuda else "cpu"
    size = max(1, CHUNK_BYTES[kind] // row_bytes)
    chunks = [(rows, slice(index * size, (index + 1) * size)) for index, rows in enumerate(hidden.split(size))]
    return Scores.join(
        [
            checkpoint(score, rows, tokens, use_reentrant=False, preserve_rng_state=False)
            if index < len(chunks) - KEPT_CHUNKS[kind] and torch.is_grad_enabled()
            else score(rows, tokens)
            for index, (rows, tokens) in enumerate(chunks)
        ]
    )


def _pick(logits: Tensor, targets: Tensor) -> Scores:
    return Scores(*_Pick.apply(logits, targets))  # type: ignore[no-untyped-call]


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


class _FusedPick(torch.autograd.Function):
    """It keeps the logits as the head gave them. Its forward pass reads them twice, and its backward pass once."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, scaling: LogitScaling, temperature: float
    ) -> tuple[Tensor, Tensor]:
        picked, entropy, total = _fused_statistics(scaling, temperature, *_by_token(logits, targets))
        ctx.save_for_backward(logits, targets, entropy, total)
        ctx.set_materialize_grads(False)
        ctx.settings = scaling, temperature
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad,) = _fused_gradient(*ctx.settings, *_by_token(*ctx.saved_tensors, *grads))
        return grad, None, None, None


def _by_token(*tensors: Tensor | None) -> list[Tensor | None]:
    """Ready tensors [tokens, ...] for a compiled kernel, which must not see their history, offset or length."""
    plain = [each if each is None else each.detach().clone() if each.ndim == 1 else each.detach() for each in tensors]
    for tensor in plain:
        if tensor is not None:
            mark_tokens(tensor, 0)
    return plain


def _statistics(scaling: LogitScaling, temperature: float, logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """Return the targets' logprobs, the entropy and the log-sum-exp."""

    def tempered(values: Tensor) -> Tensor:
        return scaling.apply(values).float() / temperature

    largest = tempered(logits).amax(-1)
    shifted = tempered(logits) - largest[:, None]
    weights = shifted.exp()
    mass, weighted = weights.sum(-1), torch.where(weights > 0, weights * shifted, 0).sum(-1)  # 0 x -inf is NaN
    picked = tempered(logits.gather(1, targets[:, None]).squeeze(1)) - largest - mass.log()
    return picked, mass.log() - weighted / mass, largest + mass.log()


def _gradient(
    scaling: LogitScaling,
    temperature: float,
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor,
    total: Tensor,
    of_picked: Tensor | None,
    of_entropy: Tensor | None,
) -> tuple[Tensor]:
    scaled = scaling.apply(logits).float()
    logs = scaled / temperature - total[:, None]
    shares, grad = logs.exp(), torch.zeros_like(logs)
    if of_picked is not None:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        grad = grad + of_picked[:, None] * (is_target.float() - shares)
    if of_entropy is not None:
        grad = grad - of_entropy[:, None] * torch.where(shares > 0, shares * (logs + entropy[:, None]), 0)
    return ((grad * (scaling.slope(scaled) / temperature)).to(logits.dtype),)


def _in_parts(
    kernel: Callable[..., Sequence[Tensor]], scaling: LogitScaling, temperature: float, *tensors: Any
) -> list[Tensor]:
    tokens, outputs = len(tensors[0]), list[Tensor]()
    size = -(-tokens // _UNFUSED_PARTS)
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        parts = kernel(scaling, temperature, *(None if each is None else each[rows] for each in tensors))
        outputs = outputs or [part.new_empty(tokens, *part.shape[1:]) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[rows] = part
    return outputs


_fused_statistics, _fused_gradient = (Compiled(each, partial(_in_parts, each)) for each in (_statistics, _gradient))
