"""Compares LLaMA-Factory's three decode loops with their stock output, and tests the key in its parser."""

import re

import numpy as np
import pytest

from llamafactory_ext.patches import LlamaFactorySession
from trainfeed import HookError, Settings, SettingsError
from trainfeed.reading import recording
from trainfeed.runtime.session import Session

pytestmark = pytest.mark.contract
plugins = pytest.importorskip("llamafactory.data.mm_plugin")
LIMITS = {"image_min_pixels": 256, "video_fps": 2.0, "video_maxlen": 7}


def switch_on():
    LlamaFactorySession(Settings.load()).open()


@pytest.mark.parametrize("name", ["BasePlugin", "Gemma4Plugin", "Qwen2VLPlugin"])
@pytest.mark.parametrize("pixels", [65536, 9000, 500])
def test_each_loop_gives_stock_frames_and_times(clip, name, pixels):
    if not hasattr(plugins, name):
        pytest.skip(f"this version has no {name}")
    plugin = getattr(plugins, name)("<i>", "<v>", None)
    stock = plugin._regularize_videos([str(clip)], image_max_pixels=pixels, **LIMITS)
    switch_on()
    with recording.record() as record:
        ours = plugin._regularize_videos([str(clip)], image_max_pixels=pixels, **LIMITS)
    assert [read.frames for read in record.reads] == [7]
    frames, theirs = (np.array(result.pop("videos")[0], float) for result in (ours, stock))
    assert ours == stock
    assert frames.shape == theirs.shape
    assert np.abs(frames - theirs).mean() <= (0 if pixels == 65536 else 0.5)


def test_glm4v_expands_a_video_with_its_true_times_or_names_the_versions_that_can(clip, model):
    transformers = pytest.importorskip("transformers", minversion="4.57")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model("text"))
    parts = transformers.Glm4vImageProcessor(), tokenizer, transformers.Glm4vVideoProcessor()
    row = [{"role": "user", "content": "<video>"}], [], [str(clip)], [], transformers.Glm4vProcessor(*parts)
    row[-1].video_maxlen, plugin = 6, plugins.GLM4VPlugin("<|image|>", "<|video|>", None)
    switch_on()
    if transformers.__version__.startswith("4."):
        with pytest.raises(SettingsError, match=r"Upgrade to LLaMA-Factory 0\.9\.5"):
            plugin.process_messages(*row)
    else:
        assert re.findall(r"\|>(\d+)", plugin.process_messages(*row)[0]["content"]) == ["0", "3", "7"]


def test_switching_off_undoes_every_patch():
    stock = plugins.av, plugins.MMPluginMixin._get_video_sample_indices
    switch_on()
    assert "llamafactory.data.mm_plugin.av" in Session.current().patches.names
    Session.close_all()
    assert (plugins.av, plugins.MMPluginMixin._get_video_sample_indices) == stock


def test_a_missing_hook_point_is_named_with_the_version(monkeypatch):
    monkeypatch.delattr(plugins.MMPluginMixin, "_get_video_sample_indices")
    with pytest.raises(HookError, match=r"MMPluginMixin._get_video_sample_indices, which llamafactory 0\.9"):
        switch_on()


@pytest.fixture
def arguments(tmp_path):
    return {
        "model_name_or_path": "m",
        "dataset": "d",
        "output_dir": str(tmp_path),
        "use_cpu": True,
        "report_to": "none",
    }


def test_the_key_is_read_from_a_dict_without_changing_it(arguments, monkeypatch):
    from llamafactory.hparams import get_infer_args, get_train_args

    monkeypatch.setenv("TRAINFEED_VIDEO_TIMEOUT", "7")
    monkeypatch.setenv("TRAINFEED_VIDEO_SAMPLING", "exact")
    get_infer_args({"model_name_or_path": "m", "trainfeed": True})
    assert Session.current().settings.video_timeout == 7
    get_train_args(config := {**arguments, "trainfeed": {"video_sampling": "fast"}})
    assert "trainfeed" in config
    assert (Session.current().settings.video_sampling, Session.current().settings.video_timeout) == ("fast", 7)
    get_train_args({**arguments, "trainfeed": False})
    assert not Session.find()


@pytest.mark.parametrize("flag", [["--trainfeed"], ["--trainfeed", "true"], ['--trainfeed={"timing": true}']])
def test_the_key_is_read_from_flags(arguments, flag):
    from llamafactory.hparams import get_train_args

    get_train_args([*flag, *(word for name, value in arguments.items() for word in (f"--{name}", str(value)))])
    assert Session.find()


@pytest.mark.parametrize(
    ("value", "message"),
    [({"video_sampeling": "fast"}, "Did you mean video_sampling"), ("maybe", "true, false or a mapping")],
)
def test_a_wrong_setting_stops_the_run_at_once(arguments, value, message):
    from llamafactory.hparams import get_train_args

    with pytest.raises(SettingsError, match=message):
        get_train_args({**arguments, "trainfeed": value})
