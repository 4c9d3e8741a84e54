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
_ENTRY_POINTS = ("config.json", "adapter_config.json")
"""Without these no loader takes the folder, so they go first and come last, and half an export is never loaded."""


@contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. Once all of it is on disk, its files take the place of the last export's."""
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
    old, kept = _last_export(folder), set()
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
            backups = (path.with_name(f"{path.name}.yours-{number}") for number in count(1))
            backup = path.rename(next(each for each in backups if not each.exists()))
            log.warning("%s may have been edited, so it is kept as %s.", path, backup.name)
    for name in [MANIFEST, *sorted(new.keys() - kept, key=lambda name: name in _ENTRY_POINTS)]:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(draft / name, folder / name)


def _last_export(folder: Path) -> dict[str, str]:
    """Return the digest of each file that the last export wrote."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    if MANIFEST in files:
        listed = json.loads(files[MANIFEST].read_text(encoding="utf-8"))
        return {name: digest for name, digest in listed.items() if name in files}
    # An export of 0.1.0 has no manifest. Its weights are known by their names, and any other file may be edited.
    weights = {name: _digest(path) for name, path in files.items() if _WEIGHTS.fullmatch(name)}
    return weights | dict.fromkeys(_ENTRY_POINTS, "unknown")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
