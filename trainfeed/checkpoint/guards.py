"""Refuses a run whose output_dir another run is using, or whose checkpoint needs another number of ranks."""

import errno
import os
import shlex
import socket
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from transformers import TrainingArguments

from trainfeed.errors import CheckpointError, TrainfeedError
from trainfeed.runtime import json_files
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Patches

DeepSpeedConfig = Mapping[str, Any]
FILE = "run.lock"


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
    """Raise CheckpointError if the checkpoint needs another world size. Every rank's files must be in the folder.

    Plain, DDP and FSDP's full or sharded checkpoints load on any number of ranks.
    """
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


def lock_output_dir(patches: Patches, output_dir: str, world: World) -> None:
    """Lock the folder until `patches` is undone, or the process ends. This is a collective.

    Raises:
        TrainfeedError: Another process holds the lock.
    """

    def lock() -> None:
        if World.of_launcher().is_rank0 and (file := _lock(Path(output_dir, json_files.FOLDER, FILE))):
            patches.on_undo(file.close)

    world.broadcast_from_rank0(lock)


def _lock(path: Path) -> BinaryIO | None:
    """Return the locked file, or None where the storage has no locks.

    Unlike `flock`, this lock is not inherited by loader workers, which outlive a killed run for some seconds.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    except OSError:  # the framework reports an output_dir that it cannot write to
        return None
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        file.truncate()
        started = datetime.now().astimezone().isoformat(" ", "seconds")
        file.write(f"process {os.getpid()} on {socket.gethostname()}, since {started}".encode())
    except OSError as error:
        with file:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return None
            owner = file.read().decode(errors="replace")
        raise TrainfeedError(
            f"Another run is training in {str(path.parents[1])!r} ({owner}). Two runs would overwrite each other's "
            "logs and checkpoints. Stop that run, or set another output_dir."
        ) from None
    return file
