"""Applies `fit_videos`: finds a row's fit while it is tokenized, and makes the Qwen-VL plugins read that shape."""

import copy
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from llamafactory_ext.video import av_facade
from llamafactory_ext.video.media_hooks import with_frame_lists
from trainfeed.reading import recording
from trainfeed.report.framework_terms import advise_fitting
from trainfeed.rows import fit_videos, video_names
from trainfeed.rows.fit_videos import Cell, Fits, Limit, VideoShape
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import CannotFitError
from trainfeed.runtime import packages
from trainfeed.runtime.patching import Original
from trainfeed.video.frame_plan import spread

if TYPE_CHECKING:
    from llamafactory.data.mm_plugin import Qwen2VLPlugin
    from llamafactory.data.processor import DatasetProcessor

ENCODE = "_encode_data_example"
Encoded = tuple[list[int], ...]  # token ids, then labels and whatever else the stage needs
COUNTS_TOKENS = "_get_qwen_video_grid_metadata"  # from version 0.9.5


def why_not(template: str | None) -> str | None:
    """Return why `fit_videos` cannot apply to the template of this name, or None if it can."""
    plugins = packages.module("llamafactory.data.mm_plugin")
    plugin = getattr(packages.module("llamafactory.data.template").TEMPLATES.get(template), "mm_plugin", None)
    if type(plugin) is getattr(plugins, "Qwen3VLPlugin", None):
        if not hasattr(plugin, COUNTS_TOKENS):
            return "LLaMA-Factory before 0.9.5 would give fewer frames of Qwen3-VL the timestamps of a shorter video"
    elif type(plugin) is not plugins.Qwen2VLPlugin:
        return f"it supports only the Qwen-VL templates, and this run's template is {template}"
    return None


def advice(processor: "DatasetProcessor", fields: Row) -> str:
    """Return the advice to add to a message about a row that is too long, or "" if fitting cannot help."""
    can_help = fields["videos"] and not why_not(processor.data_args.template)
    return f". {advise_fitting('LLaMA-Factory')}" if can_help else ""


def without_limit(processor: "DatasetProcessor", **changes: object) -> "DatasetProcessor":
    """Return a copy of the processor with no length limit, and with `changes` to its data arguments."""
    unlimited = copy.copy(processor)
    unlimited.data_args = copy.copy(processor.data_args)
    vars(unlimited.data_args).update(cutoff_len=sys.maxsize, **changes)
    vars(unlimited).pop(ENCODE, None)
    return unlimited


def limited_length(processor: "DatasetProcessor", encoded: Encoded) -> int:
    """Return the length that `cutoff_len` is compared with."""
    lengths = [len(part) for part in encoded if isinstance(part, list)]
    return sum(lengths) if type(processor).__name__.startswith("Unsupervised") else max(lengths)


def encode(processor: "DatasetProcessor", fields: Row) -> Encoded:
    """Return the row's tokens, uncut. Videos that had to shrink are marked in `fields["videos"]`, in place."""
    limit, videos = Limit("cutoff_len", processor.data_args.cutoff_len), fields["videos"]
    unlimited = without_limit(processor)
    tried: dict[Fits, Encoded] = {}

    def marked(fits: Fits) -> list[object]:
        return [video_names.with_fit(video, fit) for video, fit in zip(videos, fits, strict=True)]

    def tokens_with(fits: Fits) -> int:
        tried[fits] = _encoded(unlimited, {**fields, "videos": marked(fits)})
        return limited_length(processor, tried[fits])

    as_given = (None,) * len(videos)
    tokens = tokens_with(as_given)
    if tokens <= limit.tokens:
        return tried[as_given]
    before = _shapes(processor, videos)
    fits = fit_videos.fits_for(before, tokens, _cell(processor), limit, tokens_with)
    videos[:] = marked(fits)
    changes = zip(before, _shapes(processor, videos), strict=True)
    recording.current().fits.append(fit_videos.describe(limit, tokens, limited_length(processor, tried[fits]), changes))
    return tried[fits]


def encode_for_kto(processor: "DatasetProcessor", fields: Row) -> Encoded:
    """Encode a row whose prompt also gets a neighbour's answer. Only that answer is cut, and only if no fit works."""
    try:
        return encode(processor, fields)
    except CannotFitError:
        encode(processor, {**fields, "kl_response": fields["response"]})
    limit = Limit("cutoff_len", processor.data_args.cutoff_len)
    ids, labels, kl_ids, kl_labels, *rest = _encoded(without_limit(processor), fields)
    recording.current().cuts.append(
        f"with the answer that KTO borrows from a neighbour, {limit.passed_by(len(kl_ids))}"
    )
    return ids, labels, kl_ids[: limit.tokens], kl_labels[: limit.tokens], *rest


def _encoded(processor: "DatasetProcessor", fields: Row) -> Encoded:
    encoded: Encoded = getattr(processor, ENCODE)(**with_frame_lists(fields))
    return encoded


def _cell(processor: "DatasetProcessor") -> Cell:
    patches = processor.processor.video_processor
    return Cell(patches.temporal_patch_size, patches.patch_size * patches.merge_size)


def _shapes(processor: "DatasetProcessor", videos: Sequence[object]) -> list[VideoShape]:
    plugin, tools = processor.template.mm_plugin, processor.processor
    frames, side = tools.video_processor.temporal_patch_size, tools.video_processor.patch_size
    shapes = []
    for video in map(video_names.restore_frames, videos):
        counted = getattr(plugin, COUNTS_TOKENS)([video], tools) if hasattr(plugin, COUNTS_TOKENS) else None
        [(steps, rows, columns)] = (counted or plugin._get_mm_inputs([], [video], [], tools))["video_grid_thw"].tolist()
        shapes.append(VideoShape(steps * frames, rows * side, columns * side))
    return shapes


def read_fitted(original: Original, plugin: "Qwen2VLPlugin", /, videos: Sequence[object], **options: float) -> Row:
    """Read each video in its fitted shape. The wrappers further in get the names without their fit marks."""
    joined: Row = original(plugin, [], **options)
    for video, fit in map(video_names.split_fit, videos):
        if fit is None:
            read = original(plugin, [video], **options)
        elif isinstance(video, list):
            read = _read_list(original, plugin, video, fit, options)
        else:
            frames = min(fit.frames, options["video_maxlen"])
            own = {"video_maxlen": frames, "image_min_pixels": 0, "image_max_pixels": sys.maxsize}
            with av_facade.resizing((fit.height, fit.width)):
                read = original(plugin, [video], **{**options, **own})
        for name, values in read.items():
            joined[name] += values
    return joined


def _read_list(original: Original, plugin: "Qwen2VLPlugin", frames: list[object], fit: VideoShape, options: Row) -> Row:
    """Read a list of frames in its fitted shape. The frames that stay keep their times."""
    chosen, fps = spread(len(frames), min(fit.frames, len(frames))).tolist(), options["video_fps"]
    read: Row = original(plugin, [[frames[at] for at in chosen]], **options)
    own = {
        "videos": [frame.resize((fit.width, fit.height)) for frame in read["videos"][0]],
        "fps_per_video": fps * len(chosen) / len(frames),
        "durations": len(frames) / fps,
        "frames_indices": chosen,
    }
    return {name: [own[name]] if name in own else values for name, values in read.items()}


def count_fitted(original: Original, plugin: "Qwen2VLPlugin", /, videos: Sequence[object], processor: Any) -> Any:
    """Return the token grids of the fitted videos, or None to make the plugin count from the frames themselves."""
    counts = []
    for video, fit in map(video_names.split_fit, videos):
        if fit is None:
            counts.append(original(plugin, [video], processor))
            continue
        frames = min(fit.frames, processor.video_maxlen)
        own = {"video_maxlen": frames, "video_min_pixels": 0, "video_max_pixels": sys.maxsize}
        with av_facade.resizing((fit.height, fit.width)):
            counts.append(original(plugin, [video], SimpleNamespace(**{**vars(processor), **own})))
    if not counts or None in counts:
        return None
    return {
        **counts[0],
        "video_grid_thw": torch.cat([count["video_grid_thw"] for count in counts]),
        "frames_indices": [indices for count in counts for indices in count["frames_indices"]],
    }
