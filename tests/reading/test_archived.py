"""Archives in a run: the cache, outages, the libraries that `attach` patches, and the commands."""

import io
import json
import os
import pickle
import wave
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.archives import flip_a_bit, pack, split
from support.clips import draw, encode, read_barcode
from support.data import barcodes_in, turns, video_rows
from support.lab import FRAMEWORKS

from trainfeed import Settings
from trainfeed.reading import media_files, recording, retries
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.session import ReadingSession


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture(scope="module")
def other_clip(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("other") / "other.mp4", indices=range(300, 350))


def switch_on(archives, kind=ReadingSession, **settings):
    return kind(Settings.load({"video_archives": archives, **settings}, {})).open()


def read(session, name):
    with recording.record() as record, session.reader.open(name) as video:
        (frame,) = video.frames(np.array([3]))
    return read_barcode(frame), record.reads[0].cache_hit


def test_the_frame_cache_and_the_tokens_follow_the_archive(tmp_path, clip, other_clip):
    path = pack(tmp_path / "a.tar.gz", {"a.mp4": clip})
    first, second = (switch_on(path, video_cache_dir=tmp_path / "frames") for _ in range(2))
    assert [read(first, "a.mp4"), read(second, "a.mp4")] == [(3, False), (3, True)]
    assert (key := first.tokens_key) == second.tokens_key != switch_on(None).tokens_key
    pack(path, {"a.mp4": other_clip})
    assert read(first, "a.mp4") == (303, False)
    assert switch_on(path).tokens_key != key


def test_an_archive_whose_storage_is_away_is_waited_for(tmp_path, clip, monkeypatch):
    session = switch_on(pack(tmp_path / "mount" / "a.zip", {"a.mp4": clip}))
    read(session, "a.mp4")
    away = (tmp_path / "mount").rename(tmp_path / "away")
    clock = SimpleNamespace(monotonic=retries.time.monotonic, sleep=lambda _: away.rename(tmp_path / "mount"))
    monkeypatch.setattr(retries, "time", clock)
    assert read(session, "a.mp4") == (3, False)


def test_a_spawned_worker_knows_the_media_folder(tmp_path, clip):
    session = switch_on(pack(tmp_path / "a.zip", {"a.mp4": clip}))
    session.archived.root = "/their/disk"
    sent = pickle.dumps(session)
    session.close()
    assert read(pickle.loads(sent), "/their/disk/a.mp4") == (3, False)


@pytest.mark.contract
def test_the_libraries_of_a_plain_script_see_archives(tmp_path, clip, monkeypatch):
    qwen = pytest.importorskip("qwen_vl_utils")
    from transformers import image_utils

    Image.fromarray(draw(5)).save(image := tmp_path / "5.png")
    switch_on(pack(tmp_path / "a.zip", {"v/a.mp4": clip, "p/5.png": image}))

    def seen(video, picture):
        content = [{"video": video, "nframes": 2}, {"image": picture}, {"video": [picture, picture]}]
        images, videos = qwen.process_vision_info([{"content": [{"type": "", **part} for part in content]}])
        return [np.asarray(each).tobytes() for each in (*images, *videos, image_utils.load_image(picture))]

    assert seen("v/a.mp4", "p/5.png") == seen(str(clip), str(image))
    with pytest.raises(MediaError, match=r"image 'q/5.png': there is no such file.*nearest is 'p/5.png'"):
        image_utils.load_image("q/5.png")
    monkeypatch.setattr(media_files, "MAX_WHOLE_BYTES", 9)
    with pytest.raises(MediaError, match="over the limit"):
        image_utils.load_image("p/5.png")


@pytest.mark.slow  # librosa compiles its code on first use
@pytest.mark.contract
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_audio_in_an_archive(tmp_path, name):
    pytest.importorskip("librosa" if name == "swift" else "torchcodec.decoders")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(b"\0\x40" * 800)
    path = pack(tmp_path / "a.tar.gz", {"a.wav": file.getvalue()})
    if name == "swift":
        from swift_ext.modules import swift_module
        from swift_ext.patches import SwiftSession

        switch_on(path, SwiftSession)
        samples = swift_module("vision").load_audio("a.wav", 16000)
    else:
        from llamafactory.data.mm_plugin import BasePlugin

        from llamafactory_ext.patches import LlamaFactorySession

        switch_on(path, LlamaFactorySession)
        (samples,) = BasePlugin("<i>", None, "<a>")._regularize_audios(["a.wav"], sampling_rate=16000)["audios"]
    assert samples.tolist() == [0.5] * 800


def test_check_names_the_rows_that_archives_lose(lab, clip, cache):
    cut = pack(lab.folder / "set" / "cut.tar", {"whole.mp4": clip, "half.mp4": clip, "lost.mp4": clip})
    os.truncate(cut, clip.stat().st_size * 3 // 2)
    pack(lab.folder / "set" / "twice.zip", {"x/a.mp4": clip, "y/a.mp4": clip})
    rows = video_rows("whole.mp4", "half.mp4", "lost.mp4", "a.mp4", "x/a.mp4")
    rows.append({"messages": turns("<image>q", 5), "images": ["lost.png"]})
    plugin = {"video_archives": str(lab.folder / "set" / "*")}
    run = lab.trainfeed("check", rows, "--json", plugin=plugin, env=cache, ok=False, lf={"video_maxlen": 8})
    result = json.loads(next(line for line in run.log.splitlines() if line.startswith('{"format_version"')))
    why = {row["row"]: row["why"] for row in result["rows"]}
    assert why.keys() == {2, 3, 4, 6}
    assert all("cut.tar" in why[row] and "cut short" in why[row] for row in (2, 3, 6))
    assert "fits both 'x/a.mp4'" in why[4]
    assert f"The archive {str(cut)!r} is cut short" in run.log


def test_split_archives_train_their_frames_and_a_missing_volume_is_named(lab, cache):
    videos = [encode(lab.folder / f"{n}.mp4", indices=range(100 * n, 100 * n + 50)) for n in range(4)]
    size = min(video.stat().st_size for video in videos) // 2  # so every video crosses the end of a volume
    split(pack(lab.folder / "set" / "a.tar", {"v/0.mp4": videos[0], "v/1.mp4": videos[1]}), size, ".part.")
    split(pack(lab.folder / "set" / "b.tar.gz", {"v/2.mp4": videos[2]}), size // 2, ".", "-d")
    (missing := split(pack(lab.folder / "set" / "c.tar", {"v/3.mp4": videos[3]}), size, ".part")[1]).unlink()
    plugin = {"video_archives": str(lab.folder / "set" / "*"), "max_bad_rows": 1}
    run = lab.train(video_rows(*(f"v/{n}.mp4" for n in range(4))), plugin, env=cache, lf={"video_maxlen": 8})
    seen = {row: barcodes_in(batch)[0] for row, batch in run.by_row().items() if row in run.trained()}
    assert seen == {n: [100 * n + frame for frame in (0, 16, 33 if lab.is_swift else 32, 49)] for n in range(3)}
    ((row, why),) = run.ledger("row", "why")
    assert row == 4 and f"lacks its volume {str(missing)!r}" in why


@pytest.mark.slow("swift")
@pytest.mark.parametrize("has_frame_cache", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_prepare_checks_the_members_of_a_zip_ahead(lab, clip, cache, tmp_path, monkeypatch, has_frame_cache):
    large = clip.read_bytes() + b"\0\x10\0\x08free" + bytes(1 << 20)  # only a large member's result is kept
    flip_a_bit(path := pack(lab.folder / "stored.zip", {"bad.mp4": large, "good.mp4": large}), 1 << 19)
    plugin = {"video_archives": str(path), **({"video_cache_dir": str(tmp_path / "frames")} if has_frame_cache else {})}
    run = lab.trainfeed("prepare", video_rows("good.mp4", "bad.mp4"), plugin=plugin, env=cache, lf={"video_maxlen": 8})
    (line,) = (line for line in run.log.splitlines() if "fails its checksum" in line)
    assert "bad.mp4" in line
    monkeypatch.delattr("trainfeed.video.sources.archives.zip_format.check_member")
    assert read(switch_on(path), "good.mp4") == (3, False)


@pytest.mark.slow
def test_a_run_uses_what_prepare_built_until_the_archive_changes(lab, clip, other_clip, cache):
    path = pack(lab.folder / "a.tar.gz", {"a.mp4": clip})
    rows = lab.rows_file(video_rows("a.mp4", "b.mp4"))
    plugin = {"video_archives": str(path), "video_cache_dir": str(lab.folder / "frames"), "video_sampling": "fast"}
    arguments = {"lf": {"video_maxlen": 8}, "swift": {"lazy_tokenize": False, "load_from_cache_file": True}}
    assert "1 video decoded" in lab.trainfeed("prepare", rows, plugin=plugin, env=cache, **arguments).log
    warm = lab.train(rows, plugin, env=cache, **arguments)
    assert [(line["video"], line["cache_hit"]) for line in warm.lines("videos")] == [("a.mp4", True)]
    assert warm.ledger("row", "action", "video") == [(2, "dropped", "b.mp4")]
    assert "Indexing" not in warm.log

    pack(path, {"a.mp4": other_clip, "b.mp4": clip})
    plant = {} if lab.is_swift else {"start_method": "spawn"}  # ms-swift's spawned workers cannot name the tiny model
    changed = lab.train(rows, plugin, env=cache, dataloader_num_workers=1, plant=plant, **arguments)
    assert {row: barcodes_in(batch)[0][0] for row, batch in changed.by_row().items()} == {0: 300, 1: 0}
