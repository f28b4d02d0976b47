"""`llamafactory-cli api` answers about a video, and lets a request reach no more than in stock."""

import base64
import json
import shutil
from contextlib import closing

import pytest
import requests
from support import fence
from support.archives import pack
from support.clips import encode
from support.families import FAMILIES
from support.lab import free_port
from support.readback import Patch
from support.servers import Server

from llamafactory_ext import inference
from trainfeed.errors import VideoError
from trainfeed.inference.limits import LLAMAFACTORY
from trainfeed.inference.record import VideoRecord
from trainfeed.settings import Settings
from trainfeed.video.sources import arrow_refs

pytestmark = pytest.mark.llamafactory
PUBLIC, PRIVATE = range(60), range(100, 120)  # barcodes


def ask_once_it_listens(note):
    """Send each video of `videos.json` to the server from a thread of its own process, and then stop the server."""
    import json
    import os
    import threading

    import pytest
    import requests
    import uvicorn
    from support import fence, readback

    readback.install(note)
    port, startup = int(os.environ["API_PORT"]), uvicorn.Server.startup
    fence.Fence(pytest.MonkeyPatch(), port, int(os.environ["OTHER_PORT"]))

    def ask(server):
        try:
            with open("videos.json") as file:
                videos = json.load(file)
            for name, url in videos.items():
                content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "q"}]
                body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
                answer = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=60)
                note({"name": name, "status": answer.status_code, "text": answer.text})
        finally:
            server.should_exit = True

    async def start_and_ask(server, **kwargs):
        await startup(server, **kwargs)
        threading.Thread(target=ask, args=(server,), daemon=True).start()

    uvicorn.Server.startup = start_and_ask


def serve(lab, kind, model, other, **config):
    environment = {"API_HOST": "127.0.0.1", "API_PORT": free_port(), "API_VERBOSE": "0", "NO_PROXY": "*"}
    environment.update(SAFE_MEDIA_PATH=str(lab.folder), OTHER_PORT=str(other.server_port), AWS_ENDPOINT_URL=other.url)
    environment.update(AWS_EC2_METADATA_DISABLED="true")
    config.update(model_name_or_path=str(model), template=FAMILIES[kind].lf_template, infer_dtype="float32")
    run = lab.run(["llamafactory-cli", "api", lab.write(config)], env=environment)
    assert fence.REFUSED not in run.log
    return run, {note["name"]: note for note in run.notes if "status" in note}


def uploaded(data):
    return f"data:video/mp4;base64,{base64.b64encode(data).decode()}"


def test_the_server_answers_and_reaches_no_more_than_stock(lab, tmp_path_factory):
    outside = tmp_path_factory.mktemp("x")
    public = encode(lab.folder / "public.mp4", indices=PUBLIC, fps=10, size=(112, 84))
    private = encode(outside / "p.mp4", indices=PRIVATE, fps=10, size=(112, 84))
    archive = pack(outside / "a.zip", {"member.mp4": private})
    (lab.folder / "link.mp4").symlink_to(private)
    size = private.stat().st_size
    reference = arrow_refs.to_file(str(private), size, 0, size, "v.mp4")
    # Files of the allowed folder, whose names the reader could take for a private file.
    look_alikes = [reference.replace("/", "%2F").replace("v.mp4", "w.mp4"), "link.mp4#t=0,1"]
    for name in look_alikes:
        shutil.copy(public, lab.folder / name)
    model = shutil.copytree(lab.model("qwen3vl", False), outside / "model")
    settings = Settings.load({"video_archives": archive, "fit_videos": True}, {})
    VideoRecord.of_run(settings, LLAMAFACTORY, {"video_fps": 4, "cutoff_len": 150}).write(model)

    with closing(Server()) as other:
        other.files = dict.fromkeys(["/p.mp4", "/bucket/p.mp4"], private.read_bytes())
        allowed = {"file": str(public), "upload": uploaded(public.read_bytes())}
        refused = {
            "private file": str(private),
            "private segment": f"{private}#t=0,1",
            "way out in a fragment": f"{private}#t=0,1/../../{lab.folder.name}/public.mp4",
            "link": str(lab.folder / "link.mp4"),
            "link's segment": f"{lab.folder}/link.mp4#t=0,2",
            "file URL": f"file://{private}",
            "folder": f"{outside}#fps=2",
            "archive": str(archive),
            "member": "member.mp4",
            "member in place": str(outside / "member.mp4"),
            "reference": reference,
            "fit mark": f"trainfeed-fit:2x64x64:{private}",
            "list of frames": f'trainfeed-frames:["{private}"]',
            "object store": "s3://bucket/p.mp4",
            "address": f"{other.url}/p.mp4",
            "address's segment": f"{other.url}/p.mp4#t=0,1",
        }
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{other.url}/p.mp4\n#EXT-X-ENDLIST\n"
        lists = {"playlist": playlist, "concat list": f"ffconcat version 1.0\nfile '{private}'\n"}
        lists = {name: uploaded(text.encode()) for name, text in lists.items()}
        lab.probe(ask_once_it_listens)
        videos = {**allowed, **refused, **lists, **{name: name for name in look_alikes}}
        (lab.folder / "videos.json").write_text(json.dumps(videos))
        run, ours = serve(lab, "qwen3vl", model, other, trainfeed=True)
        assert other.requests == 0
        (lab.folder / "videos.json").write_text(json.dumps({**allowed, **refused}))
        _, stock = serve(lab, "qwen3vl", model, other)

    assert {name: ours[name] for name in refused} == {name: stock[name] for name in refused}
    assert {ours[name]["status"] for name in [*refused, *lists]} == {400}
    assert "Cannot read video" in ours["playlist"]["text"]
    assert {stock[name]["status"] for name in allowed} == {500}  # it cannot give Qwen3-VL a video
    for name in [*allowed, *look_alikes]:
        usage = json.loads(ours[name]["text"])["usage"]
        assert 110 < usage["prompt_tokens"] <= 150 and usage["completion_tokens"] == 1  # fitted, as in training
    patches = [token for note in run.notes for token in note.get("tokens", [[]])[0] if type(token) is Patch]
    assert {PUBLIC[0], PUBLIC[-1]} <= {frame for patch in patches for frame in patch.frames} <= set(PUBLIC)
    assert "Video is read as in training." in run.log and "video_archives" not in run.log


def test_a_download_can_be_read_twice_and_has_a_limit(monkeypatch):
    with closing(Server()) as server:
        server.files["/a.mp4"] = b"0123456789"
        assert inference._kept(False, requests.get(f"{server.url}/a.mp4", stream=True).raw).getvalue() == b"0123456789"
        monkeypatch.setattr(inference, "_MAX_STREAM_BYTES", 9)
        with pytest.raises(VideoError, match="larger than"):
            inference._kept(False, requests.get(f"{server.url}/a.mp4", stream=True).raw)
