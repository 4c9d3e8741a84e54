import math

import numpy as np
import pytest
import torch

from rollwright.algorithms.config import CorrectionConfig
from rollwright.algorithms.correction import correct
from rollwright.algorithms.mismatch import measure_mismatch

RATIOS = [1.0, 4.0, 0.25, 9.0, 1.0]  # two sequences, of three tokens and two


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 2, 0.25, 2, 1]),
        ({"level": "none"}, [1, 1, 1, 1, 1]),
        ({"truncate_low": 0.5, "truncate_high": 5}, [1, 4, 0.5, 5, 1]),
        ({"mode": "mask"}, [1, 4, 0, 0, 1]),
        ({"mode": "both"}, [1, 2, 0, 0, 1]),
        ({"level": "sequence", "truncate_high": 20}, [1, 1, 1, 9, 9]),
        ({"level": "geometric", "truncate_high": 20}, [1, 1, 1, 3, 3]),
        ({"level": "sequence", "mode": "mask"}, [1, 1, 1, 0, 0]),
        ({"veto_low": 0.3}, [0, 0, 0, 2, 1]),
        ({"level": "geometric", "veto_high": 8}, [1, 1, 1, 0, 0]),
    ],
)
def test_weights_follow_their_formulas(settings, expected):
    sampler = torch.full((5,), -3.0)
    correction = correct(sampler + torch.tensor(RATIOS).log(), sampler, [3, 2], CorrectionConfig(**settings))
    assert correction.weights.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("mode", ["truncate", "mask", "both"])
@pytest.mark.parametrize("level", ["token", "sequence", "geometric"])
def test_log_ratios_of_200_give_finite_weights(level, mode):
    gaps = torch.tensor([200.0, 200.0, -200.0])
    assert correct(gaps, 0 * gaps, [2, 1], CorrectionConfig(level=level, mode=mode)).weights.isfinite().all()


def test_mismatch_figures():
    mismatch = measure_mismatch(np.float32([-1.0, -2.5]), np.float32([-1.5, -1.5]))
    k3 = (math.exp(0.5) - 1.5 + math.exp(-1)) / 2
    assert list(vars(mismatch).values()) == pytest.approx([2, 0.25, k3, 1, 0.75, math.exp(1.5), math.exp(1.75)])
