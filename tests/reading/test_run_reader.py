"""The run's reader on storage that comes and goes, and on files that have lost frames."""

import errno
import io
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
from support.clips import H264, encode, read_barcode
from support.servers import Server

from trainfeed import Settings, VideoError
from trainfeed.reading import recording, retries
from trainfeed.reading.retries import BadFileError
from trainfeed.reading.session import ReadingSession
from trainfeed.video.open_video import Video, forget_indexes
from trainfeed.video.sources import remote, source

FRAMES = np.array([3, 120, 240])


def open_reader(**settings):
    return ReadingSession(Settings.load(settings, {})).open().reader


def read(reader, video, purpose="train", frames=FRAMES):
    with recording.record(purpose) as record, reader.open(str(video)) as opened:
        pixels = opened.frames(frames)
    return None if pixels is None else [read_barcode(frame) for frame in pixels], record


@pytest.fixture
def pauses(monkeypatch):
    """Each pause between tries calls the next of these. One pause too many fails the test."""
    steps = []
    clock = SimpleNamespace(monotonic=retries.time.monotonic, sleep=lambda _: steps.pop(0)())
    monkeypatch.setattr(retries, "time", clock)
    yield steps
    assert not steps


@pytest.fixture
def disk(monkeypatch):
    """Reads of video files fail while it is `down`."""
    disk = SimpleNamespace(down=False)
    disk.mend = lambda: setattr(disk, "down", False)

    class File(io.FileIO):
        def read(self, *args):
            if disk.down:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*args)

    monkeypatch.setattr(source, "io", SimpleNamespace(FileIO=File, BytesIO=io.BytesIO))
    return disk


@pytest.fixture
def video(clip, tmp_path):
    (tmp_path / "videos").mkdir()
    return shutil.copy(clip, tmp_path / "videos" / "a.mp4")


@pytest.fixture
def server(clip):
    server = Server()
    server.files["/a.mp4"] = clip.read_bytes()
    yield server
    server.close()


def test_an_io_error_in_indexing_is_waited_out(video, disk, pauses, capsys):
    disk.down, pauses[:] = True, [lambda: None, disk.mend]
    codes, record = read(open_reader(), video)
    assert (codes, record.damaged) == ([3, 120, 240], {})
    waiting, back = capsys.readouterr().err.splitlines()
    assert f"for '{video}': reading it failed part way (Input/output error)" in waiting
    assert "is back after" in back


def opened_from_memory(reader, video):
    """Return the video with its index loaded, but no file open yet."""
    reader.open(str(video)).close()
    return reader.open(str(video))


@pytest.mark.parametrize("fault", ["io", "folder"])
def test_a_fault_in_decoding_is_waited_out(video, disk, pauses, fault):
    with opened_from_memory(open_reader(), video) as opened:
        if fault == "io":
            disk.down, pauses[:] = True, [lambda: None, disk.mend]
        else:
            away = video.parent.rename(video.parent.with_name("away"))
            pauses[:] = [lambda: None, lambda: away.rename(video.parent)]
        assert [read_barcode(frame) for frame in opened.frames(FRAMES)] == [3, 120, 240]


@pytest.mark.parametrize("count", [250, 245])
def test_a_file_that_is_replaced_in_the_outage_is_not_mixed_with_the_old(video, disk, pauses, tmp_path, count):
    reader = open_reader(video_cache_dir=tmp_path / "cache")

    def replace():
        encode(video, f"{H264} -preset ultrafast", range(200, 200 + count))
        disk.mend()

    with opened_from_memory(reader, video) as opened:
        disk.down, pauses[:] = True, [replace]
        if count == 250:  # the tokens that were counted still hold
            assert [read_barcode(frame) for frame in opened.frames(FRAMES)] == [203, 320, 440]
        else:
            with pytest.raises(VideoError, match="changed while it was read") as caught:
                opened.frames(FRAMES)
            assert caught.value.fault == "passing"
    assert not [path for path in tmp_path.rglob("*.entry") if b'"shape"' in path.read_bytes()[:200]]


def test_a_cut_connection_in_decoding_is_waited_out(server, pauses, monkeypatch):
    monkeypatch.setattr(remote, "_KEPT_BYTES", 0)
    server.most_per_range = 2000
    with open_reader().open(f"{server.url}/a.mp4") as opened:
        opened.close()
        server.cut, pauses[:] = lambda _: 100, [lambda: setattr(server, "cut", lambda _: None)]
        assert [read_barcode(frame) for frame in opened.frames(FRAMES)] == [3, 120, 240]


def test_what_outlasts_the_timeout_is_transient_and_keeps_its_cause(video, server):
    reader = open_reader(video_timeout=1)
    read(reader, video, "count")
    shutil.rmtree(video.parent)
    for name, cause in ((str(video), "is gone or empty"), (f"{server.url}/status/429", "429")):
        with pytest.raises(VideoError, match=f"{cause}.*video_timeout") as caught:
            reader.open(name)
        assert (caught.value.fault, caught.value.source) == ("passing", name)


def test_absent_and_bad_videos_cost_no_wait(video, server, clips, pauses):
    reader = open_reader()
    read(reader, video)
    absent = [video.with_name("b.mp4"), video.parent / "part7" / "b.mp4", f"{server.url}/b.mp4"]
    faults = {**dict.fromkeys(absent, "absent"), clips / "empty.mp4": "file", f"{server.url}/status/403": "file"}
    for name, fault in faults.items():
        with pytest.raises(VideoError) as caught:
            reader.open(str(name))
        assert caught.value.fault == fault


@pytest.mark.contract
def test_transformers_loader_follows_the_same_rules(video, server, pauses):
    video_utils = pytest.importorskip("transformers.video_utils")
    open_reader()

    def load(name):
        frames, _ = video_utils.load_video(str(name), num_frames=2, backend="pyav")
        return [read_barcode(frame) for frame in frames]

    assert load(video) == [0, 125]
    for name in (video.with_name("b.mp4"), f"{server.url}/b.mp4"):
        with pytest.raises(VideoError) as caught:
            load(name)
        assert (caught.value.fault, caught.value.source) == ("absent", str(name))
    away = video.parent.rename(video.parent.with_name("away"))
    server.cut = lambda _: 100
    pauses[:] = [lambda: away.rename(video.parent), lambda: setattr(server, "cut", lambda _: None)]
    assert load(video) == load(f"{server.url}/a.mp4") == [0, 125]


def test_lost_frames_beyond_the_limit_make_the_file_bad_at_probing(clips):
    cut = clips / "truncated_faststart.mp4"
    with Video(cut, None, 1, "best") as opened:
        lost = opened.index.lost_frames
        assert lost + len(opened.index) == 250
    for settings in ({}, {"max_lost_frames": (lost - 1) / 250}):
        with pytest.raises(BadFileError, match=f"{lost} of its 250 frames.*{lost / 250:.3g}.*max_lost_frames is 0"):
            open_reader(**settings).open(str(cut))
    assert read(open_reader(max_lost_frames=lost / 250), cut, "count")[1].damaged == {str(cut): lost}


def test_lost_frames_count_in_decoding_and_in_a_cache_hit(tmp_path):
    video = encode(tmp_path / "a.mp4", f"{H264} -bf 0", range(50))
    with av.open(video) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size][-10:]
    with open(video, "r+b") as file:  # each packet keeps its length and type, so only a decoder can tell
        for start, size in spans:
            file.seek(start + 5)
            file.write(bytes(size - 5))
    frames, cache = np.array([0, 49]), {"video_cache_dir": tmp_path / "cache"}
    strict, lenient = open_reader(**cache), open_reader(max_lost_frames=0.2, **cache)
    refusal = "10 of its 50 frames are lost, a share of 0.2, and max_lost_frames is 0.1"

    assert not read(strict, video, "count", frames)[1].damaged
    with pytest.raises(BadFileError, match=refusal):
        read(strict, video, "train", frames)
    for is_hit in (False, True):
        codes, record = read(lenient, video, "train", frames)
        assert (codes, record.damaged, record.reads[0].cache_hit) == ([0, 39], {str(video): 10}, is_hit)
    uncached = open_reader(max_lost_frames=0.2)
    with uncached.recent.sharing(hold_all=False):
        records = [read(uncached, video, "train", frames)[1] for _ in range(2)]
    assert [one.reads[0].shared for one in records if one.damaged == {str(video): 10}] == [False, True]
    for purpose in ("train", "fill"):
        with pytest.raises(BadFileError, match=refusal):
            read(strict, video, purpose, frames)


def test_hdr_is_recorded_from_the_file_and_from_the_cache(tmp_path, monkeypatch):
    video = encode(tmp_path / "a.mp4", f"{H264} -color_trc arib-std-b67", range(2))
    reader = open_reader(video_cache_dir=tmp_path / "cache")
    assert read(reader, video, "count")[1].hdr == {str(video): "HLG"}
    forget_indexes()
    monkeypatch.delattr(Video, "_build_index")
    assert read(reader, video, "count")[1].hdr == {str(video): "HLG"}
