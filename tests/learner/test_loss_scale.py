"""float16, against the same model in float32."""

import copy

import pytest
import torch

import rollwright
from rollwright.learner import loss_scale
from rollwright.learner.optimizer import Optimizer
from rollwright.models.config import ModelConfig
from rollwright.models.device import compute_type
from rollwright.models.fast_path import wrap_model
from tests import tiny
from tests.learner.test_update import ADVANTAGES, batch_for, plain_loss


def in_float16(device, size=1.0):
    """A learner, a batch whose advantages have this size, and the norm of its gradient in float32."""
    model = tiny.make_model(spread=0.1).half()
    plain = copy.deepcopy(model).float()
    batch = batch_for(plain, [[size * each for each in row] for row in ADVANTAGES])
    plain_loss(plain, tiny.examples_of(batch)).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    return tiny.make_learner(wrap_model(model), device, optim={"lr": 0}, max_mismatch_kl=0.05), batch, float(norm)


@pytest.fixture
def tries(monkeypatch):
    """The factor of the loss at each try of an update."""
    factors, step = [], Optimizer.step
    monkeypatch.setattr(
        Optimizer, "step", lambda self, rate: (factors.append(self.loss_scale.factor), step(self, rate))[1]
    )
    return factors


async def test_a_gradient_that_float16_would_round_to_zero_is_kept(device, monkeypatch):
    learner, batch, norm = in_float16(device, size=1e-5)
    assert (await learner.update(batch)).metrics["optim/grad_norm"] == pytest.approx(norm, rel=0.02)
    monkeypatch.setattr(loss_scale.LossScale, "factor", 1.0)
    assert (await learner.update(batch)).metrics["optim/grad_norm"] < norm / 2


async def test_an_update_that_overflows_is_made_again_and_a_checkpoint_keeps_the_lower_scale(device, tries, tmp_path):
    learner, batch, norm = in_float16(device, size=1e4)
    update = await learner.update(batch)
    assert update.finite
    assert len(tries) > 1
    assert (update.metrics["optim/updates"], update.mismatch.tokens) == (1, (1 + 3 + 40) + (1 + 3 + 17 + 40))
    assert update.metrics["optim/grad_norm"] == pytest.approx(norm, rel=0.02)

    await learner.save(tmp_path)
    resumed, lowered = in_float16(device)[0], tries[-1]
    await resumed.load(tmp_path)
    tries.clear()
    await resumed.update(batch)
    assert tries == [lowered]


async def test_a_gradient_that_is_not_finite_at_any_scale_is_dropped_and_leaves_the_scale(device, tries):
    learner, batch, _ = in_float16(device)
    hook = learner.policy.model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)
    assert not (await learner.update(batch)).finite
    hook.remove()
    assert (await learner.update(batch)).finite
    assert tries[-2] <= 1 < tries[0] == tries[-1]


def test_the_scale_grows_back_to_where_it_began():
    scale, factors = loss_scale.LossScale(enabled=True), []
    for update in range(200):
        scale.begin(1000)
        factors.append(scale.factor)
        if update == 0:
            assert scale.retries(is_finite=False)
        assert not scale.retries(is_finite=True)
    assert [factors[0] / factors[update] for update in (1, 50, 51, 101, 199)] == [4, 4, 2, 1, 1]


@pytest.mark.parametrize(("family", "expected"), [("qwen3", "float16"), ("gemma3_text", "float32")])
def test_a_gpu_without_bfloat16_takes_float16_unless_the_family_overflows_it(folder_of, family, expected):
    config = ModelConfig(name=folder_of(family))
    assert compute_type(config, on_gpu=True, has_bfloat16=False) == expected
    assert compute_type(config, on_gpu=True, has_bfloat16=True) == "bfloat16"


def test_float16_teaches_a_tiny_model_a_task(run_settings):
    result = rollwright.train(run_settings, steps=12, model={"dtype": "float16"}, optim={"lr": 5e-3})
    assert result.metrics[-1]["reward/mean"] > result.metrics[0]["reward/mean"] + 0.5
    assert all(row["optim/updates"] == 1 and row["mismatch/k3_kl"] < 1e-4 for row in result.metrics)
