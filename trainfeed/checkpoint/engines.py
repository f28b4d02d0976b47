"""Refuses a checkpoint that its engine cannot load on another number of ranks, judging by its file names.

Plain, DDP and FSDP's full or sharded checkpoints load on any number.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from trainfeed.errors import CheckpointError
from trainfeed.runtime.distributed import World

DeepSpeedConfig = Mapping[str, Any]


def check_resume(args: TrainingArguments, world: World) -> None:
    """Check `args.resume_from_checkpoint`, which must name a folder or nothing by now. This is a collective."""
    # In the first case no shard is loaded. In the second, the folder holds those of one node.
    if getattr(args, "resume_only_model", False) or args.save_on_each_node or not args.resume_from_checkpoint:
        return
    deepspeed = args.hf_deepspeed_config.config if args.deepspeed else None
    world.broadcast_from_rank0(
        lambda: refuse_other_ranks(Path(args.resume_from_checkpoint), args.world_size, deepspeed)
    )


def refuse_other_ranks(checkpoint: Path, world_size: int, deepspeed: DeepSpeedConfig | None) -> None:
    """Raise CheckpointError if the checkpoint needs another world size. Every rank's files must be in the folder."""
    if deepspeed is not None:
        _check_zero(checkpoint, world_size, deepspeed)
        return
    saved_on = len(list(checkpoint.glob("pytorch_model_fsdp_rank*.bin")))
    if saved_on not in (0, world_size):
        raise CheckpointError(
            f"{_mismatch(checkpoint, saved_on, world_size)} FSDP's LOCAL_STATE_DICT loads on no other number, and has "
            f"no converter. Resume on {saved_on}. SHARDED_STATE_DICT and FULL_STATE_DICT load on any number."
        )


def _check_zero(checkpoint: Path, world_size: int, config: DeepSpeedConfig) -> None:
    options = config.get("checkpoint", {})
    latest = checkpoint / "latest"
    if not latest.is_file() or (options.get("load_universal") and (checkpoint / "latest_universal").is_file()):
        return
    if options.get("use_node_local_storage") or config.get("zero_optimization", {}).get("mics_shard_size", 0) > 0:
        return  # the folder does not hold a file for each rank
    shards = checkpoint / latest.read_text().strip()
    saved_on = len(list(shards.glob("*zero_pp_rank_*_optim_states.pt")))
    if saved_on in (0, world_size):
        return
    convert = ["python", "-m", "deepspeed.checkpoint.ds_to_universal"]
    convert += ["--input_folder", str(shards), "--output_folder", f"{shards}_universal", "--inject_missing_state"]
    raise CheckpointError(
        f"{_mismatch(checkpoint, saved_on, world_size)} DeepSpeed loads only a universal checkpoint on another number. "
        f"Resume on {saved_on}, or convert it:\n  {shlex.join(convert)}\n"
        'Then add "checkpoint": {"load_universal": true} to the DeepSpeed config, for this resume only.'
    )


def _mismatch(checkpoint: Path, saved_on: int, world_size: int) -> str:
    return f"{checkpoint} was saved on {saved_on} rank{'' if saved_on == 1 else 's'}, and this run has {world_size}."
