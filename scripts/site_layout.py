"""A hook of MkDocs that lays the site out as the repository is, so that one relative link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Move the pages under docs/, and add those at the root."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in files if file.src_dir == config.docs_dir]
    paths += [path.name for path in ROOT.glob("*.md")]
    paths += ["LICENSE", "constraints.txt"]
    return Files(theme + [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths])
