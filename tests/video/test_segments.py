"""Tests segments against cuts that FFmpeg makes, on every kind of source."""

import shutil
import wave

import numpy as np
import pytest
from support.clips import H264, encode, ffmpeg, read_barcode
from support.frames import lossless_cut
from support.servers import Server

from trainfeed import VideoError, probe_video, read_video
from trainfeed.video import open_video
from trainfeed.video.audio import cut_sound
from trainfeed.video.sources.fragments import parse
from trainfeed.video.sources.source import Source
from trainfeed.video.track import Track

pytestmark = [pytest.mark.contract, pytest.mark.pyav]


def codes(clip):
    return [read_barcode(frame) for frame in clip.data]


def test_a_segment_of_each_awkward_clip_has_the_frames_and_times_that_a_player_shows(clips, truth):
    for name, known in truth.items():
        if known["status"] != "ok" or len(known["frames"]) < 4:
            continue
        times = np.array(known["times"])
        start, end = round(times[-1] * 0.23, 3) + 0.0021, round(times[-1] * 0.61, 3) + 0.0021
        inside = np.flatnonzero((times >= start) & (times < end))
        segment = f"{clips / name}#t={start:.4f},{end:.4f}"
        np.testing.assert_allclose(probe_video(segment).timestamps, times[inside] - times[inside[0]], atol=1e-3)
        for sampling in ("exact", "fast"):
            clip = read_video(segment, num_frames=4, sampling=sampling, threads=1)
            assert codes(clip) == [known["frames"][inside[at]] for at in clip.indices], name


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("h264_bframes.mp4", 2.5, 6.5), ("cut_copy.mp4", 0.5, 3), ("h264.mkv", 3, 20), ("vfr.mp4", 3, 8)],
)
def test_a_segment_equals_its_lossless_cut(clips, tmp_path, name, start, end):
    cut = lossless_cut(clips / name, start, end, tmp_path / name)
    segment = f"{clips / name}#t={start},{end}"
    ours, theirs = read_video(segment), read_video(cut)
    np.testing.assert_array_equal(ours.data, theirs.data)
    assert (ours.indices, ours.timestamps) == (theirs.indices, theirs.timestamps)
    ours, theirs = probe_video(segment), probe_video(cut)
    if name == "vfr.mp4":  # FFmpeg forgets how long the cut's last frame was shown
        assert (ours.duration, ours.fps) == (5, 42 / 5)
    else:
        assert (ours.duration, ours.fps) == (theirs.duration, theirs.fps)


def test_segments_share_one_index_and_decode_only_their_own_gops(clip, monkeypatch):
    open_video.forget_indexes()
    probe_video(f"{clip}#t=,1")
    decoded, decode = [], Track.decode
    monkeypatch.setattr(open_video.Video, "_build_index", None)
    monkeypatch.setattr(Track, "decode", lambda track, packet: decoded.append(packet) or decode(track, packet))
    assert codes(read_video(f"{clip}#t=0:06.4,0:07", [0, 14], threads=1)) == [160, 174]
    times = [packet.pts * packet.time_base for packet in decoded if packet is not None]
    assert 6 <= min(times) <= max(times) < 7.2


@pytest.mark.parametrize("backend", ["torchcodec", "decord"])
def test_the_other_backends_read_the_span(clip, backend):
    pytest.importorskip(backend)
    found = read_video(f"{clip}#t=3,5", num_frames=2, backend=backend)
    assert (codes(found), found.backend) == ([75, 124], backend)


def test_a_path_object_and_urls_take_a_span(clip):
    server = Server()
    server.files["/a.mp4"] = clip.read_bytes()
    try:
        for source in (clip.with_name(f"{clip.name}#t=9"), f"file://{clip}#t=9,", f"{server.url}/a.mp4#t=9,99"):
            assert codes(read_video(source, num_frames=2)) == [225, 249]
        assert probe_video(f"{server.url}/a.mp4#chapter=2").num_frames == 250
    finally:
        server.close()


def test_a_file_under_the_whole_name_wins(clip, clips, tmp_path):
    shutil.copy(clip, tmp_path / "a.mp4")
    for name in ("a.mp4#t=2,6", "a.mp4#t=nonsense.mp4"):
        shutil.copy(clips / "frames_3.mp4", tmp_path / name)
        assert probe_video(tmp_path / name).num_frames == 3
    assert codes(read_video(tmp_path / "a.mp4#t=2,6#t=0.04")) == [1, 2]


@pytest.mark.parametrize(
    ("tail", "message", "fault"),
    [
        ("#t=10,12", "the span starts at 10 s, but the video is only 10 s long", "file"),
        ("#t=6,2", "its fragment '#t=6,2' is malformed: its end is not after its start", "file"),
        ("#fps=3", "#fps= gives the rate of a folder of frames", "file"),
        (".gone#t=1,2", "No such file", "absent"),
        (".gone#t=x.mp4", "No such file", "absent"),
    ],
)
def test_a_span_that_cannot_be_read_names_the_cause(clip, tail, message, fault):
    with pytest.raises(VideoError, match=message) as caught:
        probe_video(f"{clip}{tail}")
    assert (caught.value.source, caught.value.fault) == (f"{clip}{tail}", fault)


def samples_of(file):
    with wave.open(file) as sound:
        data = np.frombuffer(sound.readframes(sound.getnframes()), "<i4")
        return data.reshape(-1, sound.getnchannels()) / 2**31


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("a.mkv", f"{H264} -c:a flac -output_ts_offset 7", 0),
        ("a.mp4", f"{H264} -c:a aac -aac_pns 0", 1e-4),
        ("a.wav", "-vn", 0),
    ],
)
def test_the_sound_of_a_span_is_that_of_its_cut(clip, tmp_path, name, options, error):
    sweep = "-f lavfi -i aevalsrc=sin(200*t*t)/2|sin(900*t)/4:s=16000:d=10"
    path = encode(tmp_path / name, f"{sweep} {options} -preset ultrafast", size=(48, 32))
    whole = np.frombuffer(ffmpeg("-i", path, "-vn -f s32le -"), "<i4").reshape(-1, 2) / 2**31
    for text, first, stop in (("t=4.5,6", 72000, 96000), ("t=,0.25", 0, 4000), ("t=9,9.5", 144000, 152000)):
        found = samples_of(cut_sound(Source(path, 60), parse(text).span))
        np.testing.assert_allclose(found, whole[first:stop], rtol=0, atol=error)
    with pytest.raises(VideoError, match="no sound from 30 s on"):
        cut_sound(Source(path, 60), parse("t=30").span)
    with pytest.raises(VideoError, match="it has no sound"):
        cut_sound(Source(clip, 60), parse("t=1").span)
