"""Read Parquet files, and data sets of the `datasets` library. Both take a second to import, so that is put off."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollwright.core.errors import InputError
from rollwright.data.config import Reading

_BATCH = 256


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def open_dataset(source: Path | str, config: Reading, *, held_out: bool) -> Any:
    """Load one split from the hub, from a folder that is a copy of it, or from one that `save_to_disk` wrote."""
    import datasets

    is_saved = isinstance(source, Path) and any(
        (source / each).exists() for each in ("state.json", "dataset_dict.json")
    )
    try:
        loaded = datasets.load_from_disk(str(source)) if is_saved else datasets.load_dataset(str(source), config.subset)
    except Exception as error:  # the hub client and each format have their own kinds
        what = f"{source} is a folder, and not a data set. Name a file in it"
        if isinstance(source, str):
            what = f"{source!r} is not a file here, and the hub did not give it as a data set. Check data.subset too"
        raise InputError(f"{what}. The cause: {' '.join(str(error).split())[:400]}") from error
    if not isinstance(loaded, dict):
        return loaded
    usual = ["test", "validation"] if held_out else ["train"]
    wanted = [config.split] if config.split else usual
    for split in wanted:
        if split in loaded:
            return loaded[split]
    raise InputError(f"{source} has no split {wanted[0]!r}, only {', '.join(loaded)}. Choose one with split.")


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    has_transform = dataset.format["type"] == "custom"
    if not has_transform and "Image(" in repr(dataset.features):  # Arrow gives images as files, and not decoded
        return (row for table in dataset.with_format("arrow").iter(_BATCH) for row in table.to_pylist())
    batches = (dataset if has_transform else dataset.with_format(None)).iter(_BATCH)
    return (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
