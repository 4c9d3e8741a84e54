"""QLoRA on a small real model."""

import pytest

import rollwright
from tests.smoke.test_real_model import SMOL, require

pytestmark = pytest.mark.smoke


def test_qlora_takes_steps_on_which_sampler_and_learner_agree(tmp_path):
    result = rollwright.train(
        model={"name": require(SMOL), "dtype": "float32", "quantize": "nf4"},
        lora={"export": "adapter"},
        data=["Name a colour.", "Name a city."],
        reward=lambda response: len(response) / 100,
        rollout={"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 8},
        optim={"lr": 1e-4},
        steps=2,
        out=tmp_path,
    )
    assert [row["optim/updates"] for row in result.metrics] == [1, 1]
    assert all(row["mismatch/tokens"] > 30 and row["mismatch/max_abs"] < 5e-4 for row in result.metrics)
