"""The docs against the product. `make lint` checks the links between pages, as it builds the site."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from markdown.extensions.toc import slugify_unicode

import rollwright
from rollwright.config import read_config
from rollwright.config.other_frameworks import explain_foreign
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README*.md"), ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")]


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


def test_every_page_and_anchor_that_the_source_cites_exists():
    sources = [path for folder in ("src", "scripts", "benchmarks") for path in (ROOT / folder).rglob("*")]
    sources = [path for path in sources if path.suffix in (".py", ".md", ".toml", ".js", ".sbatch")]
    cited = {
        (path.relative_to(ROOT).as_posix(), page, anchor)
        for path in sources
        for page, anchor in re.findall(r"(?:docs/|\]\()([\w/]+\.md)(?:#([\w-]+))?", path.read_text("utf-8"))
    }
    assert any(anchor for _, _, anchor in cited)
    assert not [(source, page, anchor) for source, page, anchor in cited if anchor not in anchors_of(page)]


def anchors_of(page):
    """The empty one stands for the page itself, so a page that does not exist has none."""
    path = ROOT / "docs" / page
    if not path.is_file():
        return set()
    prose = re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)
    return {"", *(slugify_unicode(title, "-") for title in re.findall(r"^#+ (.*)", prose, re.MULTILINE))}


def test_every_file_of_the_repository_that_the_docs_name_exists():
    pattern = r"`((?:src|tests|docs|scripts|benchmarks)/[\w./-]*)`"
    named = {(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert named
    assert not [(page, path) for page, path in named if not (ROOT / path).exists()]


def test_every_source_file_that_the_architecture_names_exists():
    named = re.findall(r"`(\w+/[\w./]*|\w+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(named) > 100
    in_source = set(named) - {"src/rollwright/", "config.py", "tests/contracts"}
    assert not [path for path in in_source if not (ROOT / "src/rollwright" / path).exists()]


def test_the_settings_listed_as_having_no_counterpart_have_none():
    table = (ROOT / "docs/migrating.md").read_text("utf-8").partition("| For | TRL's settings |")[2]
    names = re.findall(r"`(\w+)`", table)
    assert names
    assert not [name for name in names if "Rollwright has none" not in (explain_foreign(name) or "")]
