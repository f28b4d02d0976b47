"""Identifies rows by their content, so that a resume finds them again in a data file that was edited."""

import base64
import hashlib
import json
from typing import TYPE_CHECKING

import numpy as np

from trainfeed.rows.row_ids import ROW, Ids
from trainfeed.runtime.distributed import World
from trainfeed.video.sources import arrow_refs

if TYPE_CHECKING:
    import datasets

Hashes = Ids  # 64 bits for each row. They are stored in checkpoints, so `hash_row` must not change.
_UNKNOWN = 0
_ROWS_AT_ONCE = 256
_MEDIA_BYTES = 1 << 16  # of media inside a table; reading all of them would take as long as an epoch


def hash_row(row: dict[str, object]) -> int:
    """Return a 64-bit hash of a row's content."""
    text = json.dumps(_normalized(row), sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _normalized(value: object) -> object:
    """Remove what depends on a row's neighbours. They can add a null field to it, or turn an integer into a float."""
    if isinstance(value, dict):
        return {name: _normalized(each) for name, each in value.items() if each is not None and name != ROW}
    if isinstance(value, list):
        return [each if type(each) is int else _normalized(each) for each in value]
    if isinstance(value, str) and arrow_refs.is_reference(value):  # its text says where the bytes are
        with arrow_refs.resolved(value).open() as file:
            value = file.read(_MEDIA_BYTES)
    if isinstance(value, bytes):
        return hashlib.blake2b(value[:_MEDIA_BYTES]).hexdigest()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def encode(hashes: Hashes) -> str:
    """Return the hashes as base64 text. `decode` reads it back."""
    return base64.b64encode(hashes.astype("<i8").tobytes()).decode()


def decode(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text), "<i8").astype(np.int64)


class RowHashes:
    """Holds the hashes of a run's rows. Each is computed when first needed, so the start of a run does not wait."""

    def __init__(self) -> None:
        self._tables: dict[int, datasets.Dataset] = {}  # by the number of the source
        self._hashes: dict[int, Hashes] = {}

    def add(self, source: int, dataset: object) -> None:
        """Remember a source's rows as they were loaded. Only a table can be read without running the user's code."""
        if hasattr(dataset, "with_format"):
            self._tables[source] = dataset.with_format("arrow")
            self._hashes[source] = np.full(len(self._tables[source]), _UNKNOWN, np.int64)

    def covers(self, source: int) -> bool:
        return source in self._hashes

    def of(self, source: int, rows: Ids, world: World) -> Hashes:
        """Return the hashes of some rows of a source. All ranks must call this, since they share the work."""
        own = np.array_split(rows, world.size)[world.rank]
        hashes = np.concatenate(world.all_gather_list([world.run_and_share_errors(lambda: self._look_up(source, own))]))
        self._hashes[source][rows] = hashes
        return hashes

    def _look_up(self, source: int, rows: Ids) -> Hashes:
        hashes = self._hashes[source]
        missing = np.unique(rows[hashes[rows] == _UNKNOWN])
        for start in range(0, len(missing), _ROWS_AT_ONCE):
            some = missing[start : start + _ROWS_AT_ONCE]
            hashes[some] = [hash_row(row) for row in self._tables[source][some.tolist()].to_pylist()]
        return hashes[rows]

    def state_dict(self) -> dict[str, str]:
        """Return all hashes, to store beside tokens that a later run loads without the data files."""
        return {
            str(source): encode(self._look_up(source, np.arange(len(hashes))))
            for source, hashes in self._hashes.items()
        }

    def load_state_dict(self, state: dict[str, str]) -> None:
        self._tables, self._hashes = {}, {int(source): decode(text) for source, text in state.items()}
