"""Shows what a model gets from a request to vLLM, whose engine needs a GPU.

`install` puts an engine in its place that only keeps requests. `inputs_from` then processes them. If VLLM_PYTHON is the
command of a Python that can import vLLM, that is done by vLLM's own input processing. Otherwise the requests go to
transformers' processor, in the way that vLLM passes them on.
"""

import importlib.machinery
import os
import pickle
import shlex
import subprocess
import sys
import types

import numpy as np

NAMES = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")


def install(note):
    class Engine:
        from_engine_args = classmethod(lambda cls, arguments: cls())

        def generate(self, prompts, *args, **kwargs):
            for prompt in prompts if isinstance(prompts, list) else [prompts]:
                note({"request": prompt})

    names = {"LLM": Engine, "AsyncLLMEngine": Engine, "AsyncEngineArgs": dict, "SamplingParams": dict}
    names.update(RequestOutput=dict, LoRARequest=dict)
    for name in ("vllm", "vllm.entrypoints", "vllm.entrypoints.llm", "vllm.lora", "vllm.lora.request"):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(names, __version__="1.0", __spec__=importlib.machinery.ModuleSpec(name, None))
    if "llamafactory" in sys.modules:  # it would look for vLLM's version
        vars(importlib.import_module("llamafactory.hparams.parser"))["check_version"] = lambda *args, **kwargs: None


def inputs_from(requests, model, folder):
    """Return the token ids and the video's tensors for each request."""
    if not (python := os.environ.get("VLLM_PYTHON")):
        return _by_transformers(requests, model)
    (file := folder / "requests.pickle").write_bytes(pickle.dumps(requests))
    subprocess.run([*shlex.split(python), __file__, model, file], check=True)
    return pickle.loads(file.read_bytes())


def _by_transformers(requests, model):
    from transformers import AutoProcessor

    processor, results = AutoProcessor.from_pretrained(model), []
    for request in requests:
        frames, metadata = zip(*request["multi_modal_data"]["video"], strict=True)
        metadata = [{name: value for name, value in own.items() if name != "do_sample_frames"} for own in metadata]
        text, options = processor.decode(request["prompt_token_ids"]), request.get("mm_processor_kwargs", {})
        inputs = processor(text=text, videos=list(frames), video_metadata=metadata, **options, return_tensors="pt")
        results.append({"input_ids": inputs["input_ids"][0], **{name: inputs.get(name) for name in NAMES}})
    return results


def _by_vllm(requests, model):
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()  # its wheel is built for CUDA
    from vllm.config import ModelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY

    config = ModelConfig(model, dtype="float32", max_model_len=8192, mm_device_do_normalize=False)
    processor, results = MULTIMODAL_REGISTRY.create_processor(config), []
    for request in requests:
        items = processor.info.parse_mm_data(request["multi_modal_data"])
        output = processor(request["prompt_token_ids"], items, None, request.get("mm_processor_kwargs"))
        videos = [video.get_data() for video in output["mm_kwargs"]["video"]]
        joined = {name: np.concatenate([np.ravel(own[name]) for own in videos]) for name in NAMES if name in videos[0]}
        results.append({"input_ids": list(output["prompt_token_ids"]), **joined})
    return results


if __name__ == "__main__":
    del sys.path[0]  # this folder has modules with common names
    with open(sys.argv[2], "rb") as file:
        results = _by_vllm(pickle.load(file), sys.argv[1])
    with open(sys.argv[2], "wb") as file:
        pickle.dump(results, file)
