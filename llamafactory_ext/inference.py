"""Makes `do_predict`, `chat` and `api` read video as the model was trained, and `export` keep the record of it."""

import copy
import inspect
import io
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from llamafactory_ext.video import fit_videos
from trainfeed.errors import TrainfeedError, VideoError
from trainfeed.inference import record
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import row_errors
from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original, Patches
from trainfeed.video.sources import arrow_refs

_MAX_STREAM_BYTES = 1 << 30
_METADATA = "video_metadata"  # of Qwen3-VL. `generate` refuses it, and its times are in the tokens already
_SECONDS = ("second_per_grid_ts", "video_second_per_grid")  # between two grids, from which time positions are computed


def find_record(model_args: Any) -> record.VideoRecord | None:
    """Return the record of the last adapter, or of the model if there is no adapter."""
    hub = {"revision": model_args.model_revision, "token": model_args.hf_hub_token, "cache_dir": model_args.cache_dir}
    if model_args.adapter_name_or_path:
        return record.find(model_args.adapter_name_or_path[-1], model_args.adapter_folder or "", **hub)
    return record.find(packages.module("llamafactory.extras.misc").try_download_model_from_other_hub(model_args), **hub)


def load_for_export(original: Original, /, tokenizer: object, model_args: Any, *args: Any, **kwargs: Any) -> object:
    """Load the model, and make it save its record too. A push to the Hub saves it again, to another folder."""
    found = None
    try:
        found = find_record(model_args)
    except TrainfeedError as error:
        console.say(f"The export gets no {record.FILE}. {error}")
    model = original(tokenizer, model_args, *args, **kwargs)

    def save(save_pretrained: Original, /, save_directory: str, *args: object, **kwargs: object) -> object:
        result = save_pretrained(save_directory, *args, **kwargs)
        if found:
            found.write(save_directory)
        else:
            Path(save_directory, record.FILE).unlink(missing_ok=True)  # that of an earlier export
        return result

    Patches().wrap(model, "save_pretrained", save)
    return model


def pin_paths(original: Original, /, request: object) -> tuple[object, ...]:
    """Replace each path in a request by the real path that the server has checked.

    The reader could take a file's relative name for something else, such as a reference to bytes of another file.
    """
    *rest, videos, audios = original(request)
    pinned = [own and [os.path.realpath(it) if isinstance(it, str) else it for it in own] for own in (videos, audios)]
    return *rest, *pinned


def encode_prompt(
    session: ReadingSession, data_args: object, serves: bool, original: Original, /, *args: Any, **kwargs: Any
) -> object:
    """Encode a chat's prompt as training would. A server answers a bad video with status 400, and the reason."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if not call.arguments.get("videos"):
        return original(*args, **kwargs)
    try:
        with recording.record(share=True):  # the plugins read each video twice
            return _encode(session, data_args, original, call.arguments)
    except Exception as error:
        if serves and row_errors.is_a_bad_row(error):
            raise packages.module("fastapi").HTTPException(400, console.plain(str(error))) from error
        raise


def _encode(session: ReadingSession, data_args: object, original: Original, given: dict[str, Any]) -> object:
    # Requests may run at the same time, so each patches copies of its own.
    template, processor, fits = copy.copy(given["template"]), copy.copy(given["processor"]), session.settings.fit_videos
    template.mm_plugin = copy.copy(template.mm_plugin)
    if hasattr(processor, "video_processor"):
        vars(processor)["video_processor"] = copy.copy(processor.video_processor)
    seconds: dict[str, object] = {}

    def fit(process: Original, /, messages: Any, images: Any, videos: Any, audios: Any, _: object) -> object:
        kind = packages.module("llamafactory.data.processor").UnsupervisedDatasetProcessor
        row = {"prompt": messages, "response": [], "system": given.get("system"), "tools": given.get("tools")}
        row.update(images=images, videos=videos, audios=audios)
        try:
            with recording.count_only():
                fit_videos.encode(kind(given["template"], given["tokenizer"], processor, data_args), row)
        except row_errors.CannotFitError as error:  # stock has no limit here, and would answer
            console.say(f"fit_videos leaves a prompt as it is: {error}.")
        return process(messages, images, videos, audios, processor)

    def keep_seconds(get: Original, /, **kwargs: object) -> object:
        inputs = get(**kwargs)
        inputs.pop(_METADATA, None)
        # The engine would round them to the model's dtype, which moves the positions.
        seconds.update({name: inputs.pop(name) for name in _SECONDS if name in inputs})
        return inputs

    with Patches() as patches:
        patches.wrap(template.mm_plugin, "process_messages", fits and fit)
        patches.wrap(template.mm_plugin, "get_mm_inputs", keep_seconds)
        own = {"template": template, "processor": processor, "videos": list(map(partial(_kept, fits), given["videos"]))}
        inputs, length = original(**{**given, **own})
    return {**inputs, **seconds}, length


def _kept(needs_name: bool, video: Any) -> object:
    """Return a video that can be read more than once. A fit can only be written into a name."""
    if not hasattr(video, "read"):
        return os.fspath(video) if isinstance(video, os.PathLike) else video
    if not video.seekable():
        video = io.BytesIO(data := video.read(_MAX_STREAM_BYTES + 1))
        if len(data) > _MAX_STREAM_BYTES:
            raise VideoError.unreadable("<download>", f"it is larger than {_MAX_STREAM_BYTES >> 30} GiB")
    video.seek(0)
    return arrow_refs.holding(video.read(), "<the request's video>") if needs_name else video


def drop_metadata(original: Original, trainer: object, /, model: object, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a step of prediction without Qwen3-VL's metadata."""
    inputs.pop(_METADATA, None)
    return original(trainer, model, inputs, *args, **kwargs)


def _with_token_types(model: Any, ids: torch.Tensor | None, inputs: dict[str, Any]) -> dict[str, Any]:
    if inputs.get("mm_token_type_ids") is not None or ids is None or ids.dim() != 2:
        return inputs
    types = torch.zeros_like(ids)
    for number, kind in enumerate(("image", "video"), 1):
        if inputs.get(f"{kind}_grid_thw") is not None:  # without it, the model could not place these tokens
            types.masked_fill_(ids == getattr(model.config, f"{kind}_token_id"), number)
    return {**inputs, "mm_token_type_ids": types}


def generation_positions(original: Original, model: Any, /, inputs_tensor: Any, model_kwargs: dict[str, Any]) -> object:
    """Say which tokens are media, as the collator does in training. Or else `generate` gives them text positions."""
    ids = model_kwargs.get("input_ids", inputs_tensor)
    return original(model, inputs_tensor, _with_token_types(model, ids, model_kwargs))


def forward_positions(original: Original, model: Any, /, *args: object, **kwargs: Any) -> object:
    """Do the same in a forward pass. With `predict_with_generate`, the collator gives no positions even in training."""
    if "mm_token_type_ids" in kwargs:
        kwargs = _with_token_types(model, kwargs.get("input_ids"), kwargs)
    return original(model, *args, **kwargs)
