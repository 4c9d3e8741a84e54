"""Starter projects for `rollwright init`. A recipe is a function that gives file names and their text."""

from collections.abc import Callable
from pathlib import Path

from rollwright.errors import InputError, suggest
from rollwright.recipes import arithmetic

CONFIG_FILE = "config.toml"
RECIPES: dict[str, Callable[[], dict[str, str]]] = {"arithmetic": arithmetic.files}


def write_recipe(name: str, folder: Path) -> Path:
    """Returns the config's path. No file is overwritten."""
    if name not in RECIPES:
        raise InputError(f"There is no recipe {name!r}, only {', '.join(RECIPES)}.{suggest(name, RECIPES)}")
    files = RECIPES[name]()
    if taken := [file for file in files if (folder / file).exists()]:
        raise InputError(f"{folder} already holds {', '.join(taken)}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(files, key=lambda file: file == CONFIG_FILE):  # with a config there, the rest is too
            (folder / file).write_text(files[file], encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder / CONFIG_FILE
