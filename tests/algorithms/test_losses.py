import math

import numpy as np
import pytest
import torch

from rollwright.algorithms.config import AlgorithmConfig
from rollwright.algorithms.losses import clipped_loss, k3_kl
from rollwright.algorithms.mismatch import exceeds, measure_mismatch

CONFIG = AlgorithmConfig(clip_low=0.2, clip_high=0.28, dual_clip=3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.25, 2, -2.5, -2.5),
        (1.3, 2, -2.56, 0),
        (0.5, 2, -1, -1),
        (0.75, -2, 1.6, 0),
        (2.5, -2, 5, 5),
        (4, -2, 6, 0),
    ],
)
def test_each_side_of_each_clip(ratio, advantage, loss, gradient):
    logprob = torch.tensor([math.log(ratio)], requires_grad=True)
    value, clipped = clipped_loss(logprob, torch.zeros(1), torch.tensor([float(advantage)]), CONFIG)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((loss, gradient))
    assert clipped.item() == (gradient == 0)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_huge_log_ratios_give_finite_gradients(weight):
    logprobs = torch.tensor([200.0, -200.0] * 3, requires_grad=True)
    loss, _ = clipped_loss(logprobs, torch.zeros(6), torch.tensor([1.0, 1, -1, -1, 0, 0]), CONFIG)
    total = (weight * (loss + k3_kl(logprobs, torch.zeros(6)))).sum()
    total.backward()
    assert total.isfinite()
    assert logprobs.grad.isfinite().all()


def test_mismatch_follows_its_formulas():
    mismatch = measure_mismatch(np.array([-1.0, -2.0], np.float32), np.array([-1.5, -1.0], np.float32))
    assert (mismatch.tokens, mismatch.kl, mismatch.max_abs) == (2, 0.25, 1.0)
    assert mismatch.k3_kl == pytest.approx((math.exp(0.5) - 1.5 + math.exp(-1)) / 2)


def test_a_nan_is_over_any_limit():
    assert exceeds(measure_mismatch(np.array([np.nan], np.float32), np.zeros(1, np.float32)), 1e9)
