"""`load_video`, and both frameworks' requests to vLLM, against what a real training run gave the model."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support import vllm_requests
from support.archives import pack
from support.clips import encode, ffmpeg, read_barcode
from support.data import text_of, times_in, video_rows
from support.frames import save_frames
from support.lab import TRANSFORMERS

import trainfeed
from trainfeed import Settings, SettingsError, VideoError
from trainfeed.inference.limits import LLAMAFACTORY, SWIFT
from trainfeed.inference.record import VideoRecord

pytestmark = pytest.mark.skipif(TRANSFORMERS < (5, 6), reason="needs the current frameworks")
LIMITS = {"video_fps": 4, "video_maxlen": 7, "video_max_pixels": 9000, "video_min_pixels": 3000}
VARIABLES = {"FPS": "4", "FPS_MAX_FRAMES": "6", "VIDEO_MAX_PIXELS": "9000"}


def make_videos(folder):
    def video(name, count, *options, **more):
        return encode(folder / name, *options, indices=range(count), fps=10, **more)

    plain, sideways = video("plain.mp4", 80, "-c:v libx264 -g 4"), video("sideways.mp4", 13, turns=1)
    ffmpeg("-i", sideways, "-c copy -metadata:s:v rotate=270", folder / "rotated.mp4")
    ffmpeg("-i", plain, r"-vf select=lt(n\,20)+not(mod(n\,9)) -fps_mode passthrough", folder / "varying.mp4")
    pack(folder / "videos.zip", {"inside/a.mp4": video("small.mp4", 12, size=(48, 32))})
    video("a.mkv", 30), save_frames(folder / "frames", range(5))
    names = ["plain.mp4", "a.mkv", "rotated.mp4", "varying.mp4", "plain.mp4#t=2,3.3", "frames"]
    return [*(f"{folder}/{name}" for name in names), "inside/a.mp4"]


def keep_seconds(note):
    """A batch has them in a list, and the spy keeps only tensors."""
    from support import spy

    tensors, name = spy.tensors, "second_per_grid_ts"
    spy.tensors = lambda inputs: {**tensors(inputs), **({name: list(inputs[name])} if name in inputs else {})}


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture(params=["qwen3vl", pytest.param("qwen25vl", marks=pytest.mark.slow)])
def trained(request, lab, runs):
    """One run for each family, on every form of video, with limits that are not the defaults."""
    kind = request.param
    if (lab.framework, kind) not in runs:
        videos = make_videos(lab.folder)
        settings = {"video_sampling": "fast", "video_archives": str(lab.folder / "videos.zip")}
        saving = {"save_strategy": "epoch", "save_only_model": True, "swift": {"tuner_type": "lora"}}
        lab.probe(keep_seconds)
        run = lab.train(video_rows(*videos), settings, kind=kind, lf=LIMITS, env=VARIABLES, **saving)
        checkpoint, batches = run.output / f"checkpoint-{len(videos)}", run.by_row()
        assert len(batches) == len(videos)
        runs[lab.framework, kind] = SimpleNamespace(
            kind=kind, videos=videos, batches=batches, checkpoint=checkpoint, model=lab.model(kind, lab.is_swift)
        )
    return runs[lab.framework, kind]


def assert_as_trained(inputs, batch, name):
    assert np.ravel(inputs["video_grid_thw"]).tolist() == batch["video_grid_thw"].ravel().tolist(), name
    pixels = np.ravel(inputs["pixel_values_videos"])
    np.testing.assert_allclose(pixels, batch["pixel_values_videos"].ravel(), atol=1e-5, err_msg=name)
    assert times_in(np.ravel(inputs["input_ids"])) == times_in(batch["input_ids"]), name
    if "second_per_grid_ts" in batch:
        np.testing.assert_allclose(
            np.ravel(inputs["second_per_grid_ts"]), batch["second_per_grid_ts"], 1e-6, err_msg=name
        )
    else:
        assert times_in(batch["input_ids"]), text_of(batch["input_ids"])


def test_processors_and_vllm_get_what_training_got(trained, tmp_path):
    from transformers import AutoProcessor

    processor, prompt = AutoProcessor.from_pretrained(trained.model), "<|vision_start|><|video_pad|><|vision_end|>"
    videos = [trainfeed.load_video(name, trained.checkpoint) for name in trained.videos]
    requests = [{"prompt_token_ids": processor.tokenizer.encode(prompt), **video.for_vllm()} for video in videos]
    for row, in_vllm in enumerate(vllm_requests.inputs_from(requests, trained.model, tmp_path)):
        inputs = processor(text=prompt, **videos[row].for_transformers(), return_tensors="pt")
        assert_as_trained(inputs, trained.batches[row], trained.videos[row])
        assert_as_trained(in_vllm, trained.batches[row], trained.videos[row])
    frames, metadata = videos[3]  # its rate varies, and frame n was filmed at n / 10 s
    times = np.array(metadata["frames_indices"]) / metadata["fps"]
    assert times == pytest.approx([read_barcode(frame) / 10 for frame in frames], abs=0.5 / metadata["fps"])


def keep_requests(note):
    from support import vllm_requests

    vllm_requests.install(note)


CHAT = """
import asyncio, json, sys
from llamafactory.chat.vllm_engine import VllmEngine
from llamafactory.hparams import get_infer_args

config, videos = json.loads(sys.argv[1])
engine = VllmEngine(*get_infer_args({**config, "infer_backend": "vllm", "trainfeed": True}))
for video in videos:
    asyncio.run(engine._generate([{"role": "user", "content": "<video>"}], videos=[video]))
"""
# The calls that scripts/vllm_infer.py makes for a video. That script is not in LLaMA-Factory's package.
SCRIPT = """
import json, sys
from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.hparams import get_infer_args
from llamafactory.model import load_tokenizer
from vllm import LLM

def _need_video_kwargs(template):
    return True

def vllm_infer(config, videos):
    model_args, data_args, *_ = get_infer_args(config)
    tokenizer = load_tokenizer(model_args)["tokenizer"]
    plugin = get_template_and_fix_tokenizer(tokenizer, data_args).mm_plugin
    plugin.expand_mm_tokens = False
    defaults = {"image_max_pixels": 768 * 768, "image_min_pixels": 32 * 32, "video_fps": 2.0, "video_maxlen": 128}
    ids = tokenizer.encode("<|vision_start|><|video_pad|><|vision_end|>")
    media = [{"video": plugin._regularize_videos([video], **defaults)["videos"]} for video in videos]
    assert not _need_video_kwargs(config["template"])
    LLM().generate([{"prompt_token_ids": ids, "multi_modal_data": own} for own in media], None)

vllm_infer(*json.loads(sys.argv[1]))
"""


@pytest.mark.llamafactory
@pytest.mark.parametrize("program", [CHAT, pytest.param(SCRIPT, marks=pytest.mark.slow)], ids=["chat", "script"])
def test_llamafactory_tells_vllm_the_times_of_training(lab, trained, program):
    config = {"model_name_or_path": str(trained.checkpoint)}
    config["template"] = {"qwen3vl": "qwen3_vl_nothink", "qwen25vl": "qwen2_vl"}[trained.kind]
    (script := lab.folder / "script.py").write_text(program)
    lab.probe(keep_requests)
    variables = {"TRAINFEED_ENABLE": "1"} if program == SCRIPT else {}
    run = lab.run(["python", script, json.dumps([config, trained.videos])], env=variables)
    requests = [note["request"] for note in run.notes]
    assert len(requests) == len(trained.videos)
    for row, inputs in enumerate(vllm_requests.inputs_from(requests, trained.model, lab.folder)):
        assert_as_trained(inputs, trained.batches[row], trained.videos[row])


# What ms-swift's engine does with a request, for `swift infer`, `swift rollout` and a GRPO run's own rollouts.
ENGINE = """
import json, sys
from support import spy
from swift.model import get_processor
from swift.template import get_template
from swift_ext.patches import SwiftSession
import trainfeed

model, kind, start, videos = json.loads(sys.argv[1])
trainfeed.enable() if start == "enable" else SwiftSession(trainfeed.Settings.load()).open()
template = get_template(get_processor(model, model_type=kind), template_type=kind)

def encode(mode, video, **options):
    template.set_mode(mode)
    return template.encode({"messages": [{"role": "user", "content": "<video>"}], "videos": [video], **options})

window = {"chat_template_kwargs": {"video_start": 3.0, "video_end": 6.0}}
for own in [*(encode("vllm", video) for video in videos), encode("vllm", videos[0], **window)]:
    request = {"multi_modal_data": {"video": own["videos"]}, "mm_processor_kwargs": own["mm_processor_kwargs"]}
    spy.record(kind="note", value={"prompt_token_ids": own["input_ids"], **request})
spy.record(kind="note", value=encode("transformers", videos[0], **window)["input_ids"])
"""


@pytest.mark.swift
@pytest.mark.parametrize("start", ["plugin", pytest.param("enable", marks=pytest.mark.slow)])
def test_swift_tells_vllm_the_times_of_training(lab, trained, start):
    (script := lab.folder / "script.py").write_text(ENGINE)
    given = [str(trained.model), {"qwen3vl": "qwen3_vl", "qwen25vl": "qwen2_5_vl"}[trained.kind], start, trained.videos]
    archives = trained.videos[0].replace("plain.mp4", "videos.zip")
    variables = {**VARIABLES, "TRAINFEED_VIDEO_SAMPLING": "fast", "TRAINFEED_VIDEO_ARCHIVES": archives}
    *requests, window_ids = lab.run(["python", script, json.dumps(given)], env=variables).notes
    *whole, window = vllm_requests.inputs_from(requests, trained.model, lab.folder)
    assert len(whole) == len(trained.videos)
    for row, inputs in enumerate(whole):
        assert_as_trained(inputs, trained.batches[row], trained.videos[row])
    assert times_in(np.ravel(window["input_ids"])) == times_in(window_ids)
    assert all(3 <= time <= 6 for time in times_in(window_ids))


@pytest.fixture
def with_record(model, tmp_path):
    def make(framework, limits):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        shutil.copytree(model("qwen3vl"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        if framework:
            VideoRecord(framework, {}, limits).write(folder)
        return folder

    return make


@pytest.mark.contract
@pytest.mark.slow("newest")
def test_the_rule_of_qwen_vl_utils_for_any_limits(with_record, clip, monkeypatch):
    qwen, rng = pytest.importorskip("qwen_vl_utils.vision_process"), random.Random(0)
    trainfeed.enable()
    for case in range(12):
        limits = {
            "FPS": rng.choice([0.3, 1, 7.5]),
            "FPS_MIN_FRAMES": rng.randint(1, 7),
            "FPS_MAX_FRAMES": rng.randint(2, 15),
        }
        limits.update(VIDEO_MIN_TOKEN_NUM=rng.randint(4, 30), VIDEO_MAX_TOKEN_NUM=rng.randint(4, 40))
        limits, name = {**limits, "MODEL_SEQ_LEN": rng.randint(20, 200)}, f"{clip}#t=1,{rng.choice([1.04, 1.2, 2, 9])}"
        with monkeypatch.context() as patch:
            for limit, value in limits.items() if case else ():  # the first model has no record
                patch.setattr(qwen, limit, value)
            wanted, metadata = qwen.fetch_video({"video": name}, 16, return_video_metadata=True)
        video = trainfeed.load_video(name, with_record(case and SWIFT, limits))
        assert np.array_equal(video.frames, wanted.permute(0, 2, 3, 1)), (name, limits)
        assert video.metadata["frames_indices"] == metadata["frames_indices"]


@pytest.mark.contract
def test_the_rule_of_llamafactory_for_any_limits(with_record, clip, model):
    plugins, rng = pytest.importorskip("llamafactory.data.mm_plugin"), random.Random(0)
    from transformers import AutoProcessor

    from llamafactory_ext.patches import LlamaFactorySession

    processor = AutoProcessor.from_pretrained(model("qwen3vl"))
    plugin = plugins.get_mm_plugin("qwen3_vl", "<|image_pad|>", "<|video_pad|>")
    LlamaFactorySession(Settings.load()).open()
    for _ in range(12):
        limits = {"video_fps": rng.choice([0.3, 1, 7.5]), "video_maxlen": rng.randint(1, 9)}
        limits.update(video_max_pixels=rng.choice([2000, 9000, 10**6]), video_min_pixels=rng.choice([0, 8000, 30000]))
        vars(processor).update(limits)
        name = f"{clip}#t=1,{rng.choice([1.04, 1.2, 2, 9])}"
        wanted = plugin._get_mm_inputs([], [name], [], processor)["pixel_values_videos"]
        given = trainfeed.load_video(name, with_record(LLAMAFACTORY, limits)).for_transformers()
        assert np.array_equal(processor(text="<|video_pad|>", **given)["pixel_values_videos"], wanted), (name, limits)


def test_settings_win_and_bad_input_is_named(with_record, clip, tmp_path, capsys):
    folder = with_record(None, {})
    VideoRecord(SWIFT, {"video_sampling": "fast"}, {"FPS_MAX_FRAMES": 4, "VIDEO_MIN_TOKEN_NUM": 4}).write(folder)
    exact = [trainfeed.load_video(clip, folder, video_sampling="exact") for _ in range(2)]
    assert list(map(read_barcode, exact[1].frames)) == [0, 83, 166, 249]
    assert capsys.readouterr().err.count("except: video_sampling is exact (training: fast)") == 1
    assert trainfeed.load_video(clip, folder).metadata["frames_indices"] != [0, 83, 166, 249]
    with pytest.raises(VideoError, match=r"gone\.mp4"):
        trainfeed.load_video(tmp_path / "gone.mp4", folder)
    with pytest.raises(SettingsError, match="load_video only reads a video"):
        trainfeed.load_video(clip, folder, timing=True)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(SettingsError, match=r"Cannot load the video processor of .*empty"):
        trainfeed.load_video(clip, empty)
    (empty / "video_preprocessor_config.json").write_text('{"video_processor_type": "InternVLVideoProcessor"}')
    with pytest.raises(SettingsError, match="only the Qwen-VL families"):
        trainfeed.load_video(clip, empty)
