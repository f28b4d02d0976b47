"""Saves a checkpoint with trainfeed's state in it, in a safe order: mark, write, flush, unmark, remove older ones."""

import functools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import transformers
from transformers import Trainer

from trainfeed.checkpoint import atomic
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original, Patches

FILE = "trainfeed_plan.json"


class AtomicSaver:
    """Wraps the saves of one training loop, so that a kill at any moment leaves the last complete checkpoint."""

    def __init__(self, trainer: Trainer, world: World, late_writers: tuple[type, ...]) -> None:
        """`late_writers` are the classes of the callbacks whose `on_save` adds files to a checkpoint."""
        # DLRover writes in the background, and keeps its own mark.
        self.is_on = not getattr(trainer.args, "use_flash_ckpt", False)
        callbacks = reversed(trainer.callback_handler.callbacks)
        self.last_writer = next((callback for callback in callbacks if isinstance(callback, late_writers)), None)
        self.last_checkpoint: Path | None = None  # the last complete one that this loop saved
        self.last_step: int | None = None
        self._trainer, self._world = trainer, world
        self._unfinished: Path | None = None
        self._announcements: list[Callable[[], object]] = []
        self._rotations: list[Callable[[], object]] = []
        self._callbacks_follow = False

    def expect_callbacks(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Record that the `on_save` callbacks will follow a save inside this call."""
        self._callbacks_follow = True
        try:
            return original(*args, **kwargs)
        finally:
            self._callbacks_follow = False

    def save(self, original: Original, /, model: object, trial: object, *args: object, **kwargs: object) -> object:
        """Save into a marked folder. Pushing, linking and rotating wait until the checkpoint is complete."""
        trainer, world = self._trainer, self._world
        checkpoint = Path(trainer._get_output_dir(trial=trial)) / f"checkpoint-{trainer.state.global_step}"

        def begin(save_id: str) -> str:
            if trainer.args.should_save:
                atomic.begin(checkpoint, save_id)
            return save_id

        # Rank 0 goes first, so that the other nodes can tell whether they share its folder.
        save_id = world.broadcast_from_rank0(lambda: begin(uuid.uuid4().hex))
        world.run_and_share_errors(lambda: begin(save_id))
        self._unfinished, self._announcements, self._rotations = checkpoint, [], []
        with Patches() as patches:
            _defer(patches, trainer, "_push_from_checkpoint", self._announcements)
            _defer(patches, trainer, "_update_last_checkpoint_symlink", self._announcements)  # ms-swift 4
            _defer(patches, trainer, "_rotate_checkpoints", self._rotations)  # transformers 4
            _defer(patches, transformers.trainer, "rotate_checkpoints", self._rotations)
            result = original(model, trial, *args, **kwargs)  # it ends with a collective, once the plan is written
        if not (self.last_writer and self._callbacks_follow):
            self._finish()
        return result

    def finish_after(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Complete the checkpoint once the last callback that writes to it has run."""
        result = self._world.run_and_share_errors(lambda: original(*args, **kwargs))
        self._finish()
        return result

    def _finish(self) -> None:
        checkpoint, self._unfinished = self._unfinished, None
        if checkpoint is None:
            return
        keeps_folder = self._trainer.args.should_save
        # Shared storage too is flushed by every node, since each holds its own writes in its own memory.
        flushes = keeps_folder or self._world.local_rank == 0
        self._world.run_and_share_errors(lambda: atomic.flush(checkpoint) if flushes else None)
        self._world.run_and_share_errors(lambda: atomic.end(checkpoint) if keeps_folder else None)
        self.last_checkpoint, self.last_step = checkpoint, self._trainer.state.global_step
        for announce in self._announcements:
            announce()
        if keeps_folder:
            atomic.sweep(checkpoint.parent)
            self._rotate(checkpoint)

    def _rotate(self, newest: Path) -> None:
        """Run the trainer's own rotation, but over complete checkpoints only, and with this one as the newest."""

        def complete_ones(original: Original, /, *args: object, **kwargs: object) -> list[str]:
            paths = [path for path in original(*args, **kwargs) if atomic.condition(Path(path)) == "complete"]
            best = self._trainer.state.best_model_checkpoint
            return sorted(paths, key=lambda path: (Path(path) == newest, bool(best) and Path(path) == Path(best)))

        with Patches() as patches:
            if hasattr(self._trainer, "_sorted_checkpoints"):
                patches.wrap(self._trainer, "_sorted_checkpoints", complete_ones)
            else:
                patches.wrap(transformers.trainer_utils, "sort_checkpoints", complete_ones)
            for rotate in self._rotations:
                rotate()

    def remove(self, original: Original, /, path: str | bytes, *args: object, **kwargs: object) -> None:
        """Remove checkpoints safely. The trainer removes them in its rotation, and once more when the loop ends."""
        folder = Path(os.fsdecode(path))
        if atomic.is_checkpoint(folder) and folder.parent == Path(self._trainer.args.output_dir):
            atomic.remove(folder)
        else:
            original(path, *args, **kwargs)


def _defer(patches: Patches, owner: object, name: str, calls: list[Callable[[], object]]) -> None:
    def record(original: Original, /, *args: object, **kwargs: object) -> None:
        calls.append(functools.partial(original, *args, **kwargs))

    if hasattr(owner, name):
        patches.wrap(owner, name, record)


class Stateful(Protocol):
    """An object with state to save. Each has fields of its own in the one record."""

    def state_dict(self) -> Record: ...
    def load_state_dict(self, state: Record) -> None: ...


class RunState:
    """Saves and loads the state of all its `parts` as one file."""

    def __init__(self, world: World, parts: list[Stateful]) -> None:
        self.parts = parts
        self._world = world

    def save(self, checkpoint: Path, step: int, epoch: float | None) -> None:
        """Write the file on rank 0, and on each other node that has the folder. This is a collective."""
        record: Record = {"step": step, "epoch": epoch}
        for part in self.parts:
            record.update(part.state_dict())
        writes = self._world.is_rank0 or (self._world.local_rank == 0 and checkpoint.is_dir())
        self._world.run_and_share_errors(lambda: json_files.write(checkpoint / FILE, record) if writes else None)

    def load(self, checkpoint: Path) -> bool:
        """Load the file, or return False for a checkpoint that was made without trainfeed. This is a collective."""
        stored = self._world.broadcast_from_rank0(lambda: json_files.read(checkpoint / FILE))
        if stored is not None:
            with _named_if_damaged(checkpoint / FILE):
                for part in self.parts:
                    part.load_state_dict(stored)
        return stored is not None


@contextmanager
def _named_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainfeedError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TrainfeedError(f"{str(path)!r} is damaged ({error!r}). Restore it or delete it.") from error
