"""Each loss against its paper's formula, restated."""

import math

import numpy as np
import pytest
import torch

from rollwright.algorithms import losses
from rollwright.algorithms.config import AlgorithmConfig
from rollwright.algorithms.mismatch import exceeds, measure_mismatch

CONFIG = {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 3}
LENGTHS = [1, 3, 17, 40]
ADVANTAGES = [1.5, -0.5, 0.75, -2.0]


def loss_of(name, logprobs, old, advantages, lengths):
    config = AlgorithmConfig(loss=name, **CONFIG)
    return losses.load_loss(config).call_blocking(
        logprobs=logprobs, old_logprobs=old, advantages=advantages, lengths=lengths, config=config
    )


def ppo(ratio, advantage):
    objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
    return objective.clamp(min=3 * advantage) if advantage < 0 else objective


OBJECTIVES = {  # of one sequence, summed over its tokens
    "clipped": lambda new, old, a: ppo((new - old).exp(), a).sum(),
    "gspo": lambda new, old, a: len(new) * ppo((new.exp().prod() / old.exp().prod()) ** (1 / len(new)), a),
    "cispo": lambda new, old, a: ((new - old).exp().clamp(0.8, 1.28).detach() * a * new).sum(),
    "oreal": lambda new, old, a: ppo((new - old).exp(), a).sum() + (new.sum() if a > 0 else 0),
    "cross_entropy": lambda new, old, a: new.sum(),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", losses.BUILTINS)
def test_a_loss_and_its_gradient_follow_the_formula(name, seed):
    random = torch.Generator().manual_seed(seed)
    old = -2 * torch.rand(sum(LENGTHS), generator=random, dtype=torch.float64)
    new = (old + 0.7 * torch.randn(len(old), generator=random) + 0.3 * (seed - 2)).requires_grad_()
    ours = loss_of(name, new, old, torch.tensor(np.repeat(ADVANTAGES, LENGTHS)), LENGTHS)[0].sum()
    theirs = -sum(map(OBJECTIVES[name], new.split(LENGTHS), old.split(LENGTHS), ADVANTAGES))
    torch.testing.assert_close((ours, torch.autograd.grad(ours, new)), (theirs, torch.autograd.grad(theirs, new)))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.25, 2, -2.5, -2.5), (1.3, 2, -2.56, 0), (0.5, 2, -1, -1), (0.75, -2, 1.6, 0), (2.5, -2, 5, 5), (4, -2, 6, 0)],
)
def test_each_side_of_each_clip(ratio, advantage, loss, gradient):
    logprob = torch.tensor([math.log(ratio)], requires_grad=True)
    value, clipped = loss_of("clipped", logprob, torch.zeros(1), torch.tensor([float(advantage)]), [1])
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient))
    assert clipped.item() == (gradient == 0)


def test_the_kl_estimators_follow_their_formulas_and_k1_and_k3_are_unbiased():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    k1, k2, k3 = (losses.kl(p.log(), q.log(), name) for name in ("k1", "k2", "k3"))
    torch.testing.assert_close((k1, k2, k3), (-(q / p).log(), (q / p).log() ** 2 / 2, q / p - 1 - (q / p).log()))
    torch.testing.assert_close([p @ k1, p @ k3], [(p * (p / q).log()).sum()] * 2)


@pytest.mark.parametrize("weight", [0.0, 1.0])
@pytest.mark.parametrize("name", losses.BUILTINS)
def test_huge_log_ratios_give_finite_gradients(name, weight):
    logprobs = torch.tensor([200.0, -200.0] * 3, requires_grad=True)
    loss, _ = loss_of(name, logprobs, torch.zeros(6), torch.tensor([1.0, 1, -1, -1, 0, 0]), [1] * 6)
    total = (weight * (loss + sum(losses.kl(logprobs, torch.zeros(6), each) for each in ("k1", "k2", "k3")))).sum()
    total.backward()
    assert total.isfinite()
    assert logprobs.grad.isfinite().all()


def test_the_value_loss_is_the_worse_of_the_free_and_the_clipped_error():
    values, returns = torch.tensor([0.1, 0.9, -0.5]), torch.ones(3)
    assert losses.value_loss(values, torch.zeros(3), returns, 0.2).tolist() == pytest.approx([0.405, 0.32, 1.125])


def test_mismatch_follows_its_formulas():
    mismatch = measure_mismatch(np.array([-1.0, -2.0], np.float32), np.array([-1.5, -1.0], np.float32))
    assert (mismatch.tokens, mismatch.kl, mismatch.max_abs) == (2, 0.25, 1.0)
    assert mismatch.k3_kl == pytest.approx((math.exp(0.5) - 1.5 + math.exp(-1)) / 2)


def test_a_nan_is_over_any_limit():
    assert exceeds(measure_mismatch(np.array([np.nan], np.float32), np.zeros(1, np.float32)), 1e9)
