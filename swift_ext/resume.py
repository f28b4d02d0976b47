"""Chooses the checkpoint that ms-swift resumes from before it loads anything, and lets a stopped run start again."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from swift_ext.modules import swift_module
from trainfeed.checkpoint import atomic
from trainfeed.errors import Stopped, TrainfeedError
from trainfeed.runtime.patching import Original
from trainfeed.trainer.attachment import FrameworkSession

if TYPE_CHECKING:
    from swift.pipelines.train.sft import SwiftSft


def install(session: FrameworkSession) -> None:
    """Resume only from a complete checkpoint. `output_dir` as the checkpoint means the last one, if there is one."""

    def choose_checkpoint(original: Original, pipeline: "SwiftSft", /, *given: object, **named: object) -> object:
        args, training = pipeline.args, pipeline.args.training_args
        if args.resume_only_model and args.ignore_data_skip:  # it takes the weights alone, from any folder
            if args.resume_from_checkpoint and (Path(args.resume_from_checkpoint) / atomic.MARK).exists():
                atomic.require_whole(Path(args.resume_from_checkpoint), session.ranks_so_far(training))
            return original(pipeline, *given, **named)
        if not args.resume_only_model and _is_same(args.resume_from_checkpoint, args.output_dir):
            # ms-swift has no value that means "the last one, if there is any", which a requeued job needs.
            complete = atomic.choose(Path(args.output_dir), session.ranks_so_far(training))
            args.resume_from_checkpoint = training.resume_from_checkpoint = str(complete) if complete else None
        session.before_model_loads(training)
        return original(pipeline, *given, **named)

    session.patches.wrap(swift_module("sft").SwiftSft, "_prepare_model_tokenizer", choose_checkpoint)
    session.patches.wrap(swift_module("sft").SwiftSft, "_save_trainer_state", _unless_stopped)


def _unless_stopped(original: Original, /, *args: object, **kwargs: object) -> object:
    """Skip this call, which ms-swift makes in a `finally`, after a stop or one of our errors.

    It would push to the hub, and make the links `last` and `best`, which it cannot make twice.
    """
    return None if isinstance(sys.exc_info()[1], Stopped | TrainfeedError) else original(*args, **kwargs)


def _is_same(checkpoint: str | None, output_dir: str) -> bool:
    return checkpoint is not None and Path(checkpoint).resolve() == Path(output_dir).resolve()
