"""Time one row from its file to a collated Qwen3-VL batch. pipeline.py runs this in a framework's environment."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from llamafactory_ext.patches import LlamaFactorySession
from swift_ext.patches import SwiftSession
from trainfeed import Settings
from trainfeed.demo.models import make_model
from trainfeed.video.open_video import forget_indexes

TURNS = [{"role": "user", "content": "<video>What happens?"}, {"role": "assistant", "content": "This."}]


def llamafactory(folder):
    from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_template_and_fix_tokenizer
    from llamafactory.data.processor import SupervisedDatasetProcessor
    from llamafactory.hparams import get_infer_args
    from llamafactory.model import load_model, load_tokenizer

    config = {"model_name_or_path": folder, "template": "qwen3_vl_nothink", "video_maxlen": 16, "cutoff_len": 100_000}
    model_args, data_args, finetuning_args, _ = get_infer_args(config)
    tools = load_tokenizer(model_args)
    template = get_template_and_fix_tokenizer(tools["tokenizer"], data_args)
    encoder = SupervisedDatasetProcessor(template=template, data_args=data_args, **tools)
    model = load_model(tools["tokenizer"], model_args, finetuning_args)
    collate = SFTDataCollatorWith4DAttentionMask(template=template, model=model, **tools)

    def batch(video):
        row = {"_prompt": TURNS[:1], "_response": TURNS[1:], "_videos": [video]}
        row.update(_system=None, _tools=None, _images=None, _audios=None)
        encoded = encoder.preprocess_dataset({name: [value] for name, value in row.items()})
        forget_indexes()  # tokenizing and collating happen in different processes
        return collate([{name: values[0] for name, values in encoded.items()}])

    return batch


def swift(folder):
    from swift import get_model_processor, get_template

    model, processor = get_model_processor(folder, model_type="qwen3_vl", torch_dtype=torch.float32, use_hf=True)
    template = get_template(processor, template_type="qwen3_vl")
    template.set_mode("train")
    template.model = model
    return lambda video: template.data_collator([template.encode({"messages": TURNS, "videos": [video]})])


def measure(batch, framework, warm_up, video, settings, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    if settings is not None:
        session = LlamaFactorySession if framework == "llamafactory" else SwiftSession
        session(Settings.load(settings, {})).open()
    batch(warm_up)
    if settings and "video_cache_dir" in settings:
        batch(video)
    forget_indexes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    result = batch(video)
    seconds = time.perf_counter() - started
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {"seconds": seconds, "memory": peak - before, "shape": list(result["pixel_values_videos"].shape)}


def main():
    framework, warm_up, requests, answers = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        batch = globals()[framework](str(make_model("qwen3vl", Path(folder))))
        for request in json.loads(requests):
            if not (child := os.fork()):  # so that none inherits another's heap
                with open(answers, "a") as file:
                    print(json.dumps(measure(batch, framework, warm_up, **request)), file=file)
                os._exit(0)
            if os.waitpid(child, 0)[1]:
                sys.exit(f"Failed: {request}")


if __name__ == "__main__":
    main()
