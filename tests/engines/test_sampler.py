import numpy as np
import pytest
import torch

from rollwright.core.types import Sampling, derive_seed
from rollwright.engines.builtin.sampler import sample

DRAWS = 12_000


def expected_probabilities(logits, settings):
    probabilities = (logits.double() / settings.temperature).softmax(-1).numpy()
    kept = np.argsort(-probabilities)[: settings.top_k or None]
    shares = probabilities[kept] / probabilities[kept].sum()
    kept = kept[np.cumsum(shares) - shares < settings.top_p]
    result = np.zeros_like(probabilities)
    result[kept] = probabilities[kept]
    return result / result.sum()


@pytest.mark.parametrize("along", ["seeds", "positions"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_p": 0.8},
        {"top_k": 5},
        {"top_k": 40, "top_p": 0.7},
        {"temperature": 9, "top_p": 0.9},
    ],
)
def test_draws_fit_the_distribution(options, along):
    from scipy import stats

    logits, settings = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0)), Sampling(1, **options)
    seeds = [derive_seed(each if along == "seeds" else 0) for each in range(DRAWS)]
    positions = range(DRAWS) if along == "positions" else [5] * DRAWS
    tokens, logprobs = sample(logits.expand(DRAWS, -1), [settings] * DRAWS, seeds, positions)

    counts, expected = np.bincount(tokens, minlength=700), DRAWS * expected_probabilities(logits, settings)
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 5, np.arange(700), 700)  # the test needs rare tokens pooled
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    whole = (logits / settings.temperature).log_softmax(-1)
    torch.testing.assert_close(torch.tensor(logprobs), whole[tokens])


def test_rows_with_different_settings_do_not_affect_each_other():
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(1))
    settings = [Sampling(1, temperature=0), Sampling(1, top_k=3), Sampling(1, temperature=0), Sampling(1, top_p=0.5)]
    tokens, logprobs = sample(logits, settings, [1, 2, 3, 4], [7] * 4)
    alone = [sample(logits[row, None], [settings[row]], [row + 1], [7]) for row in range(4)]
    assert tokens == [each[0][0] for each in alone]
    assert tokens[0] == logits[0].argmax()
    assert logprobs[0] == pytest.approx(float(logits[0].log_softmax(-1).max()), abs=1e-6)
