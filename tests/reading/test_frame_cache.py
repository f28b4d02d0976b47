import errno
import multiprocessing
import os
import shutil

import numpy as np
import pytest
from support.clips import H264, encode, read_barcode

from trainfeed import Settings
from trainfeed.reading import recording
from trainfeed.reading.cache import frame_cache as cache_module
from trainfeed.reading.cache.frame_cache import FrameCache, key_of
from trainfeed.reading.session import ReadingSession
from trainfeed.video import open_video


def get(cache, name):
    return cache.load(key_of(name), lambda *entry: entry, 1 << 20)


@pytest.fixture
def read(tmp_path):
    def read(path, frames=(3, 70), size=(64, 96), **settings):
        reader = ReadingSession(Settings.load({"video_cache_dir": tmp_path / "cache", **settings}, {})).reader
        with recording.record() as book, reader.open(str(path)) as video:
            pixels = video.frames(np.array(frames), size)
        return [read_barcode(frame) for frame in pixels], book.reads[0].cache_hit, pixels

    return read


@pytest.mark.parametrize("form", ["raw", "jpeg"])
def test_a_hit_gives_the_pixels_of_the_miss(read, clip, form):
    miss, hit = read(clip, video_cache_format=form), read(clip, video_cache_format=form)
    assert (miss[:2], hit[:2]) == (([3, 70], False), ([3, 70], True))
    np.testing.assert_array_equal(miss[2], hit[2])


def test_whatever_shapes_the_frames_is_in_the_key(read, clip, tmp_path):
    video = shutil.copy(clip, tmp_path / "video.mp4")
    read(video)
    assert not any(
        read(video, **other)[1] for other in ({"frames": (3, 71)}, {"size": (32, 48)}, {"video_cache_format": "jpeg"})
    )
    before = os.stat(video)
    encode(video, indices=range(100, 350))
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(video)[:2] == ([103, 170], False)


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9), lambda _: b""])
def test_a_corrupt_entry_is_replaced(read, clip, tmp_path, spoil):
    read(clip)
    for entry in (tmp_path / "cache").rglob("*.entry"):
        entry.write_bytes(spoil(entry.read_bytes()))
    assert [read(clip)[:2] for _ in range(2)] == [([3, 70], False), ([3, 70], True)]


@pytest.mark.parametrize("name", ["pause.mp4", "pause.ts"])  # a transport stream's times leave the pause out
def test_a_video_with_a_long_pause_is_indexed_once(read, tmp_path, monkeypatch, name):
    path = encode(tmp_path / name, f"-vf setpts=PTS+floor(N/50)*60/TB -vsync vfr {H264}", range(75))
    read(path)
    open_video.forget_indexes()
    monkeypatch.delattr(open_video.Video, "_build_index")
    assert read(path)[:2] == ([3, 70], True)


def test_a_full_disk_only_costs_the_hit(read, clip, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert [read(clip)[:2] for _ in range(2)] == [([3, 70], False)] * 2
    assert not list(tmp_path.rglob("*.part"))


def _die_while_writing(folder):
    os.replace = lambda *_: os.kill(os.getpid(), 9)
    FrameCache(folder, 1e6).put(key_of(0), {}, b"x" * 100)


def test_a_killed_writer_leaves_no_entry(tmp_path):
    (writer := multiprocessing.get_context("fork").Process(target=_die_while_writing, args=(tmp_path,))).start()
    writer.join()
    cache = FrameCache(tmp_path, 1e6)
    assert (writer.exitcode, get(cache, 0)) == (-9, None)
    cache.put(key_of(0), {}, b"y")
    assert get(cache, 0) == ({}, b"y")


def _epoch(folder, seed):
    cache, hits = FrameCache(folder, 50 * 1100), 0
    for row in np.random.default_rng(seed).permutation(100).tolist():
        if entry := get(cache, row):
            assert entry == ({"row": row}, bytes([row]) * 1000)
            hits += 1
        else:
            cache.put(key_of(row), {"row": row}, bytes([row]) * 1000)
    return hits


def test_many_writers_keep_to_the_limit_and_a_full_cache_still_helps(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(_epoch, [(tmp_path, seed) for seed in range(4)])
    assert FrameCache(tmp_path, 0).used_bytes() <= 50 * 1100
    assert _epoch(tmp_path, 9) >= 40


def test_a_run_with_a_lower_limit_only_stops_adding(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_RECOUNT_S", -1)
    large, small = FrameCache(tmp_path, 1e6), FrameCache(tmp_path, 5000)
    for name in range(20):
        large.put(key_of(name), {}, bytes(1000))
    small.put(key_of("more"), {}, bytes(1000))
    assert not small.has(key_of("more"))
    assert all(get(cache, name) for name in range(20) for cache in (large, small))


@pytest.mark.parametrize("text", [b"", b"\xff", b"-99999 0", b"9999 " + b"9" * 400])
def test_an_invalid_counter_is_counted_again(tmp_path, text):
    cache = FrameCache(tmp_path, 2500)
    for name in range(3):
        cache.put(key_of(name), {}, bytes(1000))
        (cache.root / "usage").write_bytes(text)
    assert [cache.has(key_of(name)) for name in range(3)] == [True, True, False]


def test_its_folder_is_the_one_that_the_system_would_open(read, clip, tmp_path):
    (tmp_path / "elsewhere" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere" / "inner")
    folder = f"{tmp_path}/link/../frames"
    assert [read(clip, video_cache_dir=folder)[1] for _ in range(2)] == [False, True]
    assert list((tmp_path / "elsewhere" / "frames").rglob("*.entry"))
    assert not (tmp_path / "frames").exists()


def test_it_deletes_only_its_own_files(tmp_path, monkeypatch):
    cache = FrameCache(tmp_path, 1500)
    cache.put(key_of("old"), {}, bytes(1000))
    (old,) = tmp_path.rglob("*.entry")
    others = [tmp_path / "video.entry", old.with_name("notes.entry")]
    for path in [*others, old]:
        path.touch()
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache_module, "_RECOUNT_S", -1)
    cache.put(key_of("new"), {}, bytes(1000))
    assert (cache.has(key_of("old")), cache.has(key_of("new"))) == (False, True)
    assert all(path.exists() for path in others)
