"""Tests which file a source names, and how errors in reading it are classified."""

import errno
import gc
import io
import itertools
import os
import pickle
import socket
import threading
import time
import types
import urllib.request
from contextlib import closing

import av
import numpy as np
import psutil
import pytest
import requests
from support.clips import H264, encode, ffmpeg
from support.servers import Server

from trainfeed import VideoError, probe_video, read_video
from trainfeed.video import open_video
from trainfeed.video.formats import mp4
from trainfeed.video.sources import read_errors, remote, source
from trainfeed.video.sources.read_errors import fault_of
from trainfeed.video.sources.source import Source

pytestmark = [pytest.mark.contract, pytest.mark.pyav]


@pytest.fixture
def server():
    with closing(Server()) as served:
        yield served


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Write 50 frames in several containers, large enough to take many reads."""
    folder = tmp_path_factory.mktemp("noisy")
    encode(folder / "a.mp4", f"-vf noise=alls=30:allf=t {H264} -g 10 -crf 17 -preset ultrafast", range(50))
    for name in ("a.mkv", "a.ts", "a.h264"):
        ffmpeg("-i", folder / "a.mp4", "-c copy", folder / name)
    assert (folder / "a.mp4").stat().st_size > 300_000
    return folder


def refusal(video, **arguments):
    with pytest.raises(VideoError) as caught:
        read_video(video, num_frames=4, **arguments)
    return caught.value


@pytest.fixture
def tree(tmp_path, clips, monkeypatch):
    """`here/link` leads to `there/sub`, and each folder's `a.mp4` has another number of frames."""
    for folder, frames in (("here", 1), ("there", 2), ("there/sub", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.mp4").write_bytes((clips / f"frames_{frames}.mp4").read_bytes())
    (tmp_path / "here/link").symlink_to(tmp_path / "there/sub")
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path


def test_a_path_names_the_file_that_open_gives(tree):
    assert probe_video("a.mp4").num_frames == 1
    for path in ("link/../a.mp4", tree / "here/link/../a.mp4", "link/../../there/a.mp4"):
        assert probe_video(path).num_frames == 2
        assert Source(path, None).identity() == Source(tree / "there/a.mp4", None).identity()
    for path in ("missing/../a.mp4", "a.mp4/", "a.mp4/../a.mp4", "", "a\0.mp4"):
        assert refusal(path).fault == "absent", path


def test_an_ordinary_path_keeps_its_identity_in_the_frame_cache(tree):
    paths = ["a.mp4", "./a.mp4", "link/a.mp4", "link//./a.mp4", "../there/sub/../a.mp4", "../here/link/a.mp4"]
    for path in [*paths, f"{tree}/here/link/a.mp4"]:
        status = os.stat(path)
        expected = os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        assert Source(path, None).identity() == expected


def test_an_error_keeps_its_fault_through_pickling():
    error = pickle.loads(pickle.dumps(VideoError("message", "a.mp4", fault="passing")))
    assert (str(error), error.source, error.fault) == ("message", "a.mp4", "passing")
    assert VideoError("message", "a.mp4").fault == "file"


def test_errors_of_the_system_are_classified_through_their_causes():
    passing = ["EIO", "ESTALE", "ETIMEDOUT", "ENOTCONN", "EHOSTDOWN", "EAGAIN", "EMFILE", "ENOMEM", "ECONNRESET"]
    for fault, names in {"passing": passing, "absent": ["ENOENT", "ENOTDIR"], "file": ["EACCES", "EISDIR"]}.items():
        for name in names:
            outer = ValueError("wrapped")
            outer.__cause__ = OSError(getattr(errno, name), name)
            assert fault_of(outer) == fault_of(outer.__cause__) == fault, name
    assert fault_of(OSError("cannot identify image file")) == "file"


def fault_from(fetch, url):
    with pytest.raises(Exception) as caught:
        fetch(url)
    return fault_of(caught.value)


def test_a_servers_errors_are_classified_whoever_fetches(server):
    fetchers = [
        lambda url: read_video(url, timeout=0.2 if "stall" in url else 60),
        lambda url: requests.get(url, timeout=0.2 if "stall" in url else 60).raise_for_status(),
        lambda url: urllib.request.urlopen(url, timeout=0.2 if "stall" in url else 60).read(),
    ]
    server.files["/cut"], server.cut = bytes(1000), lambda _: 500
    kinds = {"passing": [408, 429, 500, 503], "absent": [404, 410], "file": [400, 403]}
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for fetch in fetchers:
            for fault, statuses in kinds.items():
                assert {fault_from(fetch, f"{server.url}/status/{status}") for status in statuses} == {fault}
            for url in (f"{server.url}/stall", f"{server.url}/cut", f"http://127.0.0.1:{refusing.getsockname()[1]}/a"):
                assert fault_from(fetch, url) == "passing", url
    assert [fault_from(av.open, f"{server.url}/status/{status}") for status in (404, 503)] == ["absent", "passing"]


def test_a_bad_file_is_the_files_fault(clips, truth, noisy, server):
    bad = [(clips / name).read_bytes() for name, about in truth.items() if about["status"] == "unreadable"]
    bad += [(noisy / "a.mkv").read_bytes()[:size] for size in (30, 100, 300)]  # FFmpeg answers these with EIO
    for data in bad:
        server.files["/bad"] = data
        assert refusal(data).fault == refusal(f"{server.url}/bad").fault == "file"


@pytest.mark.parametrize("name", ["a.mp4", "tables", "a.mkv", "a.ts", "a.h264"])
def test_an_io_error_at_any_moment_is_transient_and_leaves_no_trace(noisy, name, monkeypatch, capfd):
    path = noisy / name
    if name == "tables":
        path = noisy / "a.mp4"
        monkeypatch.setattr(mp4, "MIN_FILE_BYTES", 0)
    expected = read_video(path, num_frames=3).data

    def failing_once(method):
        def call(file, *arguments):
            if next(calls) == moment:
                raise OSError(errno.ESTALE if moment % 2 else errno.EIO, "planted")
            return method(file, *arguments)

        return call

    class Flaky(io.FileIO):
        read, seek = failing_once(io.FileIO.read), failing_once(io.FileIO.seek)

    monkeypatch.setattr(source, "io", types.SimpleNamespace(FileIO=Flaky))
    moment, calls = -1, itertools.count()
    open_video.forget_indexes()
    read_video(path, num_frames=3, threads=1)
    total = next(calls)
    assert total > 20
    for moment in range(0, total, 1 + total // 40):
        open_video.forget_indexes()
        calls = itertools.count()
        with pytest.raises(VideoError, match="planted") as caught:
            read_video(path, num_frames=3, threads=1)
        assert caught.value.fault == "passing", moment
        assert [(len(index), index.lost_frames) for index in open_video._indexes.values()] in ([], [(50, 0)]), moment
    np.testing.assert_array_equal(read_video(path, num_frames=3).data, expected)
    assert capfd.readouterr().err == ""


def test_a_lack_of_memory_is_the_files_fault_only_if_there_is_plenty(clip, monkeypatch):
    data = bytearray(clip.read_bytes())
    data[data.rindex(b"stts") + 8] = 0xFF
    assert refusal(bytes(data)).fault == "file"
    monkeypatch.setattr(read_errors, "_AMPLE_BYTES", 1 << 60)
    assert refusal(bytes(data)).fault == "passing"


def test_a_file_object_that_fails_is_named():
    class Broken(io.BytesIO):
        name = "broken.mp4"

        def read(self):
            raise OSError(errno.EIO, "planted")

    error = refusal(Broken())
    assert (error.source, error.fault) == ("broken.mp4", "passing")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_cut_connection_is_transient_or_does_no_harm(noisy, server, name, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_BYTES", 0)
    monkeypatch.setattr(remote.WebFile, "pauses_s", (0, 0))
    data = server.files["/a"] = (noisy / name).read_bytes()
    expected = read_video(noisy / name, num_frames=4).data
    np.testing.assert_array_equal(read_video(f"{server.url}/a", num_frames=4, threads=2).data, expected)
    for position in (500, 40_000, len(data) * 7 // 10):
        server.requests, server.cut = 0, lambda number, at=position: at if number % 2 else None
        np.testing.assert_array_equal(read_video(f"{server.url}/a", num_frames=4, threads=1).data, expected)
    for position in (500, 40_000):
        server.cut = lambda _, at=position: at
        assert refusal(f"{server.url}/a", threads=2).fault == "passing"


def test_a_file_that_changes_on_the_server_is_not_mixed(noisy, server, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_BYTES", 0)
    monkeypatch.setattr(remote, "_KEPT_BYTES", 0)
    server.files["/a"] = (noisy / "a.mp4").read_bytes()
    with open_video.Video(f"{server.url}/a", 60, 2, "best") as video:
        server.files["/a"] += b"more"
        with pytest.raises(VideoError, match="changed") as caught:
            video.read(np.array([3, 45]), None, "auto")
    assert caught.value.fault == "passing"


def test_a_server_with_short_ranges_and_a_name_that_needs_quoting(noisy, server):
    server.files["/视频 1.mp4"], server.most_per_range = (noisy / "a.mp4").read_bytes(), 50_000
    expected = read_video(noisy / "a.mp4", num_frames=4).data
    np.testing.assert_array_equal(read_video(f"{server.url}/视频 1.mp4", num_frames=4).data, expected)


@pytest.mark.parametrize("states_length", [True, False])
def test_a_server_without_range_is_asked_once_up_to_a_limit(noisy, server, monkeypatch, states_length):
    server.files["/a.mp4"] = (noisy / "a.mp4").read_bytes()
    server.ranges, server.states_length = False, states_length
    clip = read_video(f"{server.url}/a.mp4", num_frames=4, threads=3)
    np.testing.assert_array_equal(clip.data, read_video(noisy / "a.mp4", num_frames=4).data)
    assert server.requests == 1

    monkeypatch.setattr(remote, "MAX_DOWNLOAD_BYTES", 100_000)
    error = refusal(f"{server.url}/a.mp4")
    assert "does not answer Range requests, and it is over the limit" in str(error)
    assert error.fault == "file"


def test_a_cut_download_is_transient(noisy, server):
    server.files["/a.mkv"], server.ranges, server.cut = (noisy / "a.mkv").read_bytes(), False, lambda _: 200_000
    assert refusal(f"{server.url}/a.mkv").fault == "passing"


def test_a_playlist_on_a_server_is_read_completely_or_not_at_all(clip, server, tmp_path):
    ffmpeg("-i", clip, "-c copy -hls_time 2 -hls_list_size 0", tmp_path / "list.m3u8")
    server.files = {f"/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    assert probe_video(f"{server.url}/list.m3u8").num_frames == 250
    for name in ("/list2.ts", "/list4.ts"):
        segment = server.files.pop(name)
        assert refusal(f"{server.url}/list.m3u8").fault == "passing"
        server.files[name] = segment


def test_timeouts_leave_no_thread_and_no_open_file(noisy, server, monkeypatch):
    release = threading.Event()

    class Stalling(io.FileIO):
        def read(self, size):
            if self.tell() > 200_000:
                release.wait()
            return super().read(size)

    def in_use():
        return process.num_threads(), process.num_fds()

    process, path = psutil.Process(), noisy / "a.mkv"
    read_video(path, num_frames=4, threads=4)
    monkeypatch.setattr(source, "io", types.SimpleNamespace(FileIO=Stalling))
    monkeypatch.setattr(source, "_GRACE_S", 0.0)
    gc.collect()
    gc.disable()  # a worker can fork, or run out of files, before a collection
    try:
        before = in_use()
        errors = [refusal(path, timeout=0.03, threads=4) for _ in range(15)]  # in decoding: the index is remembered
        open_video.forget_indexes()
        errors += [refusal(video, timeout=0.02) for video in [path, f"{server.url}/stall"] * 15]
        assert all(error.fault == "passing" and "not read within" in str(error) for error in errors)
        assert in_use()[0] > before[0]
        release.set()
        server.release.set()
        for _ in range(3000):
            if all(now <= then for now, then in zip(in_use(), before, strict=True)):
                break
            time.sleep(0.01)
        else:
            pytest.fail(f"threads and files went from {before} to {in_use()}")
    finally:
        gc.enable()
        release.set()
