"""The configs in the docs on clusters, against the estimates that stand beside them."""

import re
import tomllib
from pathlib import Path

import pytest
import transformers

from rollwright.config import read_config
from rollwright.memory.estimate import Workload
from rollwright.memory.plan import plan_memory
from rollwright.memory.target import Target

PAGE = Path(__file__).parent.parent / "docs/cluster.md"
BLOCKS = re.findall(r"```toml\n(# .*?)```", PAGE.read_text("utf-8"), re.DOTALL)  # a comment has the estimates
# transformers' default configs have the sizes of these models, which the count of their weights confirms.
MODELS = {"Qwen/Qwen3.5-9B": ("qwen3_5", 9), "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe", 35)}


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_a_config_needs_the_memory_that_it_says_and_fits_cards_of_80_gb(block, tmp_path):
    settings = tomllib.loads(block)
    family, billions = MODELS[settings["model"]["name"]]
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    config = read_config(settings, {"model": tmp_path, "data": "rows.jsonl", "reward": "math"})
    plan = plan_memory(config, Workload(1024), Target("cuda", "bfloat16", 80 * 10**9))
    assert round(plan.estimate.model.weights / 1e9) == billions
    needs = [*plan.on_device(), *plan.on_host()]
    assert [int(each) for each in re.findall(r": (\d+) GB", block)] == [round(need.total / 1e9) for need in needs]
    assert all(need.total < 80e9 for need in plan.on_device())
