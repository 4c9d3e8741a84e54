"""Starter projects for `rollwright init`. A recipe is a function that gives file names and their content."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rollwright.core.errors import InputError, suggest
from rollwright.recipes import arithmetic, calculator, coding, geo3k, slurm

CONFIG_FILE = "config.toml"
RECIPES: dict[str, Callable[[], Mapping[str, str | bytes]]] = {
    "arithmetic": arithmetic.files,
    "calculator": calculator.files,
    "coding": coding.files,
    "geo3k": geo3k.files,
    "slurm": slurm.files,
}


def write_recipe(name: str, folder: Path) -> Path:
    """Returns the path of its config, or else of its only file. No file is overwritten."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}, only {', '.join(RECIPES)}.{suggest(name, RECIPES)}")
    files = RECIPES[name]()
    if taken := [file for file in files if (folder / file).exists()]:
        raise InputError(f"{folder} already holds {', '.join(taken[:3])}. Choose another folder.")
    try:
        for file in sorted(files, key=lambda file: file == CONFIG_FILE):  # with a config there, the rest is too
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content.encode() if isinstance(content := files[file], str) else content)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder / (CONFIG_FILE if CONFIG_FILE in files else next(iter(files)))
