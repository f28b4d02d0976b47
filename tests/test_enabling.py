"""`trainfeed.enable` and TRAINFEED_ENABLE, in programs that know nothing of trainfeed."""

import json
import os
import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest
import yaml
from safetensors.torch import load_file
from support.archives import pack
from support.clips import read_barcode
from support.data import video_rows
from support.decodes import Decodes, package_of_stack
from support.lab import TRANSFORMERS, free_port

import trainfeed
from trainfeed import Settings, SettingsError
from trainfeed.reading import recording
from trainfeed.reading.cache.shared_reads import first_or_after
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime.session import Session

needs_video_utils = pytest.mark.skipif(TRANSFORMERS < (4, 52), reason="transformers has no video_utils")


def barcodes(name):
    from transformers import video_utils

    return [read_barcode(frame) for frame in video_utils.load_video(name, num_frames=2, backend="pyav")[0]]


@needs_video_utils
@pytest.mark.contract
def test_archives_segments_and_the_cache_until_it_is_disabled(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack(tmp_path / "视频 [1].zip", {"inside/a.mp4": clip.read_bytes()})
    before = dict(os.environ)
    trainfeed.enable(video_archives="*.zip", video_cache_dir="cache")
    with recording.record() as book:
        assert barcodes("inside/a.mp4#t=2,4") == barcodes("inside/a.mp4#t=2,4") == [50, 75]
    assert [read.cache_hit for read in book.reads] == [False, True]
    assert not list(tmp_path.glob("cache/**/??/*.lock"))
    monkeypatch.chdir("/")  # a worker finds the same settings from any folder
    assert Settings.load() == Session.fallback.settings
    trainfeed.disable()
    assert dict(os.environ) == before
    with pytest.raises(TypeError, match="Incorrect format"):
        barcodes(f"{clip}#t=2,4")


@needs_video_utils
@pytest.mark.contract
def test_a_run_takes_over_and_gives_back(clip):
    def backends():
        with recording.record() as book:
            assert barcodes(str(clip)) == [0, 125]
        return [read.backend for read in book.reads]

    trainfeed.enable()
    Session.close_all()  # as each framework does when it parses its arguments
    assert backends() == ["pyav"]
    with ReadingSession(Settings.load({"video_backend": "stock"})):
        assert backends() == []
    assert backends() == ["pyav"]
    with ReadingSession(Settings.load()) as run:
        trainfeed.disable()
        assert (backends(), run.reader.opened) == (["pyav"], 1)
    assert backends() == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"video_cache": "x"}, "Did you mean video_cache_"),
        ({"save_every_epochs": 1}, "enable only switches the reader on"),
        ({"video_archives": "/no/such/*.zip"}, "video_archives"),
    ],
)
def test_a_bad_setting_changes_nothing(settings, message):
    before = dict(os.environ)
    with pytest.raises(SettingsError, match=message):
        trainfeed.enable(**settings)
    assert (Session.fallback, dict(os.environ)) == (None, before)


def test_the_variable_imports_nothing_until_a_library_needs_it(tmp_path):
    def python(code, value):
        environment = {**os.environ, "TRAINFEED_ENABLE": value}
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True
        )

    listing = "import sys; print([name for name in sys.modules if 'trainfeed' in name or name in ('torch', 'av')])"
    assert python(listing, "1").stdout == "['trainfeed_hook']\n"
    (tmp_path / "qwen_vl_utils.py").touch()
    assert "TRAINFEED_ENABLE must be true or false; got 'yse'" in python("import qwen_vl_utils", "yse").stderr
    assert python("import qwen_vl_utils", "0").returncode == 0


def test_only_the_first_to_fill_an_entry_holds_the_others_up(tmp_path):
    path, order, side_by_side = tmp_path / "a" / "key.lock", [], threading.Barrier(2, timeout=20)

    def wait():
        with first_or_after(path, 20):
            order.append("waiter")
            side_by_side.wait()

    waiters = [threading.Thread(target=wait) for _ in range(2)]
    with first_or_after(path, 20):
        with first_or_after(path, 0.01):  # it gives up waiting
            order.append("impatient")
        for waiter in waiters:
            waiter.start()
        waiters[0].join(0.3)
        order.append("first")
    for waiter in waiters:
        waiter.join()
    assert (order, side_by_side.broken, path.exists()) == (["impatient", "first", "waiter", "waiter"], False, False)


READ = """
import json, sys

def read(name):
    from qwen_vl_utils import process_vision_info
    from support.clips import read_barcode

    video = {"type": "video", "video": name, "nframes": 2, "resized_height": 56, "resized_width": 84}
    [frames] = process_vision_info([{"role": "user", "content": [video]}])[1]
    return [read_barcode(frame.permute(1, 2, 0).numpy()) for frame in frames]
"""
NAMES = ["a.mp4#t=2,4"] * 3 + ["b.mp4"] * 3
SHOWN = [[50, 99]] * 3 + [[0, 249]] * 3
IN_A_POOL = """
if __name__ == "__main__":
    import multiprocessing

    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(json.dumps(pool.map(read, sys.argv[2:], chunksize=1)))
"""


@pytest.mark.contract
@pytest.mark.skipif(not find_spec("qwen_vl_utils") or TRANSFORMERS != (5, 6), reason="once, with qwen-vl-utils")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_decode_each_video_once(start, clip, tmp_path):
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(clip, tmp_path / name)
    decodes = Decodes(tmp_path, seconds=0.5)
    # Forked workers get the variable. Spawned ones get what only their parent has called.
    call = "if __name__ == '__main__': import trainfeed; trainfeed.enable(video_cache_dir='cache')\n"
    first = "import qwen_vl_utils\n" if start == "fork" else call
    variables = {"TRAINFEED_ENABLE": "1", "TRAINFEED_VIDEO_CACHE_DIR": "cache"} if start == "fork" else {}
    (tmp_path / "script.py").write_text(first + READ + IN_A_POOL)
    assert json.loads(decodes.python("script.py", start, *NAMES, **variables)) == SHOWN
    assert decodes.videos() == ["a.mp4#t=2,4", "b.mp4"]


IN_RAY = """
import ray

ray.init(runtime_env={"env_vars": {"OWN": "kept"}})
own = ray.get(ray.remote(lambda: __import__("os").environ["OWN"]).remote())
print(json.dumps([own, ray.get([ray.remote(read).remote(name) for name in sys.argv[1:]])]))
"""
# The cluster is started first and without the variables, so its workers cannot inherit them.
CLUSTER = """
import os, subprocess, sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with no dashboard and no statistics, that process contacts the clouds' metadata services.
Node.start_api_server = lambda *args, **kwargs: None
cluster = Cluster(True, head_node_args={"num_cpus": 2, "no_monitor": True, "node_ip_address": "127.0.0.1"})
variables = {"TRAINFEED_ENABLE": "1", "TRAINFEED_VIDEO_CACHE_DIR": "cache", "RAY_ADDRESS": cluster.address}
try:
    subprocess.run([sys.executable, *sys.argv[1:]], env={**os.environ, **variables}, check=True, timeout=150)
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_ray_workers_decode_each_video_once(clip, tmp_path):
    if not find_spec("ray") or not (qwen := package_of_stack("swift", "qwen_vl_utils", tmp_path / "qwen")):
        pytest.skip("needs Ray, and qwen-vl-utils from the swift stack")
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(clip, tmp_path / name)
    decodes = Decodes(tmp_path, qwen, seconds=3)
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    (tmp_path / "script.py").write_text(READ + IN_RAY)
    printed = decodes.python("-c", CLUSTER, "script.py", *(f"{tmp_path}/{name}" for name in NAMES), **loopback)
    assert json.dumps(["kept", SHOWN]) in printed
    assert decodes.videos() == ["a.mp4#t=2,4", "b.mp4"]
    assert len(list(tmp_path.glob("cache/**/*.entry"))) == 4  # an index and the frames of each


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [True, None])
def test_in_a_framework_run(lab, clip, plugin):
    if not plugin and not lab.is_swift:
        pytest.skip("without its key, LLaMA-Factory reads with neither library")

    def start_the_hook(note):
        import trainfeed_hook
        from trainfeed.runtime.session import Session

        trainfeed_hook.start()  # the run is a fork of a process that had no variable
        note(bool(Session.fallback.patches.names))

    lab.probe(start_the_hook)
    name = f"{clip if plugin else clip.name}#t=2,4"  # ms-swift finds a relative name under its own root
    variables = {"TRAINFEED_ENABLE": "1", "ROOT_IMAGE_DIR": str(clip.parent)}
    run = lab.train(video_rows(name, name), plugin, env=variables)
    assert run.notes == [True]
    assert run.trained() == {0: 1, 1: 1}
    assert not plugin or {read["backend"] for read in run.lines("videos")} == {"pyav"}


# In 0.9.5, v1's templates refuse video and its collator cuts pixels like tokens. This template gives the path to the
# processor, as LLaMA-Factory's main branch does, and a hook takes the pixels past the collator.
V1 = """
import json, torch
from llamafactory import cli
from llamafactory.v1.plugins.model_plugins.rendering import RenderingPlugin
from transformers import Qwen3VLForConditionalGeneration

media = {}

@RenderingPlugin("video").register("render_messages")
def render(processor, messages, *options):
    text = "<|vision_start|><|video_pad|><|vision_end|>yes"
    inputs = processor(text=text, videos=[messages[0]["content"][0]["value"]], return_tensors="pt")
    media.update({name: inputs[name] for name in ("pixel_values_videos", "video_grid_thw")})
    ids, types = (inputs[name][0].tolist() for name in ("input_ids", "mm_token_type_ids"))
    print("PROMPT", processor.decode(ids, skip_special_tokens=True))
    weights = [0.0] * (len(ids) - 3) + [1.0] * 3
    return dict(input_ids=ids, labels=ids, attention_mask=[1] * len(ids), loss_weights=weights, mm_token_type_ids=types)

forward = Qwen3VLForConditionalGeneration.forward
Qwen3VLForConditionalGeneration.forward = lambda model, **inputs: forward(model, **inputs, **media)
cli.main()
"""


@pytest.mark.slow
def test_llamafactory_v1_trains_on_a_segment(clip, model, tmp_path):
    if not find_spec("llamafactory") or TRANSFORMERS < (5, 6):
        pytest.skip("needs LLaMA-Factory 0.9.5")
    row = {"messages": [{"role": "user", "content": [{"type": "video_url", "value": f"{clip}#t=2,4"}]}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    config = {"model": str(model("qwen3vl")), "template": "video", "train_dataset": "rows.jsonl", "output_dir": "out"}
    config.update(max_steps=1, batching_workers=0, bf16=False, enable_activation_checkpointing=False)
    (tmp_path / "v1.yaml").write_text(yaml.safe_dump(config))
    decodes, variables = Decodes(tmp_path), {"USE_V1": "1", "TRAINFEED_ENABLE": "1", "MASTER_PORT": free_port()}
    printed = decodes.python("-c", V1, "sft", "v1.yaml", **variables)
    assert "PROMPT <0.3 seconds><1.6 seconds>yes" in printed  # frames 0, 16, 33 and 49 of the segment
    assert set(decodes.videos()) == {"plain.mp4#t=2,4"}
    before, after = (load_file(folder / "model.safetensors") for folder in (model("qwen3vl"), tmp_path / "out"))
    assert not before[name := "model.visual.patch_embed.proj.weight"].equal(after[name])  # the frames had a gradient


TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.visual
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 2}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.mark.slow
@pytest.mark.contract
def test_lmms_eval_runs_a_local_task(clip, model, tmp_path):
    if not (folder := os.environ.get("LMMS_EVAL_FOLDER")) or not find_spec("qwen_vl_utils"):
        pytest.skip("needs qwen-vl-utils, and lmms-eval in the folder LMMS_EVAL_FOLDER")
    pack(tmp_path / "videos.zip", {"a.mp4": clip.read_bytes()})
    rows = [{"video": name, "question": "What?", "answer": "A"} for name in (str(clip), "a.mp4")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "local.yaml").write_text(TASK)
    (tasks / "utils.py").write_text("def visual(doc): return [doc['video']]")
    options = f"pretrained={model('qwen3vl')},device=cpu,device_map=cpu,max_num_frames=4,min_pixels=4096"
    command = ["-m", "lmms_eval", "--model", "qwen3_vl", "--model_args", options, "--tasks", "local"]
    decodes, variables = Decodes(tmp_path, folder), {"TRAINFEED_ENABLE": "1", "TRAINFEED_VIDEO_ARCHIVES": "videos.zip"}
    printed = decodes.python(
        *command, "--include_path", tasks, "--verbosity", "DEBUG", **variables, HF_DATASETS_OFFLINE="1"
    )
    assert "exact_match" in printed
    assert decodes.videos() == ["a.mp4", "plain.mp4"]
