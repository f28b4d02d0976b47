"""Records in a checkpoint which data a run had, and which of its rows the epoch has finished.

Rows of an unchanged file are found again by their numbers, and rows of an edited file by their content.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.preprocessing.provenance import RowHashes, decode_hashes, encode_hashes
from trainfeed.rows.row_ids import ROW_BITS, Ids, SampleRowIds
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.redaction import redact_text
from trainfeed.schedule.layout import Counts, among_first, pack_counts, unpack_counts

if TYPE_CHECKING:
    from datasets import Dataset

_BLOCK_BYTES, _MOST_BLOCKS = 1 << 20, 1024
_TEXT_COLUMNS = ("chosen_input_ids", "input_ids", "messages", "text")  # not the paths: data may move between machines
_SAMPLED_ROWS = 4096  # of a dataset that has no files to read
PartlyDone = Mapping[int, tuple[int, ...]]  # by pack, the places of its rows that are done


@dataclass
class Match:
    """The work that a checkpoint's epoch had done, in terms of this run's samples."""

    done: Counts | None  # None: the checkpoint does not say
    is_same_data: bool  # the same rows in the same samples
    in_packs: dict[int, tuple[int, ...]] = field(default_factory=dict)  # for the packs that are partly done
    skipped: Ids | None = None  # the rows among those done that were skipped, if the checkpoint says
    edited: list[str] = field(default_factory=list)  # the names of sources that have changed
    missing: int = 0  # rows that were trained, and are no longer in the training set
    by_number: list[str] = field(default_factory=list)  # edited sources whose rows have no hashes
    is_exact: bool = True
    again: list[int] = field(default_factory=list)  # rows that are done, but cannot be taken out of their new pack


class DataState:
    """Identifies the training data, and converts between finished samples and a checkpoint's record of them."""

    def __init__(self, collator: FaultTolerantCollator, hashes: RowHashes, world: World) -> None:
        """Take the fingerprints of the data. This is a collective."""
        self._catalog, self._hashes, self._world = collator.row_ids.catalog, hashes, world
        self._can_split_packs = collator.samples.can_split_packs
        self.row_ids = collator.samples.row_ids_of(collator.row_ids)  # by sample
        self._numbers: list[int] = np.unique(self.row_ids.ids >> ROW_BITS).tolist()
        self._order = _hash_order(self.row_ids)

        def fingerprint() -> tuple[str, list[str]]:
            dataset = collator.samples.base
            files = [_hash_source(self._catalog.sources[number]) for number in self._numbers]
            sampled = "" if all(files) else _hash_dataset(dataset, collator.row_ids, _SAMPLED_ROWS)
            return _hash_dataset(dataset, collator.row_ids), [file or sampled for file in files]

        self._dataset, self._contents = world.broadcast_from_rank0(fingerprint)

    def rows_in(self, done: Counts, in_packs: PartlyDone) -> Ids:
        """Return the rows of the samples that are done, and the finished rows of the other packs."""
        finished = np.repeat(self.row_ids.ids, done[self.row_ids.positions()])
        partly = [self.row_ids.of(pack)[at] for pack, places in in_packs.items() if not done[pack] for at in places]
        return np.concatenate([finished, np.array(partly, np.int64)])

    def record(self, done: Counts, in_packs: PartlyDone, skipped: list[int] | None) -> Record:
        """Return a record of what is done: by sample, by row number, and by row content. This is a collective."""
        rows, sources = self.rows_in(done, in_packs), []
        for number, content in zip(self._numbers, self._contents, strict=True):
            source, counts = self._catalog.sources[number], self._count_by_row(number, rows)
            record = {"name": source.name, "rows": source.rows, "content": content, "done": pack_counts(counts)}
            if skipped is not None:
                record["skipped"] = pack_counts(self._count_by_row(number, np.array(skipped, np.int64)))
            if self._hashes.covers(number):
                record["hashes"] = encode_hashes(self._hashes.of(number, np.flatnonzero(counts), self._world))
            sources.append(record)
        return {"dataset": self._dataset, "sample_rows": self._order, "done": pack_counts(done), "sources": sources}

    def _count_by_row(self, number: int, ids: Ids) -> Counts:
        own = ids[ids >> ROW_BITS == number] - (number << ROW_BITS)
        return np.bincount(own, minlength=self._catalog.sources[number].rows)

    def match(self, stored: Record) -> Match:
        """Find the checkpoint's finished rows among this run's samples. This is a collective."""
        if stored.get("sources") is None:  # release 0.1.0 did not list the rows
            return Match(None, stored.get("dataset") == self._dataset)
        contents = [old["content"] for old in stored["sources"]]
        match = Match(None, stored["sample_rows"] == self._order and contents == self._contents)
        keys, done, skipped = self._keys(stored["sources"], match)
        match.is_exact = not match.by_number

        # After an edit, or after a stop for bad rows, the rows that were skipped may well be fixed.
        tries_again = len(skipped) and (match.edited or stored["stopped"])
        if tries_again:
            done, skipped = done[~_among(done, skipped)], skipped[:0]
        samples, size = self.row_ids.positions(), len(self.row_ids)
        was_done = unpack_counts(stored["done"], size) if match.is_same_data else np.zeros(size, np.int64)
        order = np.argsort(was_done[samples] == 0, kind="stable")  # of a row's copies, prefer those that were done
        is_done = np.empty(len(keys), np.bool_)
        is_done[order] = _among(keys[order], done)

        match.missing = len(done) - int(is_done.sum()) if match.edited else 0
        match.done = (np.bincount(samples[~is_done], minlength=size) == 0).astype(np.int64)
        if match.is_same_data and not tries_again:
            match.done = was_done  # some samplers draw a sample more than once
        if all("skipped" in old for old in stored["sources"]):
            match.skipped = self.row_ids.ids[is_done][_among(keys[is_done], skipped)]
        self._record_partly_done(np.flatnonzero(is_done & (match.done[samples] == 0)), samples, match)
        return match

    def _record_partly_done(self, places: Ids, samples: Ids, match: Match) -> None:
        """Add to `match` the rows at `places`, which are done but share a sample with a row that is not."""
        if not self._can_split_packs or self.row_ids.starts is None:
            match.again = self.row_ids.ids[places].tolist()
            return
        for pack, at in zip(samples[places].tolist(), places - self.row_ids.starts[samples[places]], strict=True):
            match.in_packs[pack] = (*match.in_packs.get(pack, ()), int(at))

    def _keys(self, stored: list[Record], match: Match) -> tuple[Ids, Ids, Ids]:
        """Return a key for each row of this run, the keys of the rows that were done, and those of the skipped ones.

        A key is a row's id where its file is unchanged, and otherwise its hash.
        """
        keys, unmatched = self.row_ids.ids.copy(), list(stored)
        contents = zip(self._numbers, self._contents, strict=True)
        same = {number: _take(unmatched, "content", content) for number, content in contents}
        match.edited = [old["name"] for old in unmatched]
        pairs: list[tuple[int | None, Record]] = [(number, old) for number, old in same.items() if old]
        for number in (number for number, old in same.items() if old is None and match.edited):
            name = redact_text(self._catalog.sources[number].name)  # as it is stored
            old = _take(unmatched, "name", name) or _take(unmatched, "name", name, by_base_name=True)
            if old and not ("hashes" in old and self._hashes.covers(number)):
                match.by_number.append(name)
                pairs.append((number, old))
                continue
            pairs += [(None, old)] if old else []
            if self._hashes.covers(number):
                is_own = self.row_ids.ids >> ROW_BITS == number
                keys[is_own] = self._hashes.of(number, keys[is_own] - (number << ROW_BITS), self._world)
        match.by_number += [old["name"] for old in unmatched if "hashes" not in old]  # gone, or renamed and edited
        pairs += [(None, old) for old in unmatched if "hashes" in old]

        done, skipped = [keys[:0]], [keys[:0]]
        for source, old in pairs:
            counts = unpack_counts(old["done"], old["rows"])
            rows = np.flatnonzero(counts)
            old_keys = decode_hashes(old["hashes"]) if source is None else (source << ROW_BITS) + rows
            done.append(np.repeat(old_keys, counts[rows]))
            if "skipped" in old:
                skipped.append(np.repeat(old_keys, unpack_counts(old["skipped"], old["rows"])[rows]))
        return keys, np.concatenate(done), np.concatenate(skipped)


def _among(keys: Ids, pool: Ids) -> NDArray[np.bool_]:
    """Return whether the pool has each key. A key that it has k times matches only its first k occurrences."""
    pool = np.sort(pool)
    return among_first(keys, np.searchsorted(pool, keys, "right") - np.searchsorted(pool, keys, "left"))


def _take(stored: list[Record], field_name: str, value: str, by_base_name: bool = False) -> Record | None:
    """Remove and return the first stored source whose field has this value."""
    normalize = os.path.basename if by_base_name else str
    found = next((old for old in stored if normalize(old[field_name]) == normalize(value)), None)
    if found:
        stored.remove(found)
    return found


def _hash_order(row_ids: SampleRowIds) -> str:
    """Return a hash of which rows each sample holds."""
    return hashlib.sha256(row_ids.ids.tobytes() + row_ids.positions().tobytes()).hexdigest()[:16]


def _hash_dataset(dataset: "Dataset", row_ids: SampleRowIds, rows: int = 64) -> str:
    """Hash the order of all rows and the text of about `rows`. The fingerprints of `datasets` change between runs."""
    digest = hashlib.sha256(row_ids.ids.tobytes())
    if hasattr(dataset, "with_format") and len(dataset):
        table = dataset.with_format("arrow")[:: max(len(dataset) // rows, 1)]
        for name in _TEXT_COLUMNS:
            if name in table.column_names:
                digest.update(repr(table[name].to_pylist()).encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def _hash_source(source: DataSource) -> str | None:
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
