"""Which local files a source's rows may name as their images.

An image is copied into the run and its exported page, so a row that someone else wrote must not name just any file.
"""

import os
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

from rollwright.data.config import GYM_PREFIX, Reading, StreamedRows, is_function


@dataclass(frozen=True)
class MediaFolder:
    starts: tuple[Path, ...]
    """The folders that a relative path may start from, in the order in which they are tried."""
    root: Path | None
    """No path may lead out of this folder, through links either. With None, no file may be named at all."""
    refusal: str

    @classmethod
    def of(cls, config: Reading) -> Self:
        source = config.path
        homes = _homes(source) if isinstance(source, Path) else (Path.cwd(),)
        if (root := config.media_root) is not None:
            return cls((root, *homes), _real(root), f"it leads outside data.media_root, {root}")
        advice = "If you trust these rows, set data.media_root to the folder that holds their images"
        if isinstance(source, Path):
            return cls(homes, _real(homes[0]), f"it leads outside the data's own folder, {homes[0]}. {advice}")
        if isinstance(source, str) and not is_function(source) and not source.startswith(GYM_PREFIX):
            return cls(homes, _hub_cache(source), f"a row from the hub may not name a local file. {advice}")
        # A Dataset in memory does not tell whether it was built there or loaded.
        if isinstance(source, StreamedRows) or hasattr(source, "column_names"):
            return cls(homes, None, f"a row of a Dataset may not name a local file. {advice}")
        return cls(homes, Path(homes[0].anchor), "")  # the user's own code made the rows

    def locate(self, name: str) -> Path:
        """The file's path without links. Raises ValueError if the rows may not name it."""
        paths = [_real(start / name) for start in self.starts]
        allowed = [path for path in paths if self.root is not None and path.is_relative_to(self.root)]
        if found := next((path for path in allowed if path.exists()), None):
            return found
        if paths[0] not in allowed:
            raise ValueError(self.refusal)
        return paths[0]


def _homes(source: Path) -> tuple[Path, ...]:
    """The first is the data's own folder. That of a pattern is the part before any `*`."""
    if source.is_dir():
        return source, source.parent
    return (Path(*takewhile(lambda part: "*" not in part, source.parent.parts)),)


def _hub_cache(name: str) -> Path:
    """The folder to which the hub's client downloads this data set's own files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return _real(Path(HF_HUB_CACHE, "--".join(["datasets", *name.split("/")])))


def _real(path: Path) -> Path:
    """`Path.resolve` would raise for a loop of links."""
    return Path(os.path.realpath(path))
