"""Write an export into a folder that users also put files in. Only what an earlier export wrote is replaced."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rollwright.runs.files import draft_folder, sync, sync_all, write_whole

log = logging.getLogger(__name__)

MANIFEST = ".rollwright-files.json"
"""The digest of each file that the last export wrote, by its name."""
_WEIGHTS = re.compile(r"model(-\d{5}(-of-\d{5})?)?\.safetensors(\.index\.json)?|adapter_model\.safetensors")
_FOLLOW_THE_EXPORT = ("dtype", "transformers_version", "peft_version")
_ENTRY_POINTS = ("config.json", "adapter_config.json")
"""Without these no loader takes the folder, so they go first and come last, and half an export is never loaded."""


@contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """Give a folder to fill. Once all of it is on disk, its files take the place of the last export's."""
    with draft_folder(folder) as draft:
        yield draft
        new = {path.relative_to(draft).as_posix(): _digest(path) for path in draft.rglob("*") if path.is_file()}
        write_whole(draft / MANIFEST, [json.dumps(new, indent=2)])
        sync_all(draft)
        if folder.exists():
            _replace_files(folder, draft, new)
        else:
            draft.rename(folder)
        sync(folder)
        sync(folder.parent)


def _replace_files(folder: Path, draft: Path, new: Mapping[str, str]) -> None:
    old, kept = _written_before(folder, draft), set()
    for name in sorted(old.keys() | new.keys(), key=lambda name: name not in _ENTRY_POINTS):
        path = folder / name
        if not path.is_file():
            continue
        if _digest(path) in (old.get(name), new.get(name)):
            path.unlink()
        elif old.get(name) == new.get(name):
            log.warning("%s has been edited, and is left so. Remove it to get the run's own again.", path)
            kept.add(name)
        else:
            names = (path.with_name(f"{path.name}.yours-{number}") for number in count(1))
            aside = path.rename(next(each for each in names if not each.exists()))
            log.warning("%s is not as the run wrote it, so it is kept as %s.", path, aside.name)
    for name in [MANIFEST, *sorted(new.keys() - kept, key=lambda name: name in _ENTRY_POINTS)]:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(draft / name, folder / name)


def _written_before(folder: Path, draft: Path) -> dict[str, str]:
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    if MANIFEST in files:
        listed = json.loads(files[MANIFEST].read_text(encoding="utf-8"))
        return {name: digest for name, digest in listed.items() if name in files}
    # An export of format 1 has no manifest. Its weights are known by their names, and its settings by their content.
    own = [name for name in files if _WEIGHTS.fullmatch(name) or _is_unedited(files[name], draft / name)]
    return {name: _digest(files[name]) for name in own}


def _is_unedited(old: Path, new: Path) -> bool:
    if not old.name.endswith("config.json"):
        return False
    if not new.is_file():  # the other kind of export
        return old.name in _ENTRY_POINTS
    try:
        return _says_nothing_else(json.loads(old.read_bytes()), json.loads(new.read_bytes()))
    except ValueError:
        return False


def _says_nothing_else(old: object, new: object) -> bool:
    """Tell whether all of the old settings are among the new ones, which may list more, as of stop tokens."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in _FOLLOW_THE_EXPORT or _says_nothing_else(each, new.get(key)) for key, each in old.items())
    if isinstance(new, list):
        return all(each in new for each in (old if isinstance(old, list) else [old]))
    return old == new


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
