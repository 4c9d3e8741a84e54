"""A supervised run and then RL from its adapter, each on two learners, against the same two runs in one process."""

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.rig import launch, metrics  # noqa: F401

pytestmark = [pytest.mark.cluster, pytest.mark.long]

SFT = """
steps = 2
data = "examples.jsonl"
lora.rank = 2
optim = { lr = 1e-2, eps = 1e-3 }
rollout.prompts_per_step = 4
learner.micro_batch_tokens = 20
"""
RL = """
steps = 2
data = "rows.jsonl"
reward = "reward.py:score"
lora = {}
algorithm.kl_coef = 0.1
optim = { lr = 1e-2, eps = 1e-3 }
rollout = { prompts_per_step = 2, samples_per_prompt = 4, max_new_tokens = 8, top_p = 0.8 }
eval = { holdout = 0.2, every = 1 }
"""


def test_a_warm_start_and_rl_from_its_adapter_give_the_same_on_a_cluster(launch, tmp_path, folder_of):  # noqa: F811
    (tmp_path / "slow").unlink()
    rows = (f'{{"prompt": "{n}+1=?", "response": "it is {n + 1}"}}\n' for n in range(8))
    (tmp_path / "examples.jsonl").write_text("".join(rows))
    (tmp_path / "sft.toml").write_text(SFT)
    (tmp_path / "rl.toml").write_text(RL)
    for place, flags in {"alone": [], "spread": ["--cluster.learners", "2"]}.items():
        for command, config, model in (("sft", "sft", folder_of("llama")), ("train", "rl", f"{place}-sft")):
            run = launch(
                "rollwright", command, f"{config}.toml", "--model", model, "--out", f"{place}-{config}", *flags
            )
            output = run.communicate(timeout=400)[0]
            assert run.returncode == 0, output

    first, second = metrics(tmp_path / "spread-rl")
    assert first["loss/kl"] == pytest.approx(0, abs=1e-9) and second["loss/kl"] > 1e-6
    for folder in ("sft/adapter", "rl/adapter", "rl/best"):
        alone, spread = (
            load_file(tmp_path / f"{each}-{folder}/adapter_model.safetensors") for each in ("alone", "spread")
        )
        torch.testing.assert_close(spread, alone, atol=1e-5, rtol=0)
