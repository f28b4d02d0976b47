"""Chooses the checkpoint that LLaMA-Factory resumes from, before it loads anything."""

from pathlib import Path

from transformers import TrainingArguments

from trainfeed.checkpoint import atomic
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.trainer.attachment import FrameworkSession


def install(session: FrameworkSession, args: TrainingArguments) -> None:
    """Resume only from a complete checkpoint, and name the callbacks that add files to a checkpoint."""
    is_chosen = False

    def last_complete(_: Original, folder: str, /) -> str | None:
        complete = atomic.choose(Path(folder), session.ranks_so_far(args))
        return str(complete) if complete else None

    def choose_checkpoint(original: Original, /, *given: object, **named: object) -> object:
        nonlocal is_chosen
        if args.do_train and not is_chosen:
            is_chosen = True
            session.before_model_loads(args)
        return original(*given, **named)

    session.patches.wrap(packages.module("llamafactory.hparams.parser"), "get_last_checkpoint", last_complete)
    # Each stage starts with this, ahead of the dataset and the model.
    session.patches.wrap_everywhere(packages.module("llamafactory.model.loader"), "load_tokenizer", choose_checkpoint)
    callbacks = packages.module("llamafactory.train.callbacks")
    session.late_writers = (callbacks.FixValueHeadModelCallback, callbacks.SaveProcessorCallback)
