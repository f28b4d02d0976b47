"""`swift deploy` answers about a video as the model was trained, and its clients reach no more than in stock."""

import base64
import contextlib
import json
import re

import pytest
from support import archives
from support.clips import encode, ffmpeg
from support.data import barcodes_in
from support.fence import REFUSED
from support.frames import save_frames
from support.lab import IS_SWIFT_3, PLUGIN, free_port, once_per_framework
from support.servers import Server
from support.swift_inference import UNSET, deploy, model_with_record

from trainfeed.rows.video_names import frames_as_text
from trainfeed.video.sources import arrow_refs

pytestmark = pytest.mark.swift
LIMITS = {"FPS": 2, "FPS_MAX_FRAMES": 4, "VIDEO_MIN_TOKEN_NUM": 4}
WHOLE, SEGMENT = [0, 13, 26, 39], [10, 16, 23, 29]


def chat(content="<video>q", **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}
    return "/v1/chat/completions", body


def raw(**fields):
    """Return a request for the route that checks no types."""
    request = {"messages": [{"role": "user", "content": "<video>q"}], **fields}
    return "/infer/", {"infer_requests": [request], "request_config": {"max_tokens": 2}}


def frames_of(answer):
    status, text, prompts = answer
    assert status == 200, text
    assert json.loads(text)["usage"]["completion_tokens"] > 0
    return barcodes_in(prompts[0])[0]


def make_files(lab, web):
    """Return a video in the folder that clients may use, and the names of all that they must not reach."""
    public, private = lab.folder / "public", lab.folder / "private"
    frames = save_frames(private / "frames", range(300, 304))
    save_frames(public / "frames", range(300, 304))
    clip, secret = (
        encode(folder / "a.mp4", indices=range(first, first + 40), fps=10, size=(192, 128))
        for folder, first in ((public, 0), (private, 100))
    )
    (public / "link.mp4").symlink_to(secret)
    archives.pack(public / "all.zip", {"member.mp4": secret, "member.png": frames / "300.png"})
    web.files["/videos/a.mp4"], size = secret.read_bytes(), secret.stat().st_size
    # ms-swift checks no name that could be base64.
    like_base64 = "private/frames" + "/" * 2
    assert base64.b64decode(like_base64, validate=True)
    names = {
        "folder": str(public / "frames"),
        "folder with a rate": f"{public / 'frames'}#fps=2",
        "folder like base64": like_base64,
        "folder under ROOT_IMAGE_DIR": "frames//",
        "archive member": "member.mp4",
        "archive member by its place": str(public / "member.mp4"),
        "store": "s3://videos/a.mp4",
        "segment in a store": " s3://videos/a.mp4#t=0,1",
        "reference": arrow_refs.to_file(str(secret), size, 0, size, "a.mp4"),
        "frames as text": frames_as_text([str(frames / "300.png")] * 2),
    }
    if not IS_SWIFT_3:  # which reads any file, and any web address
        names.update({"file": str(secret), "segment": f"{secret}#t=0,1", "link": f"{public / 'link.mp4'}#t=0,1"})
        names.update({"address": f"{web.url}/videos/a.mp4", "segment at an address": f"{web.url}/videos/a.mp4#t=0,1"})
    return clip, names


def serve(lab, plugin):
    with contextlib.closing(Server()) as web:
        clip, names = make_files(lab, web)
        forbidden = {name: chat(videos=[video]) for name, video in names.items()}
        forbidden["image in an archive"] = chat("<image>q", images=["member.png"])
        if not IS_SWIFT_3:
            forbidden["second key"] = raw(videos=[{"url": str(clip), "path": names["store"]}])
            for name in ("folder", "store", "reference"):
                forbidden[f"{name} in the options"] = chat(
                    videos=[str(clip)], chat_template_kwargs={"video": names[name]}
                )
        inline = {"type": "video", "video": f"data:video/mp4;base64,{base64.b64encode(clip.read_bytes()).decode()}"}
        allowed = {"path": chat(videos=[str(clip)]), "inline": chat([inline, {"type": "text", "text": "q"}])}
        allowed["part"] = chat(videos=[f"{clip}#t=1,3"])
        model = model_with_record(lab, LIMITS, video_archives=str(clip.with_name("all.zip")))
        env = {
            "SWIFT_MEDIA_ALLOWED_DIRS": str(clip.parent),
            "ROOT_IMAGE_DIR": str(clip.parent),
            **(UNSET if plugin else {}),
        }
        model.update({"custom_register_path": PLUGIN} if plugin else {})
        run, answers = deploy(lab, {**forbidden, **allowed}, web, free_port(), env, **model)
        reached = [name for name in forbidden if answers[name][0] < 400 or answers[name][2]]
        return run, answers, reached + [path for _, path in web.asked]


@once_per_framework
def served(lab):
    return serve(lab, plugin=True)


@pytest.mark.stacks("old")
def test_a_request_gets_the_frames_of_training(served):
    run, answers, _ = served
    assert "Video is read as in training" in run.log
    assert [frames_of(answers[name]) for name in ("path", "inline", "part")] == [WHOLE, WHOLE, SEGMENT]


@pytest.mark.stacks("old")
def test_a_request_reaches_nothing_that_stock_refuses(served):
    run, _, reached = served
    assert reached == []
    assert REFUSED not in run.log


@pytest.mark.slow
@pytest.mark.skipif(IS_SWIFT_3, reason="its server stops answering after the first bad request")
def test_stock_refuses_those_requests_too(lab):
    _, answers, reached = serve(lab, plugin=False)
    assert (answers["path"][0], reached) == (200, [])


@pytest.mark.slow
@pytest.mark.skipif(IS_SWIFT_3, reason="its server leaves an address to the reader")
def test_an_address_that_is_allowed_keeps_its_segment_and_leads_to_no_other(lab):
    with contextlib.closing(Server()) as web:
        clip, _ = make_files(lab, web)
        ffmpeg("-i", clip, "-c copy -f hls -hls_list_size 0", playlist := lab.folder / "list.m3u8")
        web.files.update({f"/{file.name}": file.read_bytes() for file in [clip, *lab.folder.glob("*.ts")]})
        web.files["/list.m3u8"] = re.sub(r"(?m)^(?=list)", f"{web.url}/", playlist.read_text()).encode()
        requests = {name: chat(videos=[f"{web.url}/{name}"]) for name in ("a.mp4#t=1,3", "list.m3u8")}
        model = {**model_with_record(lab, LIMITS), "custom_register_path": PLUGIN}
        _, answers = deploy(lab, requests, web, free_port(), {**UNSET, "SWIFT_ALLOW_INTERNAL_URL": "1"}, **model)
        assert frames_of(answers["a.mp4#t=1,3"]) == SEGMENT
        assert answers["list.m3u8"][0] == 400
        assert [path for _, path in web.asked] == ["/a.mp4", "/list.m3u8"]
