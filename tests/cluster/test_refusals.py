"""What is refused before Ray is started, and that nothing else needs it."""

import subprocess
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

import rollwright
from rollwright.config import read_config


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"cluster": {"learners": 3, "tp": 2}}, "does not divide cluster.learners"),
        ("llama", {"cluster": {"learners": 4, "tp": 4}}, "does not divide the model's 2 key heads"),
        ("llama", {"cluster": {"learners": 2, "ep": 2}}, "llama has no experts"),
        ("llama", {"cluster": {"learners": 3, "cp": 3}}, "does not divide the model's 4 heads"),
        ("llama", {"cluster": {"learners": 2, "tp": 2}, "lora": {}}, r"cluster\.tp cannot be used with \[lora\]"),
        ("qwen3_moe", {"cluster": {"learners": 2, "ep": 2}, "lora": {"targets": ["experts"]}}, "with 'experts' in"),
        ("gpt2", {"cluster": {"learners": 2, "tp": 2}}, "no tensor parallelism for gpt2"),
        ("qwen3_moe", {"cluster": {"learners": 4, "ep": 4}}, "does not divide the model's 6 experts"),
        ("qwen3_5", {"cluster": {"learners": 2, "cp": 2}}, "needs full attention"),
        ("llama", {"cluster": {"offload": True}}, "at least 2"),
    ],
)
def test_an_unsupported_combination_is_refused_at_the_start(run_settings, folder_of, family, changes, message):
    with pytest.raises(rollwright.InputError, match=message):
        rollwright.train(run_settings, model=folder_of(family), **changes)
    assert not run_settings["out"].exists()


def test_generation_overlaps_learning_only_where_the_staleness_allows(run_settings):
    def overlaps(colocate, **rollout):
        return read_config(run_settings, {"cluster": {"colocate": colocate}, "rollout": rollout}).overlaps

    assert [overlaps(False), overlaps(False, max_staleness=0), overlaps(True)] == [True, False, False]


def test_a_run_without_a_cluster_does_not_import_ray():
    code = "import sys, rollwright.commands, rollwright.build; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_several_learners_are_refused_on_a_release_whose_sharding_fails(run_settings, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.12.0+cu130"))
    with pytest.raises(rollwright.InputError, match=r"PyTorch 2\.13 or later, and this is 2\.12"):
        rollwright.train(run_settings, cluster={"learners": 2})
