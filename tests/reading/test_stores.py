"""Videos on servers: S3 against a real server, and what HTTP and the Hub add to that."""

import dataclasses
import email.utils
import json
import multiprocessing
import os
import re
import socket
import sys
import time
import traceback
import wave
from contextlib import closing

import fsspec.config
import numpy as np
import pytest
from support import s3 as s3_support
from support.clips import H264, encode, read_barcode
from support.data import barcodes_in, video_rows
from support.fence import REFUSED
from support.servers import Server
from support.sounds import write_sound

from trainfeed import SettingsError, VideoError, probe_video, read_video
from trainfeed.reading import audio_spans, recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.preprocessing.row_map import RECORD, MapRecord, RowMap
from trainfeed.rows.row_ids import ROW
from trainfeed.settings import Settings
from trainfeed.video import open_video
from trainfeed.video.formats import mp4
from trainfeed.video.sources import object_stores, places, remote

pytestmark = pytest.mark.usefixtures("fence")

FRAMES = np.array([3, 120, 240])
ON_THE_HUB = "hf://datasets/org/set@v1/a.mp4"
SIGNED = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=hush{0}&X-Amz-Date={0}&X-Amz-Signature=hush{0}"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Return two videos of one size in bytes, with the same frame times, whose barcodes start at 0 and at 200."""
    folder, options = tmp_path_factory.mktemp("twins"), f"-vf noise=alls=8:allf=t {H264} -g 10 -preset ultrafast"
    videos = [encode(folder / f"{at}.mp4", options, range(at, at + 250)).read_bytes() for at in (0, 200)]
    size = max(map(len, videos)) + 8
    return [video + (size - len(video)).to_bytes(4, "big") + b"free" + bytes(size - len(video) - 8) for video in videos]


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_BYTES", 0)
    monkeypatch.setattr(remote, "MIN_FETCH_BYTES", 16_000)
    monkeypatch.setattr(mp4, "MIN_FILE_BYTES", 0)
    open_video.forget_indexes()


def open_reader(**settings):
    return ReadingSession(Settings.load(settings, {})).open().reader


def codes(pixels):
    return [read_barcode(frame) for frame in pixels]


def read(reader, video):
    """Return the barcodes, and whether they came from the frame cache."""
    with recording.record() as record, reader.open(video) as opened_video:
        return codes(opened_video.frames(FRAMES)), record.reads[0].cache_hit


def refusal(video):
    with pytest.raises(VideoError) as caught:
        probe_video(video)
    return caught.value


@pytest.mark.contract
def test_the_fence_keeps_these_tests_to_their_own_servers(web, fence):
    fence.ports.clear()
    for host in ("127.0.0.1", "localhost"):
        assert REFUSED in str(refusal(f"http://{host}:{web.server_port}/a.mp4"))
    assert set(fence.refused) == {web.server_address, "localhost"} and not web.requests
    fence.refused.clear()


def test_s3_gives_the_files_frames_from_a_part_of_its_bytes(s3, twins):
    url = s3.put("a%20b.mp4", twins[0]).replace("%20", " ")
    clip = read_video(url, indices=FRAMES, threads=2)
    np.testing.assert_array_equal(clip.data, read_video(twins[0], indices=FRAMES).data)
    assert s3.sent_bytes < len(twins[0]) / 2
    assert codes(read_video(f"{url}#t=2,3", num_frames=2, sampling="fast").data)[0] == 50


def test_a_folder_of_frames_in_s3(s3, twins, tmp_path):
    from PIL import Image

    for number, frame in zip((1, 2, 10), read_video(twins[0], indices=FRAMES).data, strict=True):
        Image.fromarray(frame).save(tmp_path / "frame.png")
        s3.put(f"frames/{number}.png", (tmp_path / "frame.png").read_bytes())
    for name in ("s3://videos/frames#fps=4", "s3://videos/frames/#fps=4"):
        clip = read_video(name)
        assert (codes(clip.data), clip.timestamps) == ([3, 120, 240], [0, 0.25, 0.5])


def test_cut_connections_and_503s_do_no_harm(s3, twins):
    url = s3.put("faults.mp4", twins[0])
    s3.fault = lambda number, _: {0: 503, 2: "cut", 4: 503, 7: "cut"}.get(number)
    assert codes(read_video(url, indices=FRAMES).data) == [3, 120, 240]
    assert s3.requests > 8


def test_an_outage_is_a_transient_error_that_a_run_waits_out(s3, twins, capsys):
    url = s3.put("outage.mp4", twins[0])
    # A status that the client does not try again, so that the fault reaches us at once.
    s3.fault = lambda number, _: 507 if number >= 2 else None
    assert refusal(url).fault == "passing"
    s3.requests, s3.fault = 0, lambda number, _: 507 if number in (0, 3) else None
    assert read(open_reader(), url)[0] == [3, 120, 240]
    assert "is back after" in capsys.readouterr().err


def test_what_waiting_cannot_fix_is_reported_at_once(s3):
    assert refusal("s3://videos/nothing.mp4").fault == refusal("s3://no-bucket/a.mp4").fault == "absent"
    assert refusal(s3.put("empty.mp4", b"")).fault == "file"
    assert "versionId" in str(refusal("s3://videos/a.mp4?versionId=1"))
    error = refusal("s3://key:hu/sh@videos/a.mp4")
    assert (error.source, error.fault) == ("s3://videos/a.mp4", "file")
    s3.fault = lambda *_: 403
    assert refusal("s3://videos/a.mp4").fault == "file"


@pytest.mark.parametrize("server_checks", [True, False], ids=["as s3fs", "as other clients"])
def test_an_object_that_changes_at_any_moment_is_never_mixed(s3, twins, tmp_path, server_checks, monkeypatch):
    if not server_checks:
        stock = object_stores.StoreObject._opened
        monkeypatch.setattr(object_stores.StoreObject, "_opened", lambda self: (f := stock(self), f.req_kw.clear())[0])
    url = s3.put("changing.mp4", twins[0])
    read(open_reader(), url)
    total, seen = s3.requests, set()
    for moment in (1, total // 2, total - 2):

        def change(number, _, moment=moment):
            if number == moment:
                s3.put("changing.mp4", twins[1])

        s3.put("changing.mp4", twins[0])
        open_video.forget_indexes()
        s3.requests, s3.fault = 0, change
        reader = open_reader(video_cache_dir=tmp_path / str(moment))
        seen.add(tuple(read(reader, url)[0]))
        s3.reset()
        s3.put("changing.mp4", twins[0])
        assert read(reader, url)[0] == [3, 120, 240]
    assert seen == {(203, 320, 440)}


def test_the_frame_cache_serves_s3_until_the_object_changes(s3, twins, tmp_path):
    reader, url = open_reader(video_cache_dir=tmp_path), s3.put("cached.mp4", twins[0])
    assert read(reader, url) == ([3, 120, 240], False)
    s3.reset()
    open_video.forget_indexes()
    assert read(reader, url) == ([3, 120, 240], True)
    assert (s3.requests, s3.gets) == (1, 0)
    s3.put("cached.mp4", twins[1])
    assert read(reader, url) == ([203, 320, 440], False)


def _read_in_a_fork(urls, results):
    results.put([codes(read_video(url, indices=FRAMES, timeout=60).data) for url in urls])


@pytest.mark.stacks("newest")  # its fsspec is a year younger
def test_a_fork_reads_beside_its_parent(s3, twins):
    urls = [s3.put("fork.mp4", twins[0]), f"{s3.url}/videos/fork.mp4?Signature=x"]
    s3.ask("PUT", "/videos/fork.mp4?acl", headers={"x-amz-acl": "public-read"})
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    _read_in_a_fork(urls, results)
    child = context.Process(target=_read_in_a_fork, args=(urls, results))
    assert results.get(timeout=60) == [[3, 120, 240]] * 2
    child.start()
    assert [codes(read_video(url, indices=FRAMES).data) for url in urls] == [[3, 120, 240]] * 2
    child.join(120)
    assert child.exitcode == 0


def test_a_missing_package_is_named(monkeypatch):
    object_stores._filesystem.cache_clear()
    for scheme, package in (("s3", "s3fs"), ("gs", "gcsfs"), ("oss", "ossfs"), ("hf", "huggingface_hub")):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(SettingsError, match=rf'needs {package}.*pip install "trainfeed\[{scheme}\]"'):
            probe_video(f"{scheme}://bucket/a.mp4")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("mark", ["etag", "time"])
def test_a_url_that_is_signed_again_hits_the_cache_and_another_video_does_not(web, twins, tmp_path, mark, ranges):
    if mark == "time":
        web.headers_of = lambda data: {"Last-Modified": email.utils.formatdate(twins.index(data), usegmt=True)}
    web.files["/a"], web.ranges, reader = twins[0], ranges, open_reader(video_cache_dir=tmp_path)
    assert read(reader, f"{web.url}/a?id=1&{SIGNED.format(1)}") == ([3, 120, 240], False)
    assert read(reader, f"{web.url}/a?{SIGNED.format(2)}&id=1") == ([3, 120, 240], True)
    assert read(reader, f"{web.url}/a?id=2&{SIGNED.format(2)}") == ([3, 120, 240], False)
    web.files["/a"] = twins[1]
    assert read(reader, f"{web.url}/a?id=1&{SIGNED.format(1)}") == ([203, 320, 440], False)
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_url_whose_changes_cannot_be_detected_is_not_cached(web, twins, tmp_path, monkeypatch):
    now = email.utils.formatdate(time.time(), usegmt=True)
    monkeypatch.setattr(web.RequestHandlerClass, "date_time_string", lambda _: now)
    reader = open_reader(video_cache_dir=tmp_path)
    for headers in ({}, {"Last-Modified": now}):
        web.headers_of = lambda _, headers=headers: headers
        for web.files["/a"], first in zip(twins, (3, 203), strict=True):
            assert read(reader, f"{web.url}/a") == ([first, first + 117, first + 237], False)


@pytest.fixture
def refusing(fence):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        fence.ports.add(bound.getsockname()[1])
        yield bound


def test_no_error_and_no_message_holds_a_secret(web, refusing, twins, capsys):
    web.files.update({"/bad": b"no video", "/cut": twins[0], "/list": b"#EXTM3U\nnothing.ts\n"})
    web.cut = lambda _: 2000
    roots = [web.url.replace("//", "//user:hush@"), f"http://127.0.0.1:{refusing.getsockname()[1]}"]
    paths = ["/status/403", "/status/503", "/nothing", "/bad", "/cut", "/list"]
    reader = open_reader(video_timeout=0.4)
    for root, path in [*((roots[0], path) for path in paths), (roots[1], "/a")]:
        url = f"{root}{path}?{SIGNED.format(1)}&token=hush#t=1,2"
        with pytest.raises(VideoError) as caught:
            reader.open(url) if path in ("/status/503", "/bad") else probe_video(url)
        reported = "".join(traceback.format_exception(caught.value)) + caught.value.source + capsys.readouterr().err
        assert "hush" not in reported and path in caught.value.source and caught.value.source.endswith("#t=1,2"), (
            reported
        )


@pytest.mark.parametrize(
    ("query", "is_signing"),
    [
        ("AWSAccessKeyId=a&Signature=b&Expires=1", True),
        ("x-oss-signature=a&x-oss-credential=b&x-oss-date=1&x-oss-expires=1&x-oss-signature-version=4", True),
        ("X-Goog-Signature=a&X-Goog-Date=1", True),
        ("sv=1&se=2&sp=r&sr=b&sig=a", True),
        ("Policy=a&Key-Pair-Id=b&Signature=c", True),
        ("st=5&se=9", False),
        ("x-oss-process=video/convert", False),
        ("versionId=3", False),
        ("token=a", False),
    ],
)
def test_only_what_signs_a_url_is_left_out_of_its_key(query, is_signing):
    url = "https://host:8080/a@b.mp4"
    assert (places.stable_name(f"{url}?{query}") == url) == is_signing
    assert places.shown(f"{url}?{query}").startswith(f"{url}?...")
    assert places.without_secrets(f"no {url}?{query} here? a=b") == f"no {url}?... here? a=b"


@pytest.fixture
def hub(web, monkeypatch):
    """`constants.ENDPOINT` stays: `hf_hub_url` swaps in our endpoint only where its template starts with that."""
    from huggingface_hub import constants, hf_hub_url, utils

    def forget_clients():
        object_stores._filesystem.cache_clear()
        if hasattr(utils, "reset_sessions"):  # before 1.0, a session stays as online or offline as it was made
            utils.reset_sessions()

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # or it asks the Hub for a list of user agents
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": "dummy"})
    forget_clients()
    try:
        client = object_stores._filesystem("hf", os.getpid())
        assert client.endpoint == client._api.endpoint == web.url
        assert hf_hub_url("org/set", "a.mp4", endpoint=web.url).startswith(f"{web.url}/")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
    finally:
        forget_clients()


@pytest.mark.contract
def test_the_hub_is_read_by_ranges_with_the_users_token(hub, web, twins):
    web.files["/api/datasets/org/set/revision/v1"] = json.dumps({"id": "org/set"}).encode()
    web.files["/datasets/org/set/resolve/v1/clips/a.mp4"] = twins[0]
    assert codes(read_video("hf://datasets/org/set@v1/clips/a.mp4", indices=FRAMES).data) == [3, 120, 240]
    assert refusal("hf://datasets/org/set@v1/clips/b.mp4").fault == "absent"
    assert web.authorizations == {"Bearer dummy"} and web.sent_bytes < len(twins[0]) / 2


@pytest.fixture
def storage(hub, web, fence, twins):
    """The Hub sends each request for a large file on to its storage, with a signature."""
    with closing(Server()) as server:
        fence.ports.add(server.server_port)
        server.files["/blob"], server.headers_of = twins[0], web.headers_of
        web.files["/api/datasets/org/set/revision/v1"] = json.dumps({"id": "org/set"}).encode()
        web.redirect = lambda path: path.endswith(".mp4") and f"{server.url}/blob?{SIGNED.format(web.requests)}"
        yield server


def resolves(web):
    return sum("/resolve/" in path for _, path in web.asked)


@pytest.mark.contract
def test_the_hub_is_asked_once_where_a_file_is(web, storage):
    assert codes(read_video(ON_THE_HUB, indices=FRAMES, threads=2).data) == [3, 120, 240]
    assert resolves(web) == 1 and storage.requests > 4
    assert storage.authorizations == {None}
    assert codes(read_video(f"{ON_THE_HUB}#t=2,6", indices=[0]).data) == [50]
    assert resolves(web) == 2
    read_video(f"{web.url}/datasets/org/set/resolve/v1/a.mp4", indices=FRAMES)  # any server's redirect is kept
    assert resolves(web) == 3

    expiry = storage.requests + 2
    storage.refuse = lambda number: 403 if number == expiry else None
    assert codes(read_video(ON_THE_HUB, indices=FRAMES, threads=1).data) == [3, 120, 240]
    assert resolves(web) == 5


class Counting(RowMap):
    def transform(self, row, row_id):
        with ReadingSession.current().reader.open(row["video"]) as video:
            return [{"frames": len(video.index)}]


def test_a_map_asks_the_hub_once_for_each_file(web, storage):
    counting = Counting(open_reader().session, None)
    mapped = counting({"video": [ON_THE_HUB], ROW: [0]})
    assert (mapped["frames"], resolves(web)) == ([250], 1)
    earlier = dataclasses.replace(MapRecord.from_json(mapped[RECORD][0]), session="an earlier one")
    assert not counting.is_stale(earlier)
    storage.files["/blob"] += b"\0"
    assert counting.is_stale(earlier)


def test_the_hubs_rate_limit_is_waited_out_beyond_the_timeout(web, storage, capsys):
    probe_video(ON_THE_HUB)
    web.asked.clear()
    web.refusal_headers = {"RateLimit": '"api";r=7;t=200, "resolvers";r=0;t=3'}
    web.refuse = lambda _: 429 if len(web.asked) == 0 else None
    assert read(open_reader(video_timeout=2.5), ON_THE_HUB)[0] == [3, 120, 240]
    (refused, _), (served, _) = web.asked
    assert served - refused >= 3
    assert "hf://datasets asks for no requests for 3.0 s" in capsys.readouterr().err


@pytest.mark.slow
def test_a_rate_limit_on_sound_is_waited_out_beyond_the_timeout(web, tmp_path):
    write_sound(tmp_path / "a.wav", 0, 0, 3)
    web.files["/a.wav"] = (tmp_path / "a.wav").read_bytes()
    web.refuse, web.refusal_headers = lambda number: 429 if number == 0 else None, {"Retry-After": "3"}
    with wave.open(audio_spans.or_itself(open_reader(video_timeout=2.5), f"{web.url}/a.wav#t=1,2")) as sound:
        assert sound.getnframes() == sound.getframerate()
    assert web.asked[1][0] - web.asked[0][0] >= 3


@pytest.mark.parametrize(("status", "form"), [(429, "seconds"), (503, "date")])
def test_any_server_gets_the_wait_that_it_asks_for(web, twins, monkeypatch, status, form):
    monkeypatch.setattr(web.RequestHandlerClass, "date_time_string", lambda _: email.utils.formatdate(0, usegmt=True))
    web.files["/a"], web.refuse = twins[0], lambda number: status if number == 2 else None
    web.refusal_headers = {"Retry-After": "1" if form == "seconds" else email.utils.formatdate(1, usegmt=True)}
    assert codes(read_video(f"{web.url}/a", indices=FRAMES, threads=1).data) == [3, 120, 240]
    assert web.asked[3][0] - web.asked[2][0] >= 1


def test_a_wait_beyond_the_timeout_is_named_and_holds_for_the_servers_other_files(web, monkeypatch):
    monkeypatch.setattr(remote, "_not_before", {}, raising=False)  # a later test's server may get this port
    web.refuse, web.refusal_headers = lambda _: 429, {"Retry-After": "300"}
    for name in ("a", "b"):
        error = refusal(f"{web.url}/{name}")
        assert error.fault == "passing" and re.search(r"its server asks for a wait of \d{3} s", str(error))
    assert web.requests == 1


@pytest.mark.parametrize("header", ["soon", "-5", "Thu, 01 Jan 99999999999 00:00:00 GMT", ""])
def test_a_wait_that_makes_no_sense_is_ignored(web, twins, header):
    web.files["/a"], web.refuse = twins[0], lambda number: 429 if number == 0 else None
    web.refusal_headers = {"Retry-After": header, "RateLimit": header}
    assert probe_video(f"{web.url}/a").num_frames == 250


def test_a_cached_map_can_tell_that_an_object_has_changed(s3, twins):
    url = s3.put("mapped.mp4", twins[0])
    before = recording.sizes_of(url)
    assert recording.sizes_of(f"{url}#t=1,2") == before
    s3.put("mapped.mp4", twins[1])
    assert recording.sizes_of(url) != before


@pytest.mark.slow
def test_a_run_from_a_bucket_keeps_its_secrets_and_follows_a_change(lab, s3, web, fence, twins, clip):
    s3.put("set/a.mp4", twins[0])
    web.files["/b.mp4"] = twins[1]
    signed = [f"{web.url}/{name}?{SIGNED.format(1)}" for name in ("b.mp4", "gone.mp4")]
    rows = lab.rows_file(video_rows("a.mp4", *signed, "late.mp4"))
    lab.probe(s3_support.find_the_client)
    options = {
        "plugin": {"max_bad_rows": 2, "video_cache_dir": str(lab.folder / "frames")},
        "env": {**s3.variables_for_a_run(fence), "ROOT_IMAGE_DIR": "s3://videos/set"},
        "lf": {"media_dir": "s3://videos/set", "overwrite_cache": False, "video_maxlen": 8},
        "swift": {"lazy_tokenize": False, "load_from_cache_file": True},
    }
    s3.ask("DELETE", "/videos/set/late.mp4")
    assert "2 videos decoded" in lab.trainfeed("prepare", rows, **options).log
    s3.put("set/late.mp4", clip.read_bytes())
    run = lab.train(rows, **options)
    assert {row: barcodes_in(batch)[0][0] for row, batch in run.by_row().items()} == {0: 0, 1: 200, 3: 0}
    assert "Mapping it again" in run.log
    assert sorted(line["cache_hit"] for line in run.lines("videos")) == [False, True, True]
    assert run.ledger("row", "video", "fault") == [(3, f"{web.url}/gone.mp4?...", "absent")]
    for text in (run.log, *(path.read_text() for path in (run.output / "trainfeed").glob("*.*"))):
        assert "hush" not in text and s3_support.SECRET not in text and REFUSED not in text
