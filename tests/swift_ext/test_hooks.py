"""Compares ms-swift's decode helpers with their stock output, and tests the ways in which a row names a video."""

import base64
import functools
import http.server
import inspect
import threading

import numpy as np
import pytest

from swift_ext import patches
from swift_ext.modules import swift_module
from swift_ext.video import decode_helpers, video_hooks
from trainfeed import Settings, VideoError, read_video
from trainfeed.reading import recording
from trainfeed.runtime.session import Session

pytestmark = pytest.mark.contract
pytest.importorskip("swift")


def switch_on(**settings):
    Session.close_all()
    return patches.SwiftSession(Settings.load(settings)).open()


@pytest.mark.parametrize("name", decode_helpers.HELPERS)
def test_each_helper_gives_stock_frames(clip, name):
    decord = pytest.importorskip("decord")

    def load():
        helper = getattr(swift_module("vision"), name)
        return helper(str(clip), *[6] * ("max_num_frames" in inspect.signature(helper).parameters))

    with decord.bridge._BridgeScope("native"):
        stock = load()
    switch_on()
    with recording.record() as record:
        ours = load()
    assert [read.backend for read in record.reads] == ["pyav"]
    assert (type(ours), type(ours[0])) == (type(stock), type(stock[0]))
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(stock))


def test_templates_that_imported_a_helper_by_name_get_ours():
    templates = swift_module("qwen_templates").__name__.rpartition(".")[0]
    internvl = pytest.importorskip(f"{templates}.internvl")
    stock = internvl.load_video_internvl
    switch_on()
    assert internvl.load_video_internvl is swift_module("vision").load_video_internvl is not stock


def test_paths_urls_and_base64_all_work(clip, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=clip.parent)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(clip.parent))
    text, url = base64.b64encode(clip.read_bytes()).decode(), f"http://127.0.0.1:{server.server_port}"
    reader = patches.SwiftSession(Settings()).reader
    assert video_hooks.locate(clip.name) == str(clip)  # a path, so the file is not read whole
    for name in (str(clip), clip.name, f"{url}/{clip.name}", text, f"data:video/mp4;base64,{text}"):
        with reader.open(name) as opened:
            np.testing.assert_array_equal(opened.frames(np.array([9])), read_video(clip, [9]).data)
    for name, cause in (
        ("gone1.mp4", "No such file"),
        (f"{url}/gone.mp4", "404"),
        ("data:video/mp4;base64,AAAAA", "base64"),
    ):
        with pytest.raises(VideoError, match=cause):
            reader.open(name)
    server.shutdown()
