"""Segments and frame folders as a run reads them: in the frame cache, damaged, and through the frameworks' loaders."""

import importlib
import shutil
from importlib.util import find_spec

import av
import numpy as np
import pytest
from PIL import Image
from support.clips import H264, draw, encode, read_barcode
from support.data import video_rows
from support.frames import lossless_cut, save_frames

from trainfeed import Settings, VideoError
from trainfeed.reading import recording
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.session import ReadingSession
from trainfeed.video.open_video import Video, forget_indexes


def open_reader(**settings):
    return ReadingSession(Settings.load(settings, {})).open().reader


def read(reader, name, frames=(0, 5)):
    with recording.record() as record, reader.open(str(name)) as video:
        pixels = video.frames(video.sample(frames))
    return [read_barcode(frame) for frame in pixels], record.reads[0].cache_hit


def test_the_frame_cache_holds_one_index_for_all_segments_and_frames_for_each(clip, tmp_path, monkeypatch):
    reader = open_reader(video_cache_dir=str(tmp_path))
    forget_indexes()
    assert read(reader, f"{clip}#t=2,4") == ([50, 55], False)
    monkeypatch.setattr(Video, "_build_index", None)
    for tail, expected in (
        ("#t=3,5", ([75, 80], False)),
        ("", ([0, 5], False)),
        ("#t=0:02,0:04", ([50, 55], True)),
        ("#t=0,99", ([0, 5], True)),
    ):
        forget_indexes()
        assert read(reader, f"{clip}{tail}") == expected
    assert len(list(tmp_path.rglob("*.entry"))) == 4


def test_the_frame_cache_follows_the_pictures_of_a_folder(tmp_path):
    reader, folder = open_reader(video_cache_dir=str(tmp_path / "cache")), save_frames(tmp_path / "a", range(1, 9))
    assert [read(reader, name) for name in (folder, f"{folder}/#fps=3")] == [([1, 6], False), ([1, 6], True)]
    Image.fromarray(draw(300)).save(folder / "6.png", compress_level=0)
    assert read(reader, folder) == ([1, 300], False)
    Image.fromarray(draw(0)).save(folder / "0.png")
    assert read(reader, folder) == ([0, 5], False)


def test_a_segment_of_a_half_downloaded_video_is_judged_by_its_own_frames(clips):
    reader, video = open_reader(), clips / "truncated_faststart.mp4"
    assert read(reader, f"{video}#t=1,3")[0] == [25, 30]
    with pytest.raises(VideoError, match=r"of its 125 frames are lost"):
        reader.open(f"{video}#t=3,8")
    with pytest.raises(VideoError, match=r"starts at 8 s, but the video is only 4\.\d+ s long, and \d+ of its frames"):
        reader.open(f"{video}#t=8,9")


def test_damage_that_only_decoding_shows_stays_within_the_segment(clip, tmp_path):
    with av.open(str(clip)) as container:
        key = [packet for packet in container.demux(video=0) if packet.is_keyframe][2]
        start, size = key.pos, key.size
    data = bytearray(clip.read_bytes())
    data[start + 5 : start + size] = bytes(size - 5)  # all but the length and the type of frame 100
    (video := tmp_path / "a.mp4").write_bytes(data)
    with recording.record() as record, open_reader(max_lost_frames=1).open(f"{video}#t=3,7") as opened:
        pixels = opened.frames(np.array([0, 25, 99]))
    assert [read_barcode(pixels[at]) for at in (0, 2)] == [75, 174]
    assert 0 < record.damaged[f"{video}#t=3,7"] <= 50


def test_cached_tokens_can_tell_that_a_segments_file_or_a_folder_has_changed(clip, tmp_path):
    folder = save_frames(tmp_path / "a", range(3))
    assert recording.sizes_of(f"{clip}#t=1,2") == [clip.stat().st_size]
    before = recording.sizes_of(f"{folder}#fps=3")
    shutil.copy(folder / "2.png", folder / "3.png")
    assert recording.sizes_of(f"{folder}#fps=3") != before


@pytest.fixture
def pairs(clip, tmp_path):
    """Each form with the plain file that it must equal. The last is at the rate that the framework is given."""
    folder = save_frames(tmp_path / "frames", range(12))
    return [
        (f"{clip}#t=2.5,6.5", lossless_cut(clip, 2.5, 6.5, tmp_path / "cut.mp4")),
        (f"{folder}/#fps=3", encode(tmp_path / "3.mov", "-c:v png", range(12), fps=3)),
        (str(folder), encode(tmp_path / "1.mov", "-c:v png", range(12), fps=1)),
    ]


@pytest.mark.contract
def test_llamafactory_takes_each_form_as_its_plain_file(pairs):
    plugins = pytest.importorskip("llamafactory.data.mm_plugin")
    from llamafactory_ext.patches import LlamaFactorySession

    plugin = plugins.Qwen2VLPlugin("<i>", "<v>", None)
    limits = {"image_min_pixels": 256, "image_max_pixels": 65536, "video_fps": 1.0, "video_maxlen": 64}
    stock = [plugin._regularize_videos([str(plain)], **limits) for _, plain in pairs]
    LlamaFactorySession(Settings.load()).open()
    for (form, plain), theirs in zip(pairs, stock, strict=True):
        with recording.record() as record:
            ours = plugin._regularize_videos([form], **limits)
        np.testing.assert_array_equal(ours.pop("videos"), theirs.pop("videos"))
        assert ours == theirs
        assert len(record.reads) == 1
        if count := getattr(plugin, "_get_qwen_video_stream_metadata", None):
            assert count(form, 1.0, 64) == count(str(plain), 1.0, 64)


@pytest.mark.contract
def test_the_libraries_behind_swift_and_attach_take_each_form_as_its_plain_file(pairs, monkeypatch):
    package, video_utils = pytest.importorskip("qwen_vl_utils"), pytest.importorskip("transformers.video_utils")
    monkeypatch.setattr(importlib.import_module(package.fetch_video.__module__), "FPS", 1)
    open_reader()
    for form, plain in pairs:
        ours, theirs = (
            package.fetch_video({"video": str(name), "max_pixels": 128 * 784}, return_video_metadata=True)
            for name in (form, plain)
        )
        assert ours[0].equal(theirs[0]) and ours[1] == theirs[1]
    for form, plain in pairs[:2]:
        ours, theirs = (video_utils.load_video(str(name), num_frames=3, backend="pyav") for name in (form, plain))
        np.testing.assert_array_equal(ours[0], theirs[0])
        assert (ours[1].fps, ours[1].duration) == (theirs[1].fps, theirs[1].duration)


@pytest.mark.contract
@pytest.mark.slow  # librosa compiles its code on first use
def test_a_model_hears_the_span_that_it_sees(tmp_path, web, monkeypatch):
    ramp = "-f lavfi -i aevalsrc=t/16:s=16000:d=10"
    video = encode(tmp_path / "a.mkv", f"{ramp} {H264} -c:a flac", size=(48, 32))
    folder, expected = save_frames(tmp_path / "frames", range(3)), np.arange(64000, 96000) / 16000 / 16
    if find_spec("swift") and find_spec("librosa"):
        from swift_ext.modules import swift_module
        from swift_ext.patches import SwiftSession

        SwiftSession(Settings.load()).open()
        monkeypatch.setenv("ROOT_IMAGE_DIR", str(tmp_path))
        video = video.name

        def load(name):
            return swift_module("vision").load_audio(name, 16000)

        with pytest.raises(VideoError, match="a loader of its own"):
            swift_module("vision").load_file(f"{web.url}/a.mp4#t=4,6")
        content = [{"type": "video", "video": f"{video}#t=4,6"}]
        (heard,) = importlib.import_module("qwen_omni_utils").process_audio_info([{"content": content}], True)
        np.testing.assert_allclose(heard, expected, atol=1e-5)
    else:
        plugins, _ = pytest.importorskip("llamafactory.data.mm_plugin"), pytest.importorskip("torchcodec.decoders")
        from llamafactory_ext.patches import LlamaFactorySession

        LlamaFactorySession(Settings.load()).open()

        def load(name):
            return plugins.BasePlugin("<i>", None, "<a>")._regularize_audios([name], sampling_rate=16000)["audios"][0]

    np.testing.assert_allclose(load(f"{video}#t=4,6"), expected, atol=1e-5)
    for name, cause in ((f"{video}#t=6,4", "malformed"), (f"{folder}#fps=3", "a folder of frames has no sound")):
        with pytest.raises(MediaError, match=f"Cannot read audio .*{cause}"):
            load(name)


def test_check_finds_each_form_under_the_media_folder_and_says_what_is_wrong(lab, clip):
    root = lab.folder / "media"
    save_frames(root / "frames", range(6))
    shutil.copy(clip, root / "a.mp4")
    names = ["a.mp4#t=2,4", "frames/#fps=3", "frames", "frames/#t=1,", "a.mp4#t=12,14", "a.mp4#t=4-6", ""]
    where = {"env": {"ROOT_IMAGE_DIR": str(root)}, "lf": {"media_dir": str(root)}}
    run = lab.trainfeed("check", video_rows(*names), ok=False, **where)
    text = " ".join(run.log.split())
    assert "3 rows would not be trained" in text
    assert "the span starts at 12 s, but the video is only 10 s long" in text
    assert "its fragment '#t=4-6' is malformed" in text
    assert "does not exist in `media_dir`" not in text
