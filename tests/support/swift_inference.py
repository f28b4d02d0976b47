"""Runs `swift infer`, `swift export` and `swift deploy` through their stock entry points."""

import json
import shutil

from support.families import FAMILIES
from support.lab import IS_SWIFT_3
from support.run import json_lines
from trainfeed.inference.record import VideoRecord
from trainfeed.settings import Settings

# The lab sets these for every run. Empty, they count as not set, so only the record can bring them back.
UNSET = {"VIDEO_MIN_TOKEN_NUM": "", "FPS_MAX_FRAMES": ""}


def flags(**arguments):
    lists = {name: value if isinstance(value, list) else [value] for name, value in arguments.items()}
    return [str(part) for name, values in lists.items() for part in (f"--{name}", *values)]


def model_with_record(lab, limits, **settings):
    """Return the flags for a copy of the tiny Qwen3-VL that has this record, or none if `limits` is None."""
    folder = shutil.copytree(lab.model("qwen3vl", True), lab.folder / "model")
    if limits is not None:
        record = VideoRecord.of_run(Settings.load(settings, {}), "ms-swift", {})
        record.limits.update(limits)
        record.write(folder)
    return {"model": folder, "torch_dtype": "float32", **FAMILIES["qwen3vl"].arguments("swift")}


def infer(lab, files, env=None, ok=True, ranks=1, **arguments):
    """Return the run, and its results."""
    results = lab.folder / f"results{len(list(lab.folder.glob('results*')))}.jsonl"
    data = {"val_dataset": files} if files else {}
    command = ["swift", "infer", *flags(**{**data, "result_path": results, "max_new_tokens": 2, **arguments})]
    run = lab.run([*command, "--temperature", "0"], ranks=ranks, env=env, ok=ok, name="infer")
    return run, json_lines(results) if results.exists() else []


def merge_and_move(lab, adapter):
    """Return a merged model in a new folder. The adapter, and the folder that it was merged in, are gone."""
    lab.run(["swift", "export", *flags(adapters=adapter, merge_lora=True)], name="export")
    moved = shutil.move(f"{adapter}-merged", lab.folder / "moved")
    shutil.rmtree(adapter.parent)
    return moved


def note_prompts(note):
    """For `Lab.probe`. Notes each batch of prompts on its way into `generate`."""
    import functools

    from transformers import GenerationMixin

    from support.spy import tensors

    stock = GenerationMixin.generate

    @functools.wraps(stock)
    def generate(model, *args, **kwargs):
        note(tensors(kwargs))
        return stock(model, *args, **kwargs)

    GenerationMixin.generate = generate


def ask_this_server(note):
    """For `Lab.probe`. Sends each request to the port on which this very process listens, and then ends it."""
    import json
    import os
    import sys
    import threading
    import time

    import psutil
    import pytest
    import requests

    from support.fence import Fence
    from support.s3 import SIDE
    from support.swift_inference import note_prompts

    def ask():
        while not (own := [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]):
            time.sleep(0.05)
        port, client = own[0].laddr.port, requests.Session()
        client.trust_env = False
        Fence(pytest.MonkeyPatch(), port, int(os.environ["FENCE_PORTS"]))
        with open(os.environ["REQUESTS"]) as file:
            for name, (route, body) in json.load(file).items():
                prompts.clear()
                answer = client.post(f"http://127.0.0.1:{port}{route}", json=body, headers={"Connection": "close"})
                note((name, answer.status_code, answer.text, list(prompts)))
        os._exit(0)

    prompts = []
    sys.path.append(str(SIDE))  # the S3 client, so that only the guard stands between a request and the store
    note_prompts(prompts.append)
    threading.Thread(target=ask, daemon=True).start()


def deploy(lab, requests, web, port, env, **arguments):
    """Return each request's status, text and prompts, by name. `web` is the only other server that it can reach."""
    (file := lab.folder / "requests.json").write_text(json.dumps(requests))
    store = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    store.update(AWS_ENDPOINT_URL=web.url, FSSPEC_S3=json.dumps({"endpoint_url": web.url}))
    env = {"REQUESTS": str(file), "FENCE_PORTS": str(web.server_port), "no_proxy": "127.0.0.1", **store, **env}
    lab.probe(ask_this_server)
    backend = "pt" if IS_SWIFT_3 else "transformers"
    server = {"host": "127.0.0.1", "port": port, "served_model_name": "m", "infer_backend": backend}
    run = lab.run(["swift", "deploy", *flags(**server, **arguments)], env=env, name="deploy")
    return run, {name: rest for name, *rest in run.notes}
