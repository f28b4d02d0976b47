"""Tests the reader, with the installed PyAV, against a full sequential decode or the barcodes in the pixels."""

import io
import multiprocessing
import subprocess
import time

import av
import numpy as np
import psutil
import pytest
from support.clips import H264, HEVC, PATCHES, VP9, encode, ffmpeg, read_barcode, read_blocks

from trainfeed import VideoError, probe_video, read_video
from trainfeed.runtime.packages import version_of
from trainfeed.video import open_video

pytestmark = [pytest.mark.contract, pytest.mark.pyav]

OPTIONAL = [name for name in ("torchcodec", "decord") if version_of(name)]


def codes(clip):
    return [read_barcode(frame) for frame in clip.data]


def having(truth, status):
    return {name: about for name, about in truth.items() if about["status"] == status}


@pytest.mark.parametrize("backend", ["auto", *OPTIONAL])
def test_every_readable_clip_is_right(clips, truth, backend):
    assert len(having(truth, "ok")) + len(having(truth, "damaged")) == 44
    random = np.random.default_rng(0)
    for name, about in having(truth, "ok").items():
        info = probe_video(clips / name)
        assert (info.num_frames, info.height) == (len(about["frames"]), about["height"]), name
        assert info.width == (96 if name == "anamorphic.mp4" else about["width"]), name
        np.testing.assert_allclose(info.timestamps, about["times"], atol=2e-3, err_msg=name)
        for threads in (1, 2):
            wanted = [info.num_frames - 1, *random.integers(info.num_frames, size=6).tolist(), 0]
            clip = read_video(clips / name, wanted, backend=backend, threads=threads)
            assert codes(clip) == [about["frames"][at] for at in wanted], name
        if name not in ("grey.mp4", "animation.gif"):
            assert np.abs(read_blocks(clip.data[0])[3] - PATCHES).max() < 6, name


def test_damaged_clips_give_what_is_readable(clips, truth):
    for name, about in having(truth, "damaged").items():
        readable = [code for code in about["frames"] if code is not None]
        assert len(set(codes(read_video(clips / name))) & set(readable)) >= 0.95 * len(readable), name


def test_unreadable_clips_are_refused_by_name(clips, truth):
    assert len(having(truth, "unreadable")) == 4
    for name in [*having(truth, "unreadable"), "missing.mp4"]:
        with pytest.raises(VideoError, match=name):
            read_video(clips / name, num_frames=2)


ENCODINGS = {
    "pyramid.mp4": f"{H264} -bf 7 -refs 6 -x264-params b-pyramid=normal:open-gop=1",
    "intra_refresh.mp4": f"{H264} -bf 0 -x264-params intra-refresh=1",
    "interlaced.mkv": f"{H264} -flags +ildct+ilme",
    "temporal_layers.mp4": f"{HEVC}:temporal-layers=1:bframes=7 -pix_fmt yuv420p",
    "hevc.ts": f"{HEVC} -pix_fmt yuv420p",
    "alt_ref.webm": f"{VP9} -auto-alt-ref 1 -lag-in-frames 16",
    "vp8.webm": "-c:v libvpx -pix_fmt yuv420p -g 50 -auto-alt-ref 1 -lag-in-frames 16 -cpu-used 8",
    "mpeg2.mpg": "-c:v mpeg2video -bf 2 -g 15 -q:v 3",
    "mjpeg.mov": "-c:v mjpeg -q:v 3",
    "wmv.wmv": "-c:v wmv2 -q:v 3",
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_seeking_equals_a_sequential_decode_bit_for_bit(tmp_path, name):
    path = encode(tmp_path / name, f"-vf noise=alls=12:allf=t {ENCODINGS[name]}", range(120))
    with av.open(str(path)) as container:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    random = np.random.default_rng(1)
    for threads in (1, 1, 3):
        wanted = random.integers(len(whole), size=9)
        np.testing.assert_array_equal(read_video(path, wanted, threads=threads).data, whole[wanted])


@pytest.mark.parametrize("backend", OPTIONAL)
def test_an_optional_backend_really_decodes_plain_files(clip, backend):
    theirs = read_video(clip, num_frames=5, backend=backend)
    assert theirs.backend == backend
    assert codes(theirs) == theirs.indices


def test_bytes_files_and_sizes(clip):
    expected = read_video(clip, num_frames=4, size=(64, 96))
    assert expected.data.shape == (4, 64, 96, 3)
    assert codes(expected) == expected.indices == [0, 83, 166, 249]
    assert expected.timestamps == pytest.approx([0, 3.32, 6.64, 9.96])
    for source in (clip.read_bytes(), io.BytesIO(clip.read_bytes()), f"file://{clip}"):
        np.testing.assert_array_equal(read_video(source, num_frames=4, size=(64, 96)).data, expected.data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": [0], "num_frames": 1}, "not both"),
        ({"sampling": "quick"}, "one of exact, fast"),
        ({"size": (0, 5)}, "height, width"),
        ({"indices": [0.5]}, "whole numbers"),
        ({"indices": [250]}, "its frames are 0 to 249"),
        ({"size": (20_000, 20_000)}, "over the limit of 32 GiB"),
    ],
)
def test_bad_arguments_are_explained(clip, arguments, message):
    with pytest.raises((ValueError, VideoError), match=message):
        read_video(clip, **arguments)


def test_a_huge_frame_is_refused(tmp_path):
    (path := tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 Cmono\nFRAME\n" + bytes(1000))
    with pytest.raises(VideoError, match=r"huge\.y4m.*16000 x 16000 frames are over the limit of 150,000,000 pixels"):
        read_video(path)


def test_a_local_file_cannot_name_another(tmp_path):
    ffmpeg("-i", encode(tmp_path / "real.ts"), "-c copy -hls_list_size 0", tmp_path / "list.m3u8")
    (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile real.ts\n")
    for name in ("list.m3u8", "concat.mp4"):
        assert subprocess.run(["ffprobe", "-v", "quiet", name], cwd=tmp_path).returncode == 0
        with pytest.raises(VideoError, match=name):
            read_video(tmp_path / name, num_frames=2)


@pytest.mark.slow("llamafactory", "oldest")
def test_memory_and_open_files_stay_flat_over_3000_reads(clips):
    process, names = psutil.Process(), ["frames_3.mp4", "half_fps_4.mp4", "empty.mp4"]

    def read(times):
        for number in range(times):
            open_video.forget_indexes()
            try:
                read_video(clips / names[number % 3], num_frames=2, threads=2)
            except VideoError:
                assert number % 3 == 2
        time.sleep(1)  # the system still counts a thread for a moment after it is joined
        return process.memory_info().rss, process.num_fds(), process.num_threads()

    before, after = read(300), read(3000)
    assert after[0] - before[0] < 20 << 20
    assert after[1] <= before[1]
    assert after[2] <= before[2]


def test_a_worker_forked_after_reads_does_not_hang(clip, clips):
    read_video(clip, num_frames=8, size=(64, 96), threads=2)
    read_video(clips / "truncated_faststart.mp4", num_frames=8, threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert codes(pool.apply_async(read_video, (clip, [7, 200], None, (64, 96)), {"threads": 2}).get(30)) == [7, 200]
