"""Tests that joined, scrambled and oddly tagged files give their true frames and times, or a clear error."""

import random
import struct

import av
import numpy as np
import pytest
from support.clips import H264, encode, ffmpeg, read_barcode

from trainfeed import VideoError, probe_video, read_video
from trainfeed.video.formats import mp4
from trainfeed.video.open_video import Video

pytestmark = [pytest.mark.contract, pytest.mark.pyav]


def barcodes(video):
    return [read_barcode(frame) for frame in video.data]


@pytest.mark.parametrize("clocks", [(0, 3600), (3600, 0), (100, 60), (0, 0)])
def test_joined_transport_streams_play_one_after_the_other(tmp_path, clocks):
    pieces = [
        encode(tmp_path / f"{n}.ts", f"{H264} -output_ts_offset {clock}", range(75 * n, 75 * n + 75))
        for n, clock in enumerate(clocks)
    ]
    joined = tmp_path / "joined.ts"
    joined.write_bytes(b"".join(piece.read_bytes() for piece in pieces))
    video = read_video(joined, indices=[0, 74, 75, 149])
    assert barcodes(video) == [0, 74, 75, 149]
    assert list(video.timestamps) == pytest.approx([0, 2.96, 3, 5.96])
    assert probe_video(joined).duration == pytest.approx(6)


def test_a_long_pause_in_an_mp4_is_kept(tmp_path):
    path = encode(tmp_path / "pause.mp4", f"-vf setpts=PTS+floor(N/10)*60/TB -vsync vfr {H264}", range(20))
    assert read_video(path, indices=[10]).timestamps[0] == pytest.approx(60.4)


@pytest.mark.parametrize("seed", range(4))
def test_scrambled_packets_are_lost_frames(tmp_path, seed):
    path = encode(
        tmp_path / "plain.mp4", f"-vf noise=alls=30:allf=t {H264} -bsf:v filter_units=remove_types=6", range(50)
    )
    data, rng = bytearray(path.read_bytes()), random.Random(seed)
    with av.open(str(path)) as container:
        for packet in (packet for packet in container.demux(video=0) if packet.size > 32):
            data[packet.pos + 32 : packet.pos + packet.size] = rng.randbytes(packet.size - 32)
    try:
        with Video(bytes(data), 60, 1, "best") as video:
            video.reindex()
            assert video.index.lost_frames > 25
    except VideoError as error:
        assert "no frame of it can be decoded" in str(error)


def test_an_encrypted_track_is_named(tmp_path):
    key = "0123456789abcdef" * 2
    options = f"{H264} -encryption_scheme cenc-aes-ctr -encryption_key {key} -encryption_kid {key}"
    with pytest.raises(VideoError, match="its video track is encrypted"):
        read_video(encode(tmp_path / "protected.mp4", options, range(50)), num_frames=4)


@pytest.mark.parametrize("turns", range(4))
def test_side_data_that_pyav_does_not_know_leaves_the_video_readable_and_upright(tmp_path, turns):
    """An iPhone's spatial video has such side data. This uses an LCEVC layer, which FFmpeg also attaches to frames."""
    stream = encode(tmp_path / "plain.h264", f"{H264} -bf 0", range(10), turns=turns).read_bytes()
    layer = b"\0\0\1\x06\x04\x08\xb4\0\x50\0\1\2\3\4\x80"
    (tmp_path / "layered.h264").write_bytes(stream.replace(b"\0\0\1\x65", layer + b"\0\0\1\x65"))
    ffmpeg("-i", tmp_path / "layered.h264", "-c copy", tmp_path / "stored.mp4")
    ffmpeg("-i", tmp_path / "stored.mp4", f"-c copy -metadata:s:v rotate={-90 * turns % 360}", tmp_path / "shown.mp4")
    assert barcodes(read_video(tmp_path / "shown.mp4", indices=[0, 9])) == [0, 9]


@pytest.mark.parametrize(("tag", "nearest"), [("bt2020c", "bt2020nc"), ("ycgco", "bt470bg"), ("ictcp", "bt470bg")])
def test_colour_spaces_that_swscale_has_no_matrix_for_are_read(tmp_path, tag, nearest):
    def first_frame(space):
        ffmpeg(f"-f lavfi -i testsrc=d=0.2 {H264} -colorspace {space}", tmp_path / f"{space}.mp4")
        return read_video(tmp_path / f"{space}.mp4", indices=[0]).data

    np.testing.assert_array_equal(first_frame(tag), first_frame(nearest))


@pytest.mark.parametrize("options", [H264, f"{H264} -bf 0", f"{H264} -use_editlist 0"])
def test_a_negative_frame_length_is_refused(tmp_path, monkeypatch, options):
    monkeypatch.setattr(mp4, "MIN_FILE_BYTES", 0)
    data = bytearray(encode(tmp_path / "plain.mp4", options, range(50)).read_bytes())
    at = data.rindex(b"stts") + 16
    struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] | 1 << 31)
    with pytest.raises(VideoError, match="its frame times are damaged"):
        probe_video(bytes(data))
