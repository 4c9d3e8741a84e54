"""What `rollwright init` writes."""

import hashlib
import runpy

import pytest

from rollwright.recipes import write_recipe

DATA = ["test.jsonl", "train.jsonl"]
CODING = ["config.toml", "outside.toml", "agent.py", "grading.py", "repository.py", "issues.jsonl", "train.jsonl"]


@pytest.mark.parametrize(
    ("recipe", "names", "rows"),
    [
        ("arithmetic", ["config.toml", "reward.py", *DATA], "0e0d48b97df5f9bc"),
        ("calculator", ["config.toml", "reward.py", "tools.py", *DATA], "bd67b012c8428e49"),
        ("departments", ["config.toml", "reward.py", *DATA], "8cbe7ed2f346158e"),
        ("coding", CODING, "6248b5fd5843d2d4"),
        ("orders", ["config.toml", "sft.toml", "reward.py", "examples.jsonl", *DATA], "e57e9f509ea4531d"),
        ("geo3k", ["config.toml", "images", "train.jsonl"], "1d46a6eec4727e3d"),
    ],
)
def test_a_recipe_has_its_files_and_always_the_same_rows(tmp_path, recipe, names, rows):
    assert write_recipe(recipe, tmp_path) == tmp_path / "config.toml"
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", *names}
    written = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.jsonl")))
    assert hashlib.sha256(written).hexdigest().startswith(rows)


def test_a_recipe_joins_a_project_and_leaves_its_readme(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert write_recipe("slurm", tmp_path) == tmp_path / "job.sbatch"
    write_recipe("arithmetic", tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize(("response", "score"), [("2 + 3 = 5.", 1), ("5.0", 1), ("2.5", 0), ("-5", 0), ("five", 0)])
def test_the_arithmetic_reward_reads_the_last_number_whole(tmp_path, response, score):
    write_recipe("arithmetic", tmp_path)
    assert runpy.run_path(tmp_path / "reward.py")["score"](response, 5) == score
