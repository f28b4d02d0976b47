"""Tests our reader of MP4 sample tables against the index from demuxed packets."""

import json
import struct
import subprocess
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from support import mp4_fuzz
from support.clips import AAC, H264, HEVC, VP9, encode

from trainfeed import VideoError, probe_video
from trainfeed.video.formats import mp4
from trainfeed.video.index import scan_packets
from trainfeed.video.sources.source import Source
from trainfeed.video.track import Track

pytestmark = [pytest.mark.contract, pytest.mark.pyav]

SEEDS = {
    "b_frames.mp4": f"{H264} -g 8",
    "with_sound.mp4": f"-f lavfi -i sine=r=8000:d=1 {H264} -g 8 {AAC} -movflags faststart",
    "uneven.mp4": f"{H264} -g 8 -bf 0 -vf setpts=N*N/250/TB+N/25/TB -fps_mode passthrough",
    "no_edit_list.mp4": f"{H264} -g 8 -use_editlist 0 -movflags negative_cts_offsets",
    "hevc.mp4": f"{HEVC}:keyint=8:open-gop=1 -pix_fmt yuv420p",
    "vp9.mp4": f"{VP9} -g 8",
}
PADDING = struct.pack(">I4s", 8 + (4 << 20), b"free") + b"\1" * (4 << 20)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for name, options in SEEDS.items():
        encode(folder / name, options, range(24), size=(96, 64))
    return folder


def scanned(how, data):
    with closing(Track(Source(data, None), "best")) as track:
        return how(track)


def test_tables_give_what_the_packets_do(seeds, clips):
    plain = ["h264_bframes", "h264_open_gop", "hevc_open_gop", "av1", "vfr", "odd_size", "ten_bit", "audio_first"]
    plain += ["audio_longer", "cover_first", "rotate_90", "frames_2", "half_fps_15"]
    for path in [*seeds.iterdir(), *(clips / f"{name}.mp4" for name in plain)]:
        data = path.read_bytes() + PADDING
        ours, theirs = scanned(mp4.read_tables, data), scanned(scan_packets, data)
        assert ours is not None, path.name
        assert ours.last_length == theirs.last_length, path.name
        for field in ("pts", "keys", "key_dts", "shown"):
            np.testing.assert_array_equal(getattr(ours.packets, field), getattr(theirs.packets, field), path.name)


def test_tables_leave_trimmed_and_fragmented_files_to_the_packets(clips):
    for name in ("cut_copy", "trimmed_decord_eof", "fragmented", "fragmented_first_gop", "truncated_faststart"):
        assert scanned(mp4.read_tables, (clips / f"{name}.mp4").read_bytes() + PADDING) is None, name


def with_word(path, box, offset, change):
    data = bytearray(path.read_bytes())
    at = data.rindex(box) + 4 + offset
    struct.pack_into(">i", data, at, change(*struct.unpack_from(">i", data, at)))
    return bytes(data) + PADDING


def outcome(data):
    try:
        info = probe_video(data)
    except VideoError as error:
        return error.fault
    return info.num_frames, info.duration


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """Make an MP4 of 150 frames, with no table but stts to time them."""
    return encode(tmp_path_factory.mktemp("even") / "a.mp4", f"{H264} -bf 0 -use_editlist 0", range(150), size=(96, 64))


@pytest.mark.parametrize("bit", [22, 26, 30])
def test_a_huge_count_allocates_nothing(even, bit):
    data = with_word(even, b"stts", 8, lambda count: count | 1 << bit)
    tracemalloc.start()
    try:
        found = outcome(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == "file" or found[0] == 150
    assert peak < 8 << 20


def test_tables_that_disagree_are_not_used(even, seeds):
    fewer = with_word(even, b"stts", 8, lambda count: count - 10)
    assert outcome(fewer) == (150, 6.0)

    uneven = (seeds / "uneven.mp4").read_bytes()
    (rows,) = struct.unpack_from(">I", uneven, uneven.rindex(b"stts") + 8)
    backwards = with_word(seeds / "uneven.mp4", b"stts", 4 + 8 * rows, lambda _: -400_000)
    frames, duration = outcome(backwards)
    assert (frames, duration) == outcome(backwards[: -len(PADDING)])
    assert duration > 0


def test_an_absurd_size_in_the_sound_track_leaves_the_file_to_the_packets(seeds):
    data = with_word(seeds / "with_sound.mp4", b"stsz", 24, lambda size: size | 1 << 29)
    assert scanned(mp4.read_tables, data) is None


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_files_give_the_packets_answer_or_an_error(seeds, count):
    command = [sys.executable, mp4_fuzz.__file__, str(seeds), "0", str(count)]
    child = subprocess.run(command, capture_output=True, text=True)
    cases = [json.loads(line) for line in child.stdout.splitlines()]
    assert (child.returncode, len(cases)) == (0, count), child.stderr[-2000:]
    for case in cases:
        (probed, read), (oracle_probed, oracle_read) = case["ours"], case["oracle"]
        assert "passing" not in (probed, read), case
        assert read in (oracle_read, "file"), case
        # Damage inside a frame is in no table: only reading finds it.
        assert probed in (oracle_probed, "file") or case["frames_damaged"], case
    assert sum(case["served"] for case in cases) > count / 10
