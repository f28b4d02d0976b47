"""Reading and validating settings."""

import pytest

from trainfeed import Settings, SettingsError


def test_values_win_over_the_environment_and_text_is_parsed():
    environ = {
        "TRAINFEED_TIMING": "False",
        "TRAINFEED_MAX_BAD_ROWS": "3",
        "TRAINFEED_NO_HOOK": "1",
        "TRAINFEED_DROP_LAST": "None",
    }
    settings = Settings.load({"max_bad_rows": 0, "video_sampling": "FAST"}, environ)
    assert settings == Settings(timing=False, max_bad_rows=0, video_sampling="fast")


@pytest.mark.parametrize(
    ("values", "environ", "message"),
    [
        ({"vido_backend": "pyav"}, {}, "Did you mean video_backend"),
        ({}, {"TRAINFEED_TIMEING": "1"}, "Did you mean TRAINFEED_TIMING"),
        ({"video_backend": "decrod"}, {}, "the nearest is decord"),
        ({"video_timeout": "nan"}, {}, "a number above 0"),
        ({"max_bad_rows": 0.01}, {}, "a whole number of rows"),
        ({"save_every_epochs": True}, {}, "a number above 0"),
        ({"video_cache_dir": __file__}, {}, "a folder, not a file"),
        ({"video_archives": ["s3://bucket/*.zip"]}, {}, "a glob of archives on a disk"),
        ({"video_backend": "stock", "video_archives": "*.zip"}, {}, "video_archives cannot apply"),
        ({"video_backend": "stock", "fit_videos": True}, {}, "fit_videos cannot apply"),
        ({"video_backend": "stock", "video_sampling": "fast"}, {}, "video_sampling cannot apply"),
    ],
)
def test_a_wrong_setting_is_explained(values, environ, message):
    with pytest.raises(SettingsError, match=message):
        Settings.load(values, environ)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/a,b/**/*.zip", ("/a,b/**/*.zip",)),
        ('["/a/*.zip", "/b/[0-9].tar"]', ("/a/*.zip", "/b/[0-9].tar")),
        ("[/a/*.zip, b/*.tar]", ("/a/*.zip", "/b/*.tar")),
        ("[]", None),
    ],
)
def test_archives_are_a_glob_or_a_list_of_them(text, expected, monkeypatch):
    monkeypatch.chdir("/")
    assert Settings.load({}, {"TRAINFEED_VIDEO_ARCHIVES": text}).video_archives == expected
