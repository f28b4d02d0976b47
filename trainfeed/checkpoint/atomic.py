"""Tells which checkpoint folders are complete, and changes them so that a kill or power loss leaves no doubt."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Literal

from trainfeed.errors import CheckpointError
from trainfeed.runtime import console, json_files
from trainfeed.runtime.distributed import World

MARK = "checkpoint-is-incomplete.txt"  # the name that transformers gives it in its just-in-time saves
_REPLACED = "replaced-"  # the frameworks see only names that start with "checkpoint-"
_NAME = re.compile(rf"(?:{_REPLACED})?checkpoint-(\d+)")

Condition = Literal["complete", "marked", "incomplete"]


def condition(checkpoint: Path) -> Condition:
    """Return a checkpoint's state. One that was saved without marks is judged by the file that is written last."""
    if (checkpoint / MARK).exists():
        return "marked"
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "incomplete"
    return "complete"


def is_checkpoint(path: Path) -> bool:
    """Return whether a path is a checkpoint folder, complete or not."""
    return bool(_NAME.fullmatch(path.name)) and path.is_dir()


def begin(checkpoint: Path, save_id: str) -> None:
    """Make an empty folder that is marked incomplete. A complete one of that name is kept until the new one is done."""
    mark, text = checkpoint / MARK, f"This checkpoint is incomplete. Save {save_id} began it and has not ended.\n"
    if mark.is_file() and mark.read_text() == text:  # another node shares the folder
        return
    if condition(checkpoint) == "complete":
        aside = checkpoint.with_name(_REPLACED + checkpoint.name)
        remove(aside)
        with contextlib.suppress(OSError):  # a mounted bucket may not rename folders, and is then overwritten
            checkpoint.rename(aside)
    remove(checkpoint)
    checkpoint.mkdir(parents=True, exist_ok=True)
    mark.write_text(text)
    json_files.flush(mark, checkpoint, checkpoint.parent)


def flush(checkpoint: Path) -> None:
    """Wait until all that this node has written to the checkpoint is on the disk."""
    for folder, _, files in os.walk(checkpoint):
        json_files.flush(*(Path(folder, name) for name in files), Path(folder))
    json_files.flush(checkpoint.parent)


def end(checkpoint: Path) -> None:
    """Remove the mark, so that the checkpoint counts as complete."""
    (checkpoint / MARK).unlink(missing_ok=True)
    json_files.flush(checkpoint)  # older checkpoints are removed next, so this one must not come back marked


def remove(checkpoint: Path) -> None:
    """Remove a checkpoint. It is marked first and the mark goes last, so that a remainder never looks complete."""
    if checkpoint.is_symlink():  # what it points to is not this run's
        checkpoint.unlink()
        return
    with contextlib.suppress(OSError):  # as in the trainer's own removal
        (checkpoint / MARK).touch()
        with contextlib.suppress(OSError):  # a full disk is one more reason to remove it
            json_files.flush(checkpoint)
        for path in list(checkpoint.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != MARK:
                path.unlink(missing_ok=True)
        (checkpoint / MARK).unlink()
        checkpoint.rmdir()


def sweep(folder: Path) -> None:
    """Clean up after earlier saves and kills. Call it only when a newer checkpoint is complete."""
    for path in list(folder.iterdir()):
        if is_checkpoint(path) and (path / MARK).exists():
            remove(path)
    for aside in list(folder.glob(f"{_REPLACED}checkpoint-*")):
        place = aside.with_name(aside.name.removeprefix(_REPLACED))
        if is_checkpoint(aside) and condition(place) == "complete":
            remove(aside)
        elif is_checkpoint(aside):  # what was to replace it never came
            with contextlib.suppress(OSError):
                aside.rename(place)


def names_in(folder: Path, world: World) -> list[str]:
    """Return the checkpoints that any rank sees, complete or not, the latest first. This is a collective."""
    own = world.run_and_share_errors(
        lambda: [path.name for path in folder.glob("*checkpoint-*") if is_checkpoint(path)]
    )
    return sorted(set(world.all_gather_list(own)), key=lambda name: (-int(name.rpartition("-")[2]), name))


def _is_complete(checkpoint: Path, world: World) -> bool:
    """Return whether a checkpoint is complete. This is a collective, since each node may have a folder of its own."""
    seen = world.all_gather_list([world.run_and_share_errors(lambda: condition(checkpoint))])
    if "marked" in seen or "complete" not in seen:
        return False
    if "incomplete" in seen:
        raise CheckpointError(
            f"{str(checkpoint)!r} is complete on rank {seen.index('complete')}, but missing or incomplete on rank "
            f"{seen.index('incomplete')}. Copy it to every node, or put output_dir on storage that they share."
        )
    return True


def _last_complete(folder: Path, world: World) -> tuple[Path | None, list[str]]:
    """Return the last complete checkpoint, and the names of the incomplete ones after it."""
    names = names_in(folder, world)
    for at, name in enumerate(names):
        if _is_complete(folder / name, world):
            return folder / name, names[:at]
    return None, names


def choose(folder: Path, world: World) -> Path | None:
    """Return the last complete checkpoint, for a run that picks its own. This is a collective."""
    complete, later = _last_complete(folder, world)
    lines = [f"{str(folder / name)!r} is half-written, and is skipped." for name in later]
    if complete:
        lines.append(f"The last complete checkpoint is {str(complete)!r}.")
    elif later:
        lines.append("There is no complete checkpoint, so the run starts from the beginning.")
    console.say(*lines)
    return complete


def require_complete(checkpoint: Path, world: World) -> None:
    """Raise CheckpointError unless the checkpoint that the user named is complete. This is a collective."""
    if _is_complete(checkpoint, world):
        return
    fault = "its save did not end" if (checkpoint / MARK).exists() else "it has no readable trainer_state.json"
    complete, _ = _last_complete(checkpoint.parent, world)
    advice = "There is no complete one beside it. Remove resume_from_checkpoint to start from the beginning."
    if complete:
        advice = f"The last complete one is {str(complete)!r}. Resume from that."
    raise CheckpointError(f"{str(checkpoint)!r} is not a complete checkpoint: {fault}. {advice}")


def resolve(asked: str | Path | bool | None, output_dir: str, world: World) -> str | bool | None:
    """Return what to give the trainer in place of this value of `resume_from_checkpoint`. This is a collective."""
    if not asked:
        return None
    if asked is not True:
        require_complete(Path(asked), world)
        return str(asked)
    if not names_in(Path(output_dir), world):
        return True  # the trainer says that there is none
    complete = choose(Path(output_dir), world)
    return str(complete) if complete else None
