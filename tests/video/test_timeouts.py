"""Tests timeouts. Without one, each of these reads would hang until the test runner's own time limit."""

import functools
import http.server
import os
import threading

import pytest
import torch

from trainfeed import VideoError, read_video
from trainfeed.runtime.packages import version_of
from trainfeed.video import backends

pytestmark = [pytest.mark.contract, pytest.mark.pyav]

BACKENDS = ["pyav", *(name for name in ("torchcodec", "decord") if version_of(name))]


@pytest.fixture
def server(clip):
    release = threading.Event()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            return release.wait() if "stall" in self.path else super().do_GET()

    served = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=clip.parent))
    threading.Thread(target=served.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{served.server_port}"
    release.set()
    served.shutdown()


def failure(source, backend):
    with pytest.raises(VideoError) as caught:
        read_video(source, num_frames=2, backend=backend, timeout=0.3)
    return str(caught.value)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stalled_server_or_file_times_out_here_and_in_a_loader_worker(server, tmp_path, backend):
    os.mkfifo(pipe := tmp_path / "pipe.mp4")
    sources = [f"{server}/stall.mp4", str(pipe)]
    in_worker = torch.utils.data.DataLoader(
        sources, None, num_workers=1, collate_fn=functools.partial(failure, backend=backend)
    )
    for message in [*in_worker, *(failure(source, backend) for source in sources)]:
        assert "not read within 0.3 s" in message


@pytest.mark.skipif("decord" not in BACKENDS, reason="needs decord")
def test_a_backend_that_never_returns_times_out(clip, clips, monkeypatch):
    assert read_video(clips / "trimmed_decord_hang.mp4", num_frames=16, backend="decord").backend == "pyav"
    release = threading.Event()
    monkeypatch.setattr(backends, "_decord", lambda *_: release.wait() and None)
    assert "not read within 0.3 s" in failure(clip, "decord")
    release.set()


def test_a_missing_url_is_named(server):
    assert "nothing.mp4" in failure(f"{server}/nothing.mp4", "pyav")
