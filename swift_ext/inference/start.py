"""Switches trainfeed on in a pipeline that answers or exports. One that answers gets the patches of `SwiftSession`.

These are made besides:

    A merge's save_checkpoint, main              start    Write the record into the new model
    Qwen3-Omni's get_rope_index                  start    Round the positions down, as in training
    The data loaders, _prepare_val_dataset       batch    Load the rows as training does, and keep a place for bad ones
    infer, infer_single, infer_dataset           batch    Give a bad row a result, and list such rows at the end
    Template._preprocess_inputs                  server   Refuse what only our reader could open
    SwiftDeploy._materialize_media (version 4)   server   Check and download a segment's file, and keep its fragment
    infer_async (version 3)                      server   Answer a bad request; stock never answers any request again
"""

import os
from typing import Any

from swift_ext.modules import swift_module
from trainfeed.inference import limits, record
from trainfeed.inference.as_trained import as_trained
from trainfeed.inference.limits import SWIFT, Limits
from trainfeed.inference.record import VideoRecord
from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original, Patches
from trainfeed.settings import Settings

# ms-swift computes each of these from a limit in pixels, unless it is set itself.
_FROM_PIXELS = {
    "VIDEO_MAX_TOKEN_NUM": "VIDEO_MAX_PIXELS",
    "VIDEO_MIN_TOKEN_NUM": "VIDEO_MIN_PIXELS",
    "IMAGE_MAX_TOKEN_NUM": "MAX_PIXELS",
    "IMAGE_MIN_TOKEN_NUM": "MIN_PIXELS",
}
_OMNI_POSITIONS = (
    "transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe",
    "Qwen3OmniMoeThinkerForConditionalGeneration.get_rope_index",
)


def _records(args: Any) -> list[VideoRecord | None]:
    """Return the record of each model that the arguments name. A server can have several adapters."""
    adapters = [*args.adapters[-1:], *getattr(args, "adapter_mapping", {}).values()]
    return [record.find(folder) for folder in adapters or filter(None, [args.ckpt_dir or args.model_dir])] or [None]


def _write_into(folder: str | None, trained: VideoRecord | None) -> None:
    if trained and folder and os.path.isdir(folder) and swift_module("utils").is_master():
        trained.write(folder)


def _write_into_merges(patches: Patches, trained: VideoRecord | None) -> None:
    """Give a merge the record at once. It may be in a folder of its own, and then be quantized or pushed to a hub."""

    def save(original: Original, /, model: object, processor: object, folder: str, **kwargs: object) -> None:
        original(model, processor, folder, **kwargs)
        _write_into(folder, trained)

    patches.wrap(swift_module("merge_lora"), "save_checkpoint", save)


def export(original: Original, pipeline: Any) -> object:
    """Run an export, and write the model's record into each model that it makes."""
    args, trained = pipeline.args, _records(pipeline.args)[0]
    with Patches() as patches:
        _write_into_merges(patches, trained)
        result = original(pipeline)
    _write_into(None if getattr(args, "to_cached_dataset", False) else args.output_dir, trained)
    return result


def switch_on(args: Any, max_length: int | None, serves: bool) -> None:
    """Open the session before the model loads. `max_length` is the user's own, since ms-swift has filled in its own."""
    from swift_ext.inference import batch, server
    from swift_ext.patches import SwiftSession
    from swift_ext.video import families, fit_videos

    trained, *others = _records(args)
    given = limits.in_force(SWIFT, {"max_pixels": args.max_pixels, "max_length": max_length})
    why_no_fit = fit_videos.why_not({"template": args.template})
    if args.infer_backend not in ("transformers", "pt"):
        why_no_fit = f"{args.infer_backend} counts a video's tokens itself"
    reading = as_trained(trained, Settings.load(), SWIFT, given, serves, why_no_fit)

    session = SwiftSession(reading.settings)
    session.takes_media = bool(args.model_meta.is_multimodal)
    session.prompt_limit = max_length or reading.limits.get("max_length") or args.max_length
    session.open()
    args.max_pixels = reading.limits.get("max_pixels", args.max_pixels)
    for name, value in _variables(reading.limits, given, trained.limits if trained else {}).items():
        session.patches.register(os.environ, name, str(value))
    _write_into_merges(session.patches, trained)
    if trained and trained.framework == SWIFT:
        session.patches.wrap_on_import(*_OMNI_POSITIONS, families.whole_positions)
    if args.val_dataset and not args.stream:
        args.streaming = False  # stock fails on a stream here, since it needs the number of rows
    if serves:
        server.install(session.patches, args)
    elif not args.eval_human:
        batch.BatchInference(session, args).install()

    session.announce(f"{SWIFT} {packages.version_of('swift')}")
    if session.takes_media:
        console.say(*reading.lines)
        if any(other != trained for other in others):
            console.say("The adapters were trained to read video in different ways. All of them get the first one's.")


def _variables(inherited: Limits, given: Limits, trained: Limits) -> Limits:
    """Return the variables to set. A limit in tokens is left out where it would override the user's limit in pixels."""
    changed = {name for name, value in given.items() if trained.get(name) != value}
    return {
        name: value for name, value in inherited.items() if name.isupper() and _FROM_PIXELS.get(name) not in changed
    }
