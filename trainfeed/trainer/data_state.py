"""The part of a checkpoint that says which data a run had, and which of it the epoch has done."""

import os
from dataclasses import dataclass, field

import numpy as np

from trainfeed.feed.builder import Builder
from trainfeed.rows import fingerprints
from trainfeed.rows.origins import ROW_BITS, Ids
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.world import World
from trainfeed.schedule.position import Counts, has_had_its_turn, pack_counts, unpack_counts

_SAMPLED_ROWS = 4096  # of a dataset that has no files to read


@dataclass
class Match:
    """What a checkpoint's epoch had done, in terms of today's samples."""

    done: Counts | None  # None: the checkpoint does not say
    is_same_data: bool  # the same rows in the same samples
    edited: list[str] = field(default_factory=list)  # sources whose rows can be matched only by number
    is_exact: bool = True
    again: list[int] = field(default_factory=list)  # rows that are done, but share a sample with one that is not


class DataState:
    def __init__(self, builder: Builder, world: World) -> None:
        """A collective."""
        self._catalog = builder.origins.catalog
        self.origins = builder.samples.origins(builder.origins)  # by sample
        self._numbers: list[int] = np.unique(self.origins.ids >> ROW_BITS).tolist()
        self._order = fingerprints.of_order(self.origins)

        def fingerprint() -> tuple[str, list[str]]:
            dataset = builder.samples.base
            files = [fingerprints.of_source(self._catalog.sources[number]) for number in self._numbers]
            sampled = "" if all(files) else fingerprints.of_dataset(dataset, builder.origins, _SAMPLED_ROWS)
            return fingerprints.of_dataset(dataset, builder.origins), [file or sampled for file in files]

        self._dataset, self._contents = world.from_first(fingerprint)

    def rows_in(self, done: Counts) -> Ids:
        return np.repeat(self.origins.ids, done[self.origins.positions()])

    def record(self, done: Counts) -> Record:
        """By sample, which is exact, and by row of each file, which holds through any other shuffle or packing."""
        rows, sources = self.rows_in(done), []
        for number, content in zip(self._numbers, self._contents, strict=True):
            source = self._catalog.sources[number]
            turns = np.bincount(rows[rows >> ROW_BITS == number] - (number << ROW_BITS), minlength=source.rows)
            sources.append({"name": source.name, "rows": source.rows, "content": content, "done": pack_counts(turns)})
        return {"dataset": self._dataset, "sample_rows": self._order, "done": pack_counts(done), "sources": sources}

    def match(self, stored: Record) -> Match:
        if "sources" not in stored:  # release 0.1.0 kept only this
            return Match(None, stored.get("dataset") == self._dataset)
        if stored["sample_rows"] == self._order and [old["content"] for old in stored["sources"]] == self._contents:
            return Match(unpack_counts(stored["done"], len(self.origins)), is_same_data=True)

        ids, unmatched, match = self.origins.ids, list(stored["sources"]), Match(None, is_same_data=False)
        turns = np.zeros(len(ids), np.int64)
        for number, content in zip(self._numbers, self._contents, strict=True):
            source = self._catalog.sources[number]
            old = _take_counterpart(unmatched, source.name, content)
            if old is None:
                continue
            if old["content"] != content:
                match.edited.append(source.name)
            old_turns = np.zeros(max(source.rows, old["rows"]), np.int64)
            old_turns[: old["rows"]] = unpack_counts(old["done"], old["rows"])
            is_own = ids >> ROW_BITS == number
            turns[is_own] = old_turns[ids[is_own] - (number << ROW_BITS)]
        match.edited += [old["name"] for old in unmatched]  # gone, or renamed and edited too

        is_done, samples = has_had_its_turn(ids, turns), self.origins.positions()
        match.done = (np.bincount(samples[~is_done], minlength=len(self.origins)) == 0).astype(np.int64)
        match.again = ids[is_done & (match.done[samples] == 0)].tolist()
        match.is_exact = not match.edited
        return match


def _take_counterpart(stored: list[Record], name: str, content: str) -> Record | None:
    """By content first, so that a file may move or be renamed."""
    by_content = [old for old in stored if old["content"] == content]
    by_name = [old for old in stored if old["name"] == name]
    by_base_name = [old for old in stored if os.path.basename(old["name"]) == os.path.basename(name)]
    for old in (*by_content, *by_name, *by_base_name):
        stored.remove(old)
        return old
    return None
