"""Tests what the index says about half-downloaded and HDR files, before any frame is asked for."""

import struct

import av
import pytest
from support.clips import H264, HEVC, VP9, boxes, encode, ffmpeg

from trainfeed.video.open_video import Video

pytestmark = [pytest.mark.contract, pytest.mark.pyav]

FRAGMENTS = "-movflags frag_keyframe+empty_moov"


def index_of(source):
    with Video(source, 60, 1, "best") as video:
        return video.index


def counts(data):
    index = index_of(data)
    return len(index), index.lost_frames


def start_of(path, packet):
    with av.open(str(path)) as container:
        return [each.pos for each in container.demux(video=0)][packet]


def remux(source, path, options=""):
    ffmpeg("-i", source, f"-c copy {options}", path)
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    options = "-vf noise=alls=60:allf=t -c:v libx264 -pix_fmt yuv420p -g 50 -preset ultrafast -qp 4 -movflags faststart"
    path = encode(tmp_path_factory.mktemp("large") / "large.mp4", options, size=(240, 160))
    assert start_of(path, 115) > 4 << 20
    return path


def assert_loses_135_of_250(path):
    data, cut = path.read_bytes(), start_of(path, 115)
    assert counts(data) == (250, 0)
    assert counts(data[:cut]) == (115, 135)
    for damaged in (data[: cut + 9], data[:cut] + bytes(len(data) - cut)):  # the second was made at its full size
        found, lost = counts(damaged)
        assert found in (115, 116)
        assert found + lost == 250


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", "-movflags faststart"), ("a.mkv", ""), ("a.mp4", f"{FRAGMENTS}+dash+global_sidx")]
)
def test_half_a_download(clip, tmp_path, name, options):
    assert_loses_135_of_250(remux(clip, tmp_path / name, options))


def test_half_a_download_of_other_kinds(large, clips):
    for path in (large, clips / "vp9.webm", clips / "audio_longer.mkv", clips / "mpeg4_bframes.avi"):
        assert_loses_135_of_250(path)


def test_matroska_with_only_the_whole_files_duration(clips, tmp_path):
    for name in ("h264.mkv", "audio_longer.mkv"):
        (tmp_path / name).write_bytes((clips / name).read_bytes().replace(b"DURATION", b"DURATIOM"))
    assert_loses_135_of_250(tmp_path / "h264.mkv")
    assert counts(tmp_path / "audio_longer.mkv") == (250, 0)


def test_a_fragmented_mp4_counts_the_lost_frames_that_its_headers_list(clip, clips, tmp_path):
    indexed = remux(clip, tmp_path / "a.mp4", f"{FRAGMENTS}+dash+global_sidx").read_bytes()
    parts = list(boxes(indexed))
    third = [at for at, (name, _) in enumerate(parts) if name == b"moof"][2]
    assert counts(b"".join(box for _, box in parts[:third])) == (100, 150)

    bare = (clips / "fragmented.mp4").read_bytes()[: start_of(clips / "fragmented.mp4", 115)]
    assert counts(bare) == (115, 35)  # no header lists the fragments that never began

    # FFmpeg writes no header with the length of all fragments, so one takes the place of its tags.
    moov = dict(boxes(bare))[b"moov"]
    inside = dict(boxes(moov[8:]))
    mvex, tags = inside[b"mvex"], inside[b"udta"]
    mehd = struct.pack(">I4sII", len(tags), b"mehd", 0, 10_000).ljust(len(tags), b"\0")
    stated = bare.replace(mvex + tags, struct.pack(">I", len(mvex + tags)) + mvex[4:] + mehd)
    assert counts(stated) == (115, 135)


def test_frames_that_an_edit_list_hides_are_not_lost(clip, tmp_path):
    ffmpeg("-ss 3.2 -i", clip, "-c copy -movflags faststart", path := tmp_path / "cut.mp4")
    assert counts(path.read_bytes()[: start_of(path, 150)]) == (120, 50)


def test_complete_clips_have_lost_nothing(clip, clips, truth):
    for name, about in truth.items():
        if about["status"] != "unreadable":
            assert (index_of(clips / name).lost_frames == 0) == (about["status"] == "ok"), name
    for options in ("-f matroska", "-f avi", f"{FRAGMENTS} -f mp4"):  # in a pipe, the header is a guess
        found, lost = counts(ffmpeg("-i", clip, f"-frames:v 50 -c:v mpeg4 {options} -"))
        assert (found, lost) == (50, 0), options


@pytest.mark.parametrize(("transfer", "hdr"), [("arib-std-b67", "HLG"), ("smpte2084", "PQ"), ("bt709", None)])
def test_hdr_is_noticed(tmp_path, transfer, hdr):
    for name, options in (("a.mov", f"{HEVC} -pix_fmt yuv420p10le"), ("a.webm", VP9), ("a.h264", H264)):
        path = encode(tmp_path / name, f"{options} -color_trc {transfer}", range(2))
        assert index_of(path).hdr == hdr, name
