"""`trainfeed_video.json`: what it keeps, what it refuses, and how it joins with the user's settings."""

import json
import os
import random

import pytest

from swift_ext.inference.server import stock_source
from trainfeed.errors import SettingsError, TrainfeedError, VideoError
from trainfeed.inference import limits, record
from trainfeed.inference.as_trained import as_trained
from trainfeed.inference.limits import LLAMAFACTORY, SWIFT
from trainfeed.inference.record import FILE, VideoRecord
from trainfeed.settings import Settings

OPTIONS = {"video_fps": 4.0, "video_maxlen": 16, "cutoff_len": 512, "crop_to_patches": True, "hf_hub_token": "hf_abc"}


def settings(**values):
    return Settings.load(values, {})


def trained(**values):
    return VideoRecord.of_run(settings(**values), LLAMAFACTORY, OPTIONS)


def store(folder, **changes):
    trained().write(folder)
    (folder / FILE).write_text(json.dumps({**json.loads((folder / FILE).read_text()), **changes}))


def test_a_record_keeps_what_shaped_the_frames_and_nothing_else(tmp_path):
    (tmp_path / "a.zip").touch()
    own = trained(video_sampling="fast", video_archives=f"{tmp_path}/**/*.zip", video_cache_dir=tmp_path / "cache")
    own.write(tmp_path)
    text = (tmp_path / FILE).read_text()
    assert record.find(tmp_path) == own and own.archives == (str(tmp_path / "a.zip"),)
    assert json.loads(text)["format_version"] == 1
    assert not any(word in text for word in ("hf_abc", "cache_dir", "*"))
    assert record.find(tmp_path / "none") is None


def test_only_listed_variables_are_recorded(monkeypatch):
    for name, value in {"FPS": "0.5", "FPS_MAX_FRAMES": "12", "NUM_FRAMES": "many", "HF_TOKEN": "x"}.items():
        monkeypatch.setenv(name, value)
    own = VideoRecord.of_run(settings(), "Megatron-SWIFT", {"max_length": 10**30, "max_pixels": None})
    assert (own.framework, own.limits) == (SWIFT, {"FPS": 0.5, "FPS_MAX_FRAMES": 12, "max_length": 2**53})


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"limits": {"video_min_pixels": 10**9}}, "video_min_pixels must be a whole number from 0"),
        ({"limits": {"video_fps": float("nan")}}, "video_fps must be a number"),
        ({"limits": {"video_maxlen": [1]}}, "video_maxlen must be a number or a word"),
        ({"settings": {"video_backend": "os"}}, "video_backend must be one of"),
        ({"archives": ["s3://bucket/a.zip"]}, "not the full path"),
        ({"archives": ["/data/**"]}, "not the full path"),
        ({"limits": None}, "'limits' is missing"),
        ({"format_version": 2}, "Upgrade trainfeed"),
        ({"padding": "x" * record.MAX_BYTES}, "at most 4 MiB"),
    ],
)
def test_an_odd_record_is_refused_by_name(tmp_path, changes, message):
    store(tmp_path, **changes)
    with pytest.raises(TrainfeedError, match=f"{FILE}.*{message}"):
        record.find(tmp_path)


def test_a_pipe_and_deep_nesting_are_refused(tmp_path):
    os.mkfifo(tmp_path / FILE)
    with pytest.raises(TrainfeedError, match="not a file"):
        record.find(tmp_path)
    (tmp_path / FILE).unlink()
    (tmp_path / FILE).write_text("[" * 100_000)
    with pytest.raises(TrainfeedError, match=FILE):
        record.find(tmp_path)


def test_any_value_gives_a_usable_record_or_our_error(tmp_path):
    rng, used = random.Random(0), 0
    values = [None, True, -1, 0, 3, 1e308, 10**400, "", "\0", "fast", "stock", "idna", "hex", [], {}, "\ud800", 0.5]
    for _ in range(150):
        names = rng.choice(record.SETTINGS), rng.choice(list(limits.ALLOWED[LLAMAFACTORY]))
        part = rng.randrange(2)
        store(tmp_path, **{("settings", "limits")[part]: {names[part]: rng.choice(values)}})
        try:
            used += bool(as_trained(record.find(tmp_path), settings(), LLAMAFACTORY, {}).lines)
        except TrainfeedError as error:
            assert names[part] in str(error) and len(str(error)) < 600
    assert 10 < used < 140


def test_a_record_names_no_folder_variable_or_glob(tmp_path):
    (tmp_path / "a.zip").touch()
    odd = {"settings": {"video_cache_dir": str(tmp_path)}, "limits": {"LD_PRELOAD": "x", "FPS": 3}}
    store(tmp_path, framework=SWIFT, archives=[f"{tmp_path}/*.zip"], **odd)
    result = as_trained(record.find(tmp_path), settings(), SWIFT, {})
    assert result.settings == Settings() and result.limits == {"FPS": 3}
    assert "ignored: 'LD_PRELOAD', 'video_cache_dir'" in result.lines[0]


def test_what_the_user_sets_wins_and_one_line_says_so():
    own = trained(video_sampling="fast", fit_videos=True)
    same = as_trained(own, settings(), LLAMAFACTORY, {"video_maxlen": 16})
    assert same.lines == ["Video is read as in training."]
    assert same.settings == Settings(video_sampling="fast", fit_videos=True) and not same.settings.given
    other = as_trained(own, settings(video_sampling="exact"), LLAMAFACTORY, {"video_fps": 1.0})
    assert other.settings == Settings(fit_videos=True)
    assert other.limits == {"video_maxlen": 16, "cutoff_len": 512, "crop_to_patches": True}
    assert other.lines == [
        "Video is read as in training, except: video_fps is 1.0 (training: 4.0); "
        "video_sampling is exact (training: fast)."
    ]


def test_what_cannot_apply_is_named_and_left_out():
    own = trained(video_sampling="fast", fit_videos=True)
    result = as_trained(own, settings(), SWIFT, {}, why_no_fit="of the template")
    assert result.limits == {"FPS": 4.0, "FPS_MAX_FRAMES": 16, "max_length": 512} and not result.settings.fit_videos
    assert "because of the template" in result.lines[0] and "not applied: crop_to_patches" in result.lines[0]
    assert as_trained(own, settings(video_backend="stock"), SWIFT, {}).settings == Settings(video_backend="stock")
    stock = trained(video_backend="stock")
    assert as_trained(stock, settings(), SWIFT, {}).settings.video is None
    assert as_trained(stock, settings(video_sampling="fast"), SWIFT, {}).settings.video.sampling == "fast"


def test_a_server_gets_no_archives(tmp_path):
    (tmp_path / "a.zip").touch()
    own = trained(video_archives=f"{tmp_path}/*.zip")
    assert as_trained(own, settings(), LLAMAFACTORY, {}).settings.video_archives == own.archives
    assert as_trained(own, settings(), LLAMAFACTORY, {}, serves=True).settings.video_archives is None
    with pytest.raises(SettingsError, match="server"):
        as_trained(None, settings(video_archives=own.archives), LLAMAFACTORY, {}, serves=True)


def test_a_client_names_only_what_stock_could_open(tmp_path):
    assert stock_source(f"{tmp_path}/a.mp4#t=1,2") == f"{tmp_path}/a.mp4"
    assert stock_source("data:video/mp4;base64,AAAA") == "data:video/mp4;base64,AAAA"
    for name in (" s3://b/a.mp4", "trainfeed-bytes:1:0,1,1,a:b", "trainfeed-fit:2x2x2:a", f"file://{tmp_path}#fps=2"):
        with pytest.raises(VideoError, match="a server takes only"):
            stock_source(name)


def test_a_model_of_the_hub_is_found_in_its_cache(tmp_path):
    repository = tmp_path / "models--me--model"
    trained().write(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert record.find("me/model", cache_dir=tmp_path, revision="main", token=None) == trained()
    assert record.find("me/other", cache_dir=tmp_path) is None
