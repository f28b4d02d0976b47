"""DeepSpeed and FSDP2 on CPU ranks, and one data set that has everything which could part the ranks."""

import contextlib
import json
from pathlib import Path

import numpy as np
from PIL import Image

from support.clips import encode
from support.data import turns, video_row

_SIDE = Path(__file__).parents[2] / ".venvs" / "side"
IN_ORDER = {"lf": {"disable_shuffling": True}, "swift": {"dataset_shuffle": False, "train_dataloader_shuffle": False}}
TOWER_TRAINED = {
    "lf": {"freeze_vision_tower": False, "freeze_multi_modal_projector": False},
    "swift": {"freeze_vit": False, "freeze_aligner": False},
}


def merged(*parts):
    """Arguments for `Lab.train`, with those of each framework joined too."""
    whole = {}
    for part in parts:
        for name, value in part.items():
            whole[name] = {**whole.get(name, {}), **value} if name in ("lf", "swift") else value
    return whole


def use_side_packages(lab, *names):
    lab.side_packages = [_SIDE / name for name in names]
    assert all(folder.exists() for folder in lab.side_packages), "Run scripts/test once, to install the side packages."


def zero(lab, stage, **more):
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {**dict.fromkeys(auto, "auto"), "zero_allow_untested_optimizer": True, "bf16": {"enabled": "auto"}}
    # The default buckets take gigabytes.
    sizes = {"reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000}
    config["zero_optimization"] = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **sizes}
    path = lab.folder / f"zero{len(list(lab.folder.glob('zero*.json')))}.json"
    path.write_text(json.dumps({**config, **more}))
    return {"deepspeed": str(path), "use_cpu": False, "fp16": False, "bf16": False}


def fsdp2(lab):
    """With sharded checkpoints, which are the default."""
    config = {"fsdp_version": 2, "reshard_after_forward": True}
    arguments = {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
    path = lab.folder / "fsdp.json"
    path.write_text(json.dumps(arguments))
    return {"lf": arguments, "swift": {"fsdp": str(path)}}


def allow_fsdp_on_cpu():
    """accelerate chooses FSDP only for accelerators."""
    from accelerate.state import AcceleratorState, DistributedType

    original = AcceleratorState.__init__

    def init(state, *args, **kwargs):
        original(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin") and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, kwargs["fsdp_plugin"]

    AcceleratorState.__init__ = init


def mixed_rows(folder, kinds):
    """A row for each letter: v has a video, i an image, t only text, and b a video that `hide_videos` takes away."""
    rows = []
    for number, kind in enumerate(kinds):
        if kind in "vb":
            video = encode(folder / f"{kind}{number}.mp4", indices=range(30 * number, 30 * number + 25))
            rows.append({**video_row(number, video), "images": []})
        elif kind == "i":
            Image.new("RGB", (64, 64), (20 * number, 90, 200)).save(image := folder / f"{number}.png")
            rows.append({"messages": turns("<image>q", number), "videos": [], "images": [str(image)]})
        else:
            rows.append({"messages": turns("q", number), "videos": [], "images": []})
    return rows


def hide_videos():
    """Inside a run. Not before training starts, or LLaMA-Factory would drop their rows while it tokenizes."""
    import torch.distributed
    import transformers

    original = transformers.Trainer.train

    def train(trainer, *args, **kwargs):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        for video in Path.cwd().glob("b*.mp4"):
            with contextlib.suppress(FileNotFoundError):  # the other rank was first
                video.rename(video.with_suffix(".hidden"))
        return original(trainer, *args, **kwargs)

    transformers.Trainer.train = train


def restore_videos(folder):
    for video in folder.glob("*.hidden"):
        video.rename(video.with_suffix(".mp4"))


def rows_of_steps(run):
    """Whichever rank or batch had them. A step that ran no batch is left out."""
    return {
        int(step.split()[1]): sorted(row for batches in ranks.values() for batch in batches for row in batch)
        for step, ranks in run.rows_by_step().items()
    }


def weights_of(run):
    """In its last checkpoint, whichever engine wrote that."""
    shards = run.output / f"checkpoint-{run.checkpoints[-1]}" / "pytorch_model_fsdp_0"
    if not shards.exists():
        return run.weights()
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(shards, run.folder / "whole.pt")
    return {name: weight.numpy() for name, weight in torch.load(run.folder / "whole.pt")["model"].items()}


def assert_same_weights(actual, expected, within):
    assert actual.keys() >= expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(actual[name], weight, rtol=0, atol=within, err_msg=name)
