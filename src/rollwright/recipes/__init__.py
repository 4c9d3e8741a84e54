"""Starter projects. Each is a folder here, which `rollwright init` copies.

A recipe's `make_data.py` is not copied but run: its `files()` gives the content of each data file, by its name.
"""

from importlib import import_module
from pathlib import Path

from rollwright.core.errors import InputError, suggest

CONFIG_FILE = "config.toml"
_README = "README.md"
_GENERATOR = "make_data.py"
_HERE = Path(__file__).parent
RECIPES = sorted(readme.parent.name for readme in _HERE.glob(f"*/{_README}"))


def write_recipe(name: str, folder: Path) -> Path:
    """Write a recipe into a folder, and return the path of its config or its job script. No file is overwritten."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}, only {', '.join(RECIPES)}.{suggest(name, RECIPES)}")
    files = _files(name)
    if (folder / _README).exists():  # a recipe may join a project that has its own
        del files[_README]
    if taken := [file for file in files if (folder / file).exists()]:
        raise InputError(f"{folder} already holds {', '.join(taken[:3])}. Choose another folder.")
    try:
        for file in sorted(files, key=lambda file: file == CONFIG_FILE):  # with a config there, the rest is too
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(files[file])
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder / (CONFIG_FILE if CONFIG_FILE in files else "job.sbatch")


def _files(name: str) -> dict[str, bytes]:
    files = {path.name: path.read_bytes() for path in sorted((_HERE / name).glob("[!.]*")) if path.is_file()}
    if _GENERATOR in files:
        del files[_GENERATOR]
        for file, content in import_module(f"{__name__}.{name}.make_data").files().items():
            files[file] = content.encode() if isinstance(content, str) else content
    return files
