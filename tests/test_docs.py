"""The docs against the product."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import rollwright
from rollwright.config import read_config
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_config_reference_is_current():
    script = [sys.executable, "-X", "utf8", ROOT / "scripts/config_reference.py"]
    assert subprocess.check_output(script) == (ROOT / "docs/config.md").read_bytes(), "run `make docs`"


def test_every_metric_is_explained(run_settings, tmp_path):
    model = tiny.save_model(tmp_path / "experts", tiny.make_model("qwen3_moe"))
    result = rollwright.train(run_settings, model=model, eval={"holdout": 0.2})
    page = (ROOT / "docs/metrics.md").read_text(encoding="utf-8")
    names = {name for row in result.metrics + result.evaluations for name in row}
    assert not {name for name in names if f"`{name}`" not in page}


def test_every_config_in_the_docs_is_valid():
    blocks = [block for page in PAGES for block in re.findall(r"```toml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]
    assert blocks
    for block in blocks:
        assert read_config({"model": "m", "data": "d", "reward": "math"}, tomllib.loads(block))


def test_every_link_between_pages_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links
    assert not [link for page, link in links if not (page.parent / link).exists()]
