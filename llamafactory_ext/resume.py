"""Settles which checkpoint LLaMA-Factory resumes from, before it loads anything."""

from pathlib import Path

from transformers import TrainingArguments

from trainfeed.checkpoint import atomic
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.trainer.attachment import FrameworkSession


def install(session: FrameworkSession, args: TrainingArguments) -> None:
    is_settled = False

    def last_whole(_: Original, folder: str, /) -> str | None:
        whole = atomic.choose(Path(folder), session.ranks_so_far(args))
        return str(whole) if whole else None

    def settle(original: Original, /, *given: object, **named: object) -> object:
        nonlocal is_settled
        if args.do_train and not is_settled:
            is_settled = True
            session.before_model_loads(args)
        return original(*given, **named)

    session.patches.wrap(packages.module("llamafactory.hparams.parser"), "get_last_checkpoint", last_whole)
    # Each stage starts with this, ahead of the dataset and the model.
    session.patches.wrap_everywhere(packages.module("llamafactory.model.loader"), "load_tokenizer", settle)
    callbacks = packages.module("llamafactory.train.callbacks")
    session.late_writers = (callbacks.FixValueHeadModelCallback, callbacks.SaveProcessorCallback)
