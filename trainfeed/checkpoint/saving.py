"""Orders a trainer's save: mark the folder, write and flush it, remove the mark, and only then remove older ones."""

import functools
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import transformers
from transformers import Trainer

from trainfeed.checkpoint import atomic
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches


class AtomicSaver:
    """Wraps the saves of one training loop, so that a kill at any moment leaves the last complete checkpoint."""

    def __init__(self, trainer: Trainer, world: World) -> None:
        self.last_checkpoint: Path | None = None  # the last complete one that this loop saved
        self.last_step: int | None = None
        self._trainer, self._world = trainer, world
        self._unfinished: Path | None = None
        self._announcements: list[Callable[[], object]] = []
        self._rotations: list[Callable[[], object]] = []
        self._has_late_writer = False
        self._callbacks_follow = False

    def install(self, patches: Patches, late_writers: tuple[type, ...]) -> None:
        """Wrap the save, after the callback has. `late_writers` are the callbacks whose `on_save` adds files to it."""
        trainer = self._trainer
        if getattr(trainer.args, "use_flash_ckpt", False):  # DLRover writes in the background, and keeps its own mark
            return
        patches.wrap(trainer, "_save_checkpoint", self._save)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._record_that_callbacks_follow)
        patches.wrap(shutil, "rmtree", self._remove)
        writers = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, late_writers)]
        if writers:
            self._has_late_writer = True
            patches.wrap(writers[-1], "on_save", self._finish_after)

    def _record_that_callbacks_follow(self, original: Original, /, *args: object, **kwargs: object) -> object:
        self._callbacks_follow = True
        try:
            return original(*args, **kwargs)
        finally:
            self._callbacks_follow = False

    def _save(self, original: Original, /, model: object, trial: object, *args: object, **kwargs: object) -> object:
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
        if not (self._has_late_writer and self._callbacks_follow):
            self._finish()
        return result

    def _finish_after(self, original: Original, /, *args: object, **kwargs: object) -> object:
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

    def _remove(self, original: Original, /, path: str | bytes, *args: object, **kwargs: object) -> None:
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
