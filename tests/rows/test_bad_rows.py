"""Tests that bad rows are reported and left out, through each framework's command line."""

import os
import shutil

import numpy as np
import pytest
from support.clips import encode
from support.data import barcodes_in, video_row, video_rows


@pytest.fixture
def short(tmp_path):
    return encode(tmp_path / "short.mp4", indices=range(25))


def test_bad_files_are_named_once_and_ranks_stay_in_step(lab, clips, short):
    bad = [clips / "truncated_no_moov.mp4", lab.folder / "gone <b>.mp4"]
    run = lab.train(video_rows(short, bad[0], short, bad[1], short), {"max_bad_rows": 2}, 2, num_train_epochs=2)
    assert run.trained(epoch=1) == run.trained(epoch=2) == {0: 1, 2: 1, 4: 1}
    assert all("pixel_values_videos" in batch for batch in run.batches())
    assert np.isfinite(run.losses).all()
    assert set(run.ledger("row", "video")) == {(2, str(bad[0])), (4, str(bad[1]))}
    word = "Skipped" if lab.is_swift else "Dropped"  # LLaMA-Factory meets them as it tokenizes
    assert [run.log.count(f"{word}: row {row} of") for row in (2, 4)] == [1, 1]
    assert "No such file" in run.log
    assert "gone &lt;b&gt;.mp4" in (run.output / "trainfeed" / "report.html").read_text()


def test_too_many_bad_rows_stop_every_rank_with_the_list(lab, clips, short):
    rows = video_rows(*[short, clips / "html_error.mp4"] * 4)
    run = lab.train(rows, True, 2, ok=False)
    assert run.log.count("cannot be used, and max_bad_rows is 1") == 2
    assert "html_error.mp4" in run.log.rpartition("max_bad_rows is 1")[2]
    stock = lab.train(rows, None, ok=lab.is_swift)
    if lab.is_swift:
        assert stock.trained().total() == 8


def test_when_no_row_is_usable_the_real_cause_is_given(lab):
    run = lab.train(video_rows(lab.folder / "a.mp4", lab.folder / "b.mp4"), ok=False)
    assert ".mp4': No such file" in run.log.rpartition("DataError")[2]


def test_a_length_limit_through_video_tokens_skips_the_row(lab, clip, short):
    arguments = {"lf": {"cutoff_len": 120}, "swift": {"max_length": 120, "truncation_strategy": "right"}}
    run = lab.train(video_rows(short, clip), **arguments)
    assert run.trained() == {0: 1}
    assert run.ledger("row", "reason", "bad") == [(2, "the length limit cuts through its media", True)]
    if lab.is_swift:  # by default it deletes such a row, and trains another in its place
        assert lab.train(video_rows(short, clip), None, max_length=120).trained() == {0: 2}
        assert lab.train(video_rows(short, clip), max_length=120).trained() == {0: 1}
    else:
        lab.train(video_rows(short, clip), None, ok=False, **arguments)


@pytest.mark.swift
def test_a_stalled_file_times_out_in_a_worker_once_an_epoch(lab, short):
    os.mkfifo(stalled := lab.folder / "stalled.mp4")
    arguments = {"num_train_epochs": 3, "dataloader_num_workers": 1, "dataset_shuffle": False}
    run = lab.train(video_rows(short, stalled), {"video_timeout": 2}, **arguments)
    assert run.trained() == {0: 3}
    assert all("not read within 2 s" in why for (why,) in run.ledger("why"))
    assert sum(step["build_s"] > 2 for step in run.lines("steps")) >= 3


@pytest.mark.llamafactory
def test_a_video_that_goes_bad_after_tokenizing_is_skipped_in_training(lab, short):
    fragile = shutil.copy(short, lab.folder / "fragile.mp4")
    rows, arguments = lab.rows_file(video_rows(short, fragile, short)), {"per_device_train_batch_size": 3}
    lab.train(rows, **arguments)
    fragile.write_bytes(bytes(fragile.stat().st_size))
    run = lab.train(rows, **arguments)
    assert run.trained() == {0: 1, 2: 1}
    assert run.ledger("row", "action") == [(2, "skipped")]


@pytest.mark.llamafactory
def test_the_token_cache_notices_a_video_that_arrives_or_is_replaced(lab, short):
    rows = lab.rows_file([video_row(0, short), video_row(1, "late.mp4")])
    assert lab.train(rows).trained() == {0: 1}
    shutil.copy(short, rows.with_name("late.mp4"))
    assert lab.train(rows).trained() == {0: 1, 1: 1}
    encode(rows.with_name("late.mp4"), indices=range(50))
    assert barcodes_in(lab.train(rows).by_row()[1]) == [[0, 16, 32, 49]]
