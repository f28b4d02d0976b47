"""Tests where each sample's length comes from, how it is cached, and what a sample that fails costs."""

import errno
import os
import random
import time

import datasets
import numpy as np
import pytest

from trainfeed import Settings
from trainfeed.balance.lengths import Lengths
from trainfeed.reading import recording
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import RowCatalog, SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session


class Lazy(list):
    """Each item is a length, or what happens in its place."""

    def __getitem__(self, index):
        assert recording.current().purpose == "count"
        random.random()
        item = super().__getitem__(index)
        return {"input_ids": [1] * (item() if callable(item) else item)}


@pytest.fixture
def lengths_of(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("trainfeed.balance.lengths.max_encoders", lambda _: 2)
    (tmp_path / "rows.jsonl").write_text("rows")

    def lengths_of(dataset, rows=None, key="key"):
        catalog = RowCatalog()
        ids = catalog.add(DataSource(str(tmp_path / "rows.jsonl"), 6))
        row_ids = SampleRowIds(catalog, ids[rows or list(range(len(dataset)))])
        return Lengths(Session(Settings()), World(), Samples(dataset), row_ids, key)

    return lengths_of


@pytest.mark.parametrize(
    "columns",
    [
        {"input_ids": [[1], [1, 1, 1], [1, 1]]},
        {"chosen_input_ids": [[1], [1], [1, 1]], "rejected_input_ids": [[1], [1, 1, 1], [1]]},
        {"lengths": [[1, 1], [2, 3], [2]]},
        {"length": [1, 3, 2]},
    ],
)
def test_a_tokenized_dataset_has_its_lengths_in_its_own_order(lengths_of, columns):
    parts = [datasets.Dataset.from_dict(columns).select([n]).flatten_indices() for n in range(3)]
    lengths = lengths_of(datasets.concatenate_datasets(parts).select([2, 0, 1]))
    assert (lengths.is_lazy, lengths.tokens.tolist()) == (False, [2, 1, 3])


def test_a_column_that_only_has_the_name_is_not_taken_for_lengths(lengths_of):
    assert lengths_of(datasets.Dataset.from_dict({"length": ["long", "short"]})).is_lazy


def test_lengths_are_cached_by_row_until_the_file_or_the_key_changes(lengths_of, tmp_path):
    state = random.getstate()
    assert lengths_of(Lazy([5, 6, 7]), [0, 1, 2]).measure(np.arange(3), 60) == 3
    assert random.getstate() == state
    other = lengths_of(Lazy([7, 9, 5]), [2, 4, 0])
    assert other.tokens.tolist() == [7, 0, 5]
    assert other.measure(np.arange(3), 60) == 1
    assert lengths_of(Lazy([0] * 6)).tokens.tolist() == [5, 6, 7, 0, 9, 0]

    assert not lengths_of(Lazy([0] * 6), key="other").tokens.any()
    (tmp_path / "rows.jsonl").write_text("other rows")
    assert not lengths_of(Lazy([0] * 6)).tokens.any()


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 9}', '{"format_version": 1, "tokens": "AAAA"}'])
def test_a_damaged_file_is_measured_again(lengths_of, tmp_path, text):
    lengths_of(Lazy([5])).measure(np.arange(1), 60)
    (file,) = (tmp_path / "cache").glob("*/*.json")
    file.write_text(text)
    assert lengths_of(Lazy([6])).measure(np.arange(1), 60) == 1
    assert lengths_of(Lazy([0])).tokens.tolist() == [6]


def test_a_cache_that_cannot_be_written_only_prints_a_message(lengths_of, tmp_path, capsys):
    (tmp_path / "cache").write_text("not a folder")
    lengths = lengths_of(Lazy([5]))
    lengths.measure(np.arange(1), 60)
    assert lengths.tokens.tolist() == [5]
    assert "cannot be cached" in capsys.readouterr().err


def test_a_sample_that_fails_or_crashes_gets_the_median_and_is_not_cached(lengths_of):
    lengths = lengths_of(Lazy([2, lambda: 1 / 0, 4, 9, lambda: os._exit(1)]))
    assert lengths.measure(np.arange(5), 60) == 5
    assert lengths.estimates(np.arange(5)).tolist() == [2, 4, 4, 9, 4]
    assert lengths.measure(np.arange(5), 60) == 0
    assert lengths_of(Lazy([0] * 5)).untried(np.arange(5)).tolist() == [1, 4]


def test_a_fork_that_fails_costs_only_the_estimates(lengths_of, monkeypatch):
    def fork():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(os, "fork", fork)
    lengths = lengths_of(Lazy([2, 3]))
    assert lengths.measure(np.arange(2), 60) == 0
    assert lengths.estimates(np.arange(2)).tolist() == [1, 1]


def test_each_samples_media_are_known_in_the_datasets_own_order():
    class Pairs(Samples):
        packed = True
        base = datasets.Dataset.from_dict({"images": [["a"], [], None, ["a"]], "videos": [[], ["b"], [], ["b"]]})

        def members(self, index):
            return self.dataset[index]

    assert Samples(Pairs.base.select([3, 2, 1, 0])).modalities().tolist() == [3, 0, 2, 1]
    assert Pairs([[0, 1], [2]]).modalities().tolist() == [3, 0]
    assert Samples(Pairs.base.select([1, 1])).modalities() is None


def test_a_sample_that_hangs_does_not_hold_up_the_run(lengths_of, monkeypatch):
    monkeypatch.setattr("trainfeed.balance.lengths._GRACE_S", 0)
    lengths = lengths_of(Lazy([lambda: time.sleep(3600), 3, 4]))
    lengths.measure(np.arange(3), 1)
    assert lengths.tokens[0] <= 0
    assert 2 in lengths.untried(np.arange(3))
