"""Rows, micro-batches and workers that want the same frames share a read, and a long read gets the idle cores."""

import contextlib
import functools
import gc
import itertools
import os
import random
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.clips import encode, read_barcode
from torch.utils.data import DataLoader

from trainfeed import Settings, read_video
from trainfeed.reading import qwen_utils, recording
from trainfeed.reading.cache import shared_reads
from trainfeed.reading.cache.shared_reads import RecentReads, SpareCores
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import machine
from trainfeed.video import decode as decoding
from trainfeed.video.decode import UnexpectedFrames


@pytest.fixture
def session():
    return ReadingSession(Settings()).open()


def read(session, video, frames=(0, 30), size=None):
    """Return the frames' numbers, and whether the read was shared."""
    with session.sharing_reads(), recording.record() as book, session.reader.open(str(video)) as opened:
        pixels = opened.frames(np.array(frames), size)
    return [read_barcode(frame) for frame in pixels], book.reads[0].shared


def test_only_the_same_frames_of_the_same_file_are_shared(session, tmp_path):
    video = encode(tmp_path / "a.mp4", indices=range(50))
    assert [read(session, video) for _ in range(2)] == [([0, 30], False), ([0, 30], True)]
    assert read(session, video, (0, 31)) == ([0, 31], False)
    assert read(session, video, size=(90, 160)) == ([0, 30], False)
    assert read(session, video) == ([0, 30], True)
    shutil.copy(encode(tmp_path / "b.mp4", indices=range(100, 150)), video)
    assert read(session, video) == ([100, 130], False)


@pytest.mark.contract
def test_code_that_writes_to_its_frames_spoils_no_other_row(session, clip):
    load_video = pytest.importorskip("transformers.video_utils").load_video
    fetch_video = pytest.importorskip("qwen_vl_utils").fetch_video
    element = {"video": str(clip), "nframes": 2}

    def as_an_unknown_template():
        with qwen_utils.as_uint8(shapes_suffice=False):
            return fetch_video(element)

    ways = [lambda: load_video(str(clip), num_frames=2, backend="pyav")[0], as_an_unknown_template]
    with session.sharing_reads(), recording.record() as book:
        for way in [*ways, lambda: fetch_video(element)] * 2:
            frames = way()
            assert frames.any()
            frames[:] = 0
    assert sum(one.shared for one in book.reads) >= 4


class Frames:
    def __init__(self, key, size):
        self.key, self.size = key, size


def test_memory_stays_within_the_limits_or_else_holds_only_what_is_asked():
    recent, alive, rng = RecentReads(), weakref.WeakSet(), random.Random(0)
    sizes = [rng.randrange(2 * shared_reads.MAX_BYTES >> rng.choice([0, 6])) for _ in range(30)]
    decoded = []

    def decode(key, held):
        decoded.append(key)
        alive.add(frames := Frames(key, sizes[key]))
        fits = sum(one.size for one in alive) <= shared_reads.MAX_BYTES and len(alive) <= shared_reads.MAX_READS
        assert fits or {one.key for one in alive} <= {key, *held}
        return frames

    for _ in range(300):
        keys, holds_all, decoded[:] = rng.choices(range(30), k=rng.randint(1, 12)), rng.random() < 0.5, []
        with recent.sharing(holds_all):
            for key in np.repeat(keys * 2, 2):
                own = functools.partial(decode, key, keys if holds_all else [])
                assert recent.share(str(key), sizes[key], own).key == key
        assert all(one != other for one, other in itertools.pairwise(decoded))
        assert not holds_all or len(decoded) == len(set(decoded))
    assert recent.share(str(keys[-1]), 1, lambda: "not sharing") == "not sharing"


def test_threads_wait_for_one_read_and_an_error_is_not_kept():
    recent, calls = RecentReads(), []

    def decode():
        calls.append(1)
        time.sleep(0.02)
        if len(calls) == 1:
            raise OSError
        return "frames"

    with recent.sharing(False), ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(recent.share, "key", 1, decode) for _ in range(4)]
    assert sorted("error" if one.exception() else one.result() for one in asked) == ["error", *["frames"] * 3]
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("end", "expected"), [("returns", "theirs"), ("raises", "own"), ("dies", "own"), ("hangs", "own")]
)
def test_a_worker_takes_another_s_read_or_else_does_its_own(tmp_path, end, expected):
    path, (begun, tell) = tmp_path / "reads" / "key", os.pipe()

    def theirs():
        os.write(tell, b".")
        while end == "hangs" or not path.stat().st_size:  # until it is asked
            time.sleep(0.005)
        if end == "dies":
            os._exit(0)
        return {"returns": "theirs"}[end]

    if not (child := os.fork()):
        try:
            shared_reads.read_once(path, theirs, 0)
        finally:
            os._exit(0)
    os.read(begun, 1)
    try:
        assert shared_reads.read_once(path, lambda: "own", 0.05 if end == "hangs" else 60) == expected
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
    assert shared_reads.read_once(path, lambda: "next", 0) == "next"
    assert not path.exists()
    assert shared_reads.read_once(tmp_path / "no" / "folder" / "key", lambda: "alone", 0) == "alone"


@pytest.fixture
def decoders(session, monkeypatch):
    """Act as one of three workers on four cores. Record each decoded range's thread and its decoder's threads."""
    monkeypatch.setattr(machine, "own_cores", lambda: set(range(4)))
    monkeypatch.setattr(machine, "loader_workers", lambda: 3)
    seen, original = [], decoding.decode_run

    def decode_run(track, packets, run, sink):
        if 0 not in run.wanted.values():  # indexing decodes the first frame
            seen.append((threading.current_thread(), track.threads))
        time.sleep(0.03)  # so that one thread does not take all the runs
        original(track, packets, run, sink)

    monkeypatch.setattr(decoding, "decode_run", decode_run)
    return seen


FRAMES = range(49, 250, 50)


def test_a_long_read_takes_the_idle_cores_and_no_others(session, decoders, clip):
    cores = session.reader.coordinator.cores()
    for busy, expected in [(2, 1), (1, 2), (0, 3)]:
        decoders.clear()
        with cores.using(busy), session.reader.open(str(clip)) as video:
            pixels = video.frames(np.array(FRAMES))
        assert len({thread for thread, _ in decoders}) == expected
        assert cores.balance() == 3
    np.testing.assert_array_equal(pixels, read_video(clip, indices=FRAMES, threads=1).data)


def test_a_short_read_borrows_nothing(session, decoders, clip):
    assert read(session, clip, (50, 100, 150))[0] == [50, 100, 150]
    assert len({thread for thread, _ in decoders}) == 1


def test_a_borrowed_core_goes_back_when_its_worker_wakes(session, decoders, clip, monkeypatch):
    monkeypatch.setattr(SpareCores, "balance", lambda _: -1 if decoders else 1)
    assert read(session, clip, FRAMES)[0] == list(FRAMES)
    turns = [thread for thread, _ in decoders]
    assert sorted(map(turns.count, set(turns))) == [1, 4]


def test_one_long_gop_gets_the_idle_cores_as_frame_threads(session, decoders, tmp_path):
    video = encode(tmp_path / "one.mp4", "-c:v libx264 -preset ultrafast -g 1000 -sc_threshold 0", range(400))
    assert read(session, video, (5, 399))[0] == [5, 399]
    assert [count for _, count in decoders] == [3]


def test_a_borrowed_thread_that_fails_leaves_no_thread_and_no_loan(session, decoders, clip, monkeypatch):
    """The read then goes on in order, as after any surprise."""
    decode_run, held = decoding.decode_run, weakref.WeakSet()

    def fail_if_borrowed(*args):
        decode_run(*args)
        if threading.current_thread().name.startswith("trainfeed-decode"):
            held.add(decoder := Frames(0, 0))  # noqa: F841
            raise UnexpectedFrames

    monkeypatch.setattr(decoding, "decode_run", fail_if_borrowed)
    before = threading.active_count()
    gc.disable()
    try:
        assert read(session, clip, FRAMES)[0] == list(FRAMES)
        assert (len(held), threading.active_count()) == (0, before)
    finally:
        gc.enable()
    assert len({thread for thread, _ in decoders}) == 3
    assert session.reader.coordinator.cores().balance() == 3


def test_a_killed_worker_s_cores_are_idle(tmp_path):
    cores = SpareCores(tmp_path / "cores", 3)
    if not (child := os.fork()):
        with cores.using(2):
            os._exit(0)
    os.waitpid(child, 0)
    assert len(os.listdir(tmp_path / "cores")) == 2
    assert cores.balance() == 3


def shared_files():
    """Return the memory files that this process has mapped. It keeps none of them open."""
    return len(
        {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:trainfeed" in line}
    )


@pytest.mark.contract
def test_a_worker_s_frames_travel_in_the_memory_that_they_were_read_into(clip, tmp_path):
    """Decoded, shared, from the cache, and decoded again because the cache's entry is corrupt."""
    fetch_video = pytest.importorskip("qwen_vl_utils").fetch_video
    element = {"video": str(clip), "nframes": 4}
    with ReadingSession(Settings()):
        expected = fetch_video(element)
    session = ReadingSession(Settings.load({"video_cache_dir": tmp_path})).open()

    def build(way):
        if way == "spoilt":
            entry = max(tmp_path.glob("*/*/*.entry"), key=os.path.getsize)
            entry.write_bytes(entry.read_bytes()[:-9] + b"not these")
        sharing = session.sharing_reads() if way in ("decoded", "shared") else contextlib.nullcontext()
        with sharing, recording.record(light=True) as book, qwen_utils.as_uint8(shapes_suffice=True):
            frames = fetch_video(element)
        return frames, frames.is_shared(), (book.reads[0].shared, book.reads[0].cache_hit)

    batches = list(DataLoader(["decoded", "shared", "cached", "spoilt"], None, num_workers=1, collate_fn=build))
    assert [how for _, _, how in batches] == [(False, False), (True, False), (False, True), (False, False)]
    assert all(needs_no_copy and torch.equal(frames.float(), expected) for frames, needs_no_copy, _ in batches)
    assert shared_files() == 3
    batches.clear()
    assert shared_files() == 0
