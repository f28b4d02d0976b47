"""Gives vLLM the true times of the frames that LLaMA-Factory reads, in its chat engine and in scripts/vllm_infer.py.

Stock's engine passes no times. Its script passes the source's frame numbers with the sampling rate.
"""

import os
import sys
from functools import partial
from typing import Any

import numpy as np

from trainfeed.inference.limits import Limits
from trainfeed.reading import media_files
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original

_PLUGINS = ("Qwen2VLPlugin", "Qwen3VLPlugin", "GLM4VPlugin")
# The script's flags, each with the limit of training that it is used for.
_FLAGS = {
    "video_fps": "video_fps",
    "video_maxlen": "video_maxlen",
    "image_max_pixels": "video_max_pixels",
    "image_min_pixels": "video_min_pixels",
}


class _Videos(list[tuple[Any, dict[str, Any]]]):
    """A prompt's videos as vLLM takes them, and the options for its processor that go with them."""

    options: dict[str, object]


def install(session: ReadingSession, trained: Limits) -> None:
    """Patch the plugins, the engine and the script. `trained` has the limits of training that the user did not set."""
    patches, script = session.patches, sys.modules["__main__"]
    root, options = "", {}
    if hasattr(script, "vllm_infer"):
        flags = {word.lstrip("-").partition("=")[0].replace("-", "_") for word in sys.argv}
        inherited = {flag: trained[name] for flag, name in _FLAGS.items() if name in trained}
        root, options = session.archived.root, {flag: inherited[flag] for flag in inherited.keys() - flags}
        if own := sorted(inherited.keys() & flags):
            values = ", ".join(f"--{flag} {inherited[flag]}" for flag in own)
            console.say(f"The script's own flags win. Training had: {values}.")
    plugin = packages.module("llamafactory.data.mm_plugin").Qwen2VLPlugin
    if not session.reader or not hasattr(plugin, "_get_qwen_video_stream_metadata"):  # 0.9.4 keeps no times
        return
    if hasattr(script, "_need_video_kwargs"):  # it would open each video again, without our reader
        patches.replace(script, "_need_video_kwargs", lambda template: False)

    def start_engine(original: Original, engine: Any, /, *args: object, **kwargs: object) -> None:
        original(engine, *args, **kwargs)
        patches.wrap(engine.model, "generate", lambda send, prompt, **rest: send(_with_options(prompt), **rest))

    patches.wrap(plugin, "_regularize_videos", partial(_read, root, options))
    patches.wrap_on_import("llamafactory.chat.vllm_engine", "VllmEngine.__init__", start_engine)
    patches.wrap_on_import("vllm.entrypoints.llm", "LLM.generate", _generate)


def _read(root: str, trained: Limits, original: Original, plugin: Any, /, videos: list[Any], **options: Any) -> Any:
    """Return each video together with its metadata, if it is for vLLM. vLLM resizes it as training's processor did."""
    if plugin.expand_mm_tokens or type(plugin).__name__ not in _PLUGINS:
        return original(plugin, videos, **options)
    from trainfeed.inference.load_video import LoadedVideo

    def found(video: object) -> object:  # stock looks in `media_dir` only for plain files
        is_inside = root and isinstance(video, str) and media_files.is_under(root, video)
        return os.path.join(root, str(video)) if is_inside else video

    options.update(trained)
    read, fps, items = original(plugin, list(map(found, videos)), **options), options["video_fps"], _Videos()
    for frames, positions, duration in zip(read["videos"], read["frames_indices"], read["durations"], strict=True):
        # The plugin counts frames at `video_fps`.
        facts = {"fps": fps, "duration": duration, "total_num_frames": duration * fps, "video_backend": "trainfeed"}
        items.append(LoadedVideo(np.stack(frames), {**facts, "frames_indices": list(positions)}).vllm_item())
    items.options = {"do_sample_frames": False}
    if type(plugin).__name__ == "Qwen2VLPlugin" and len(set(read["fps_per_video"])) == 1:
        items.options["fps"] = read["fps_per_video"][0]  # older versions of vLLM ignore Qwen2.5-VL's metadata
    return {**read, "videos": items}


def _with_options(prompt: Any) -> Any:
    videos = (prompt.get("multi_modal_data") or {}).get("video") if isinstance(prompt, dict) else None
    videos = videos[0] if isinstance(videos, tuple) else videos  # with the script's own metadata
    if not isinstance(videos, _Videos):
        return prompt
    media = {**prompt["multi_modal_data"], "video": list(videos)}
    return {**prompt, "multi_modal_data": media, "mm_processor_kwargs": videos.options}


def _generate(original: Original, engine: object, /, prompts: Any, *args: object, **kwargs: object) -> object:
    prompts = list(map(_with_options, prompts)) if isinstance(prompts, list) else _with_options(prompts)
    return original(engine, prompts, *args, **kwargs)
