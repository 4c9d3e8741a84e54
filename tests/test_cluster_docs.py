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


def plan_of(block, folder, prompt_tokens=1024):
    settings = tomllib.loads(block)
    family, billions = MODELS[settings["model"]["name"]]
    sizes = transformers.AutoConfig.for_model(family)
    sizes.vision_config.out_hidden_size = sizes.text_config.hidden_size
    sizes.save_pretrained(folder)
    config = read_config(settings, {"model": folder, "data": "rows.jsonl", "reward": "math"})
    plan = plan_memory(config, Workload(prompt_tokens), Target("cuda", "bfloat16", 80 * 10**9))
    assert round(plan.estimate.model.weights / 1e9) == billions
    return plan


def test_the_table_is_the_plan_for_eight_gpus(tmp_path):
    rows = re.findall(r"^\| ([^|]+) \|([\d. ]+)\|([\d. ]+)\|", PAGE.read_text("utf-8"), re.MULTILINE)
    for column, need in enumerate(plan_of(BLOCKS[1], tmp_path).on_device(), start=1):
        planned = {name: round(size / 1e9, 1) for name, size in (need.items | {"Total": need.total}).items()}
        assert {row[0]: float(row[column]) for row in rows if row[column].strip()} == planned


def test_the_geo3k_recipe_fits_eight_gpus_with_all_its_rollouts_at_their_full_length(tmp_path):
    recipe = (PAGE.parent.parent / "src/rollwright/recipes/geo3k/config.toml").read_text("utf-8")
    before, block, after = re.split(r"(?ms)^(# \[cluster\].*?)^$", recipe)
    plan = plan_of(before + re.sub(r"(?m)^# ", "", block) + after, tmp_path, prompt_tokens=4096)
    assert plan.fits and plan.estimate.config.engine.python
    assert plan.server_cache.running == 16 and plan.server_cache.tokens > 16 * (4096 + 2048)


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_a_config_needs_the_memory_that_it_says_and_fits_cards_of_80_gb(block, tmp_path):
    plan = plan_of(block, tmp_path)
    needs = [*plan.on_device(), *plan.on_host()]
    assert [int(each) for each in re.findall(r": (\d+) GB", block)] == [round(need.total / 1e9) for need in needs]
    assert all(need.total < 80e9 for need in plan.on_device())
