"""Tells whether a resumed run has the data that its checkpoint was made on."""

import hashlib
import os
from typing import TYPE_CHECKING

from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import SampleRowIds

if TYPE_CHECKING:
    from datasets import Dataset

_BLOCK_BYTES, _MOST_BLOCKS = 1 << 20, 1024
_TEXT_COLUMNS = ("chosen_input_ids", "input_ids", "messages", "text")  # not the paths: data may move between machines


def of_order(row_ids: SampleRowIds) -> str:
    """Return a hash of which rows each sample holds."""
    return hashlib.sha256(row_ids.ids.tobytes() + row_ids.positions().tobytes()).hexdigest()[:16]


def of_dataset(dataset: "Dataset", row_ids: SampleRowIds, rows: int = 64) -> str:
    """Hash the order of all rows and the text of about `rows`. The fingerprints of `datasets` change between runs."""
    digest = hashlib.sha256(row_ids.ids.tobytes())
    if hasattr(dataset, "with_format") and len(dataset):
        table = dataset.with_format("arrow")[:: max(len(dataset) // rows, 1)]
        for name in _TEXT_COLUMNS:
            if name in table.column_names:
                digest.update(repr(table[name].to_pylist()).encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def of_source(source: DataSource) -> str | None:
    """Hash a source's files, or return None if they are not on disk. Above 1 GiB, hash the sizes and a 1 GiB sample."""
    files = source.files or [source.name]
    if not all(map(os.path.isfile, files)):
        return None
    digest = hashlib.sha256()
    try:
        sizes = [os.path.getsize(name) for name in files]
        stride = max(sum(sizes) // _MOST_BLOCKS, _BLOCK_BYTES)
        for name, size in zip(files, sizes, strict=True):
            digest.update(str(size).encode())
            with open(name, "rb") as file:
                for start in range(0, size, stride):
                    file.seek(start)
                    digest.update(file.read(_BLOCK_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:16]
