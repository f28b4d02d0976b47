"""Of the caches that earlier releases wrote, sound entries are used, and those that hold a wrong result miss."""

import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from support.archives import flip_a_bit, pack, zip_in_gbk
from support.clips import H264, encode, read_barcode
from support.frames import save_frames
from support.lab import TESTS
from support.release import unpack

from trainfeed import Settings, VideoError
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.video.open_video import Video, forget_indexes

FRAMES = [0, 15, 25]  # as in fill_caches.py
ARCHIVED = ["in_zip.mp4", "in_tar.mp4", "zipped_frames", "flipped.mp4", "flipped_frames", "视频.mp4"]


def scramble(source, path, first):
    """From packet `first` on, all but each packet's start is random."""
    data, rng = bytearray(source.read_bytes()), random.Random(1)
    with av.open(str(source)) as container:
        for packet in [packet for packet in container.demux(video=0) if packet.size > 32][first:]:
            data[packet.pos + 32 : packet.pos + packet.size] = rng.randbytes(packet.size - 32)
    path.write_bytes(data)


def make_videos(folder, scratch):
    sound = encode(folder / "sound.mp4", indices=range(50))
    encode(folder / "pause.mp4", f"-vf setpts=PTS+floor(N/10)*60/TB -vsync vfr {H264}", range(30))
    encode(folder / "unseekable.avi", indices=range(50))
    options = f"-vf noise=alls=30:allf=t {H264} -g 10 -bsf:v filter_units=remove_types=6"
    grainy = encode(scratch / "grainy.mp4", options, range(50))
    scramble(grainy, folder / "noise.mp4", 0)
    scramble(grainy, folder / "late_noise.mp4", 20)
    for name, clocks in {"ahead.ts": (0, 3600), "back.ts": (100, 60), "overlapping.ts": (5.5, 5)}.items():
        pieces = [
            encode(scratch / f"{n}{name}", f"{H264} -output_ts_offset {clock}", range(25 * n, 25 * n + 25))
            for n, clock in enumerate(clocks)
        ]
        (folder / name).write_bytes(b"".join(piece.read_bytes() for piece in pieces))
    data = bytearray(
        encode(
            scratch / "two_rates.mp4", f"-vf setpts=PTS+trunc(N/40)/TB -vsync vfr {H264} -bf 0", range(50)
        ).read_bytes()
    )
    struct.pack_into(">B", data, data.rindex(b"stts") + 24, 0x80)  # the top bit of the second length
    (folder / "bad_times.mp4").write_bytes(data)
    return sound


def make_archives(folder, scratch, sound):
    pictures = sorted(save_frames(scratch / "pictures", range(30)).iterdir())
    pack(folder / "a.zip", {"in_zip.mp4": sound, **{f"zipped_frames/{path.name}": path for path in pictures}})
    pack(folder / "a.tar.gz", {"in_tar.mp4": sound, "名字.txt": b""})
    zip_in_gbk(folder / "gbk.zip", "视频.mp4", sound.read_bytes(), has_field=True)
    marked = {f"flipped_frames/{path.name}": path.read_bytes() + b"trailer" * (path.stem == "15") for path in pictures}
    flipped = pack(folder / "stored.zip", {"flipped.mp4": sound, **marked})
    flip_a_bit(flipped, flipped.read_bytes().index(b"x264 - core"))  # where no decoder notices
    flipped.write_bytes(flipped.read_bytes().replace(b"trailer", b"Trailer"))


@pytest.fixture(scope="module", params=["0.2.0", pytest.param("0.1.0", marks=pytest.mark.slow)])
def old(request, tmp_path_factory):
    """Caches that a release has filled, and what it read."""
    top, videos, archives = (tmp_path_factory.mktemp(name) for name in ("release", "videos", "archives"))
    sound, settings = make_videos(videos, top), {"video_cache_dir": str(top / "frames")}
    names = [path.name for path in videos.iterdir()]
    if request.param != "0.1.0":
        make_archives(archives, top, sound)
        names, settings["video_archives"] = names + ARCHIVED, str(archives / "*")
    code, variables = unpack(top / "code", request.param), {"XDG_CACHE_HOME": str(top / "cache")}
    command = [sys.executable, Path(__file__).with_name("fill_caches.py"), json.dumps(settings), *names]
    env = {**os.environ, **variables, "PYTHONPATH": f"{code}:{TESTS}"}
    results = json.loads(subprocess.run(command, cwd=videos, env=env, stdout=subprocess.PIPE, check=True).stdout)
    assert Path(results["code"]).is_relative_to(code)
    indexes = set((top / "cache").rglob("*.index"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", variables["XDG_CACHE_HOME"])
        patch.chdir(videos)
        yield SimpleNamespace(release=request.param, settings=settings, results=results, indexes=indexes)


@pytest.fixture
def work(monkeypatch):
    """The names of the costly steps that were taken."""
    steps = []

    def noted(method):
        return lambda *args: steps.append(method.__name__) or method(*args)

    for method in (Video._build_index, Video._decode, Video.read):
        monkeypatch.setattr(Video, method.__name__, noted(method))
    return steps


def read(settings, name, purpose="train"):
    forget_indexes()
    with recording.record(purpose) as record, ReadingSession(Settings.load(settings, {})).reader.open(name) as video:
        pixels = video.frames(np.array(FRAMES))
    barcodes = None if pixels is None else [read_barcode(frame) for frame in pixels]
    return SimpleNamespace(barcodes=barcodes, times=video.index.timestamps.tolist(), hit=record.reads[0].cache_hit)


@pytest.mark.parametrize("name", ["sound.mp4", "pause.mp4", "unseekable.avi"])
def test_sound_entries_are_checked_once_and_used_even_in_a_full_cache(old, work, name):
    settings = {**old.settings, "video_cache_gb": 1e-9} if name == "sound.mp4" else old.settings
    keeps_index = old.release != "0.1.0" and name != "unseekable.avi"
    first = read(settings, name, "fill" if name == "pause.mp4" else "train")  # `prepare` can do it ahead
    assert first.hit and work == ["_build_index"] * (not keeps_index) + ["_decode"]
    work.clear()
    second = read(settings, name)
    assert (second.barcodes, second.times, second.hit) == (FRAMES, old.results[name]["times"], True)
    assert work == ["_build_index"] * (old.release == "0.1.0" and name == "sound.mp4")  # there was no room for it


@pytest.mark.parametrize(("name", "purpose"), [("noise.mp4", "train"), ("late_noise.mp4", "fill")])
def test_frames_of_noise_miss(old, name, purpose):
    assert None in old.results[name]["barcodes"]
    for _ in range(2):
        with pytest.raises(VideoError, match=r"frames are lost|no frame of it can be decoded"):
            read(old.settings, name, purpose)


@pytest.mark.parametrize("name", ["ahead.ts", "back.ts", "overlapping.ts"])
def test_the_index_of_a_joined_transport_stream_misses(old, name):
    times = pytest.approx([frame / 25 for frame in range(50)])
    assert old.results[name]["times"] != times
    now = read(old.settings, name)
    assert (now.barcodes, now.times) == (FRAMES, times)


def test_the_index_of_an_mp4_with_damaged_times_misses(old):
    assert "times" in old.results["bad_times.mp4"]
    with pytest.raises(VideoError, match="its frame times are damaged"):
        read(old.settings, "bad_times.mp4")


def test_only_the_index_of_a_zip_with_misread_names_is_made_again(old):
    if old.release == "0.1.0":
        pytest.skip("it read no archives")
    assert "no such file" in old.results["视频.mp4"]["error"]
    assert read(old.settings, "视频.mp4").barcodes == FRAMES
    assert len(set(next(iter(old.indexes)).parent.glob("*.index")) - old.indexes) == 1
    for name in ("in_zip.mp4", "in_tar.mp4", "zipped_frames"):
        now = read(old.settings, name)
        assert (now.barcodes, now.hit) == (FRAMES, True)


@pytest.mark.parametrize("name", ["flipped.mp4", "flipped_frames"])
def test_frames_from_a_zip_member_that_fails_its_checksum_miss(old, name):
    if old.release == "0.1.0":
        pytest.skip("it read no archives")
    assert "barcodes" in old.results[name]
    with pytest.raises(VideoError, match="it fails its checksum"):
        read(old.settings, name)
