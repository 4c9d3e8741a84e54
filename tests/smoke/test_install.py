"""The package as users get it: built, installed into a new environment, and run from another folder."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.smoke, pytest.mark.long]
ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path, model_folder):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, rollwright = tmp_path / "env/bin/pip", tmp_path / "env/bin/rollwright"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("rollwright-*.whl")
    run(pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package, cwd=tmp_path)

    run(rollwright, "init", "arithmetic", "project", cwd=tmp_path)
    flags = ["--model", model_folder, "--reward", "math", "--steps", "1"]
    assert "step 1/1" in run(rollwright, "train", "project/config.toml", *flags, cwd=tmp_path)
    assert (tmp_path / "project/run/model/model.safetensors").exists()
    assert "Wrote page.html" in run(rollwright, "view", "project/run", "--export", "page.html", cwd=tmp_path)
