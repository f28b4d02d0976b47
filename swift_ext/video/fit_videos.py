"""Applies `fit_videos` in ms-swift. A row's fit is computed each time it is encoded, before any frame is decoded."""

import copy
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from swift_ext.modules import swift_module, template_class
from trainfeed.reading import recording
from trainfeed.report.framework_terms import advise_fitting
from trainfeed.rows import fit_videos
from trainfeed.rows.fit_videos import Cell, Fits, Limit, VideoShape
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.row_errors import CannotFitError
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches, holding
from trainfeed.settings import Settings
from trainfeed.video.convert import Size
from trainfeed.video.frame_plan import spread

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template

_GENERATING = ("grpo", "gkd", "ppo")


@dataclass
class _Encoding:
    """One encoding of a row, with no length limit. It has several parts if the row is a pair."""

    fits: Fits = ()  # in the order in which the template fetches the videos; none for the row as it is
    shapes: list[list[VideoShape]] = field(default_factory=list)  # by part
    tokens: int = 0  # of the longest part
    size: Size | None = None  # of the fitted video that is being fetched

    @property
    def all_shapes(self) -> list[VideoShape]:
        return [shape for part in self.shapes for shape in part]


# The template's code lies between `encode` and the fetching of each video.
_encoding: ContextVar[_Encoding | None] = ContextVar("encoding", default=None)


def why_not(options: Mapping[str, object]) -> str | None:
    """Return why `fit_videos` cannot apply to a run with these arguments, or None. The template must be known."""
    if options.get("rlhf_type") in _GENERATING:
        return f"rlhf_type {options['rlhf_type']} generates its answers, and their length is not known in advance"
    if options.get("cached_dataset"):
        return "the rows of a cached_dataset were measured, and dropped, without it"
    if not _is_supported(template_class(str(options["template"]))):
        return f"it supports only the Qwen-VL templates, and this run's template is {options['template']}"
    return None


def refuse_if_unsupported(settings: Settings, options: Mapping[str, object]) -> None:
    """Refuse `fit_videos` if it is on and cannot apply to this run."""
    if settings.fit_videos and (because := why_not(options)):
        settings.refuse(["fit_videos"], because)


def _is_supported(kind: type) -> bool:
    return getattr(kind, "replace_tag", None) is swift_module("qwen_templates").Qwen2VLTemplate.replace_tag


def advice(template: "Template") -> str:
    """Return the advice to add to a message about a video row that is too long, or "" if fitting cannot help."""
    return f". {advise_fitting('ms-swift')}" if _is_supported(type(template)) else ""


def patch_qwen_utils(patches: Patches, module: ModuleType) -> None:
    """Make qwen-vl-utils read the fitted frames, at the fitted size."""
    patches.wrap_everywhere(module, "fetch_video", _fetch)
    patches.wrap(module, "smart_resize", _resize)


def encode_or_advise(original: Original, template: "Template", /, inputs: "StdTemplateInputs") -> object:
    """Encode a row. If it has video and is too long, add advice about `fit_videos` to the error."""
    try:
        return original(template, inputs)
    except swift_module("template").MaxLengthError as error:
        if inputs.videos and (more := advice(template)):
            error.args = (f"{str(error).rstrip('.')}{more}",)
        raise


def encode(original: Original, template: "Template", /, *args: object, **kwargs: object) -> object:
    """Encode a row, with its videos made small enough for `max_length`."""
    return _fitted(template, template.max_length, functools.partial(original, template, *args, **kwargs))


def encode_prompt(tokens: int, original: Original, template: "Template", /, *args: object, **kwargs: object) -> object:
    """Encode a prompt, with its videos fitted to `tokens`. The model may take more, so one that cannot fit is kept."""
    as_stock = functools.partial(original, template, *args, **kwargs)
    try:
        return _fitted(template, min(tokens, template.max_length or tokens), as_stock)
    except CannotFitError as error:
        console.say(f"A prompt's videos are left as they are, because {error}.", every_rank=True)
        return as_stock()


def _fitted(template: "Template", max_length: int | None, as_stock: Callable[[], object]) -> object:
    if max_length is None or not _is_supported(type(template)):
        return as_stock()
    limit, record = Limit("max_length", max_length), recording.current()

    def run(encoding: _Encoding) -> object:
        with holding(_encoding, encoding):
            return as_stock()

    def tokens_with(fits: Fits) -> int:
        with recording.count_only():
            run(tried := _Encoding(fits))
        return tried.tokens

    with recording.count_only() as dry_run:
        encoded = run(given := _Encoding())
    if given.tokens <= limit.tokens:
        if dry_run.reads and record.purpose != "count":  # it had no pixels
            return as_stock()
        record.reads += dry_run.reads
        return encoded
    if not given.all_shapes:
        return as_stock()
    fitted = _Encoding(fit_videos.fits_for(given.all_shapes, given.tokens, _cell(template), limit, tokens_with))
    encoded = run(fitted)
    if fitted.tokens > limit.tokens:
        raise CannotFitError(f"a video changed while it was fitted, and left {limit.passed_by(fitted.tokens)}")
    # The halves of a pair mostly have the same videos.
    parts = dict.fromkeys(tuple(zip(*part, strict=True)) for part in zip(given.shapes, fitted.shapes, strict=True))
    record.fits.append(fit_videos.describe(limit, given.tokens, fitted.tokens, [one for part in parts for one in part]))
    return encoded


def _cell(template: "Template") -> Cell:
    patches = template.processor.image_processor
    return Cell(patches.temporal_patch_size, patches.patch_size * patches.merge_size)


def encode_part(original: Original, template: "Template", /, inputs: "StdTemplateInputs") -> object:
    """Encode a row, or one half of a pair. While `encode` looks for a fit, use no length limit and count tokens."""
    encoding = _encoding.get()
    if encoding is None:
        return original(template, inputs)
    unlimited = copy.copy(template)
    vars(unlimited).update(vars(template), max_length=None)  # its own way of copying leaves the model out
    encoding.shapes.append([])
    try:
        encoded = original(unlimited, inputs)
    except Exception:
        encoding.shapes, encoding.tokens = [], 0  # `encode` tries again, from the first part
        raise
    encoding.tokens = max(encoding.tokens, len(encoded["input_ids"]))
    return encoded


def _fetch(original: Original, /, element: Row, *args: object, **kwargs: object) -> object:
    encoding = _encoding.get()
    if encoding is None:
        return original(element, *args, **kwargs)
    fit = encoding.fits[len(encoding.all_shapes)] if encoding.fits else None
    chosen = None
    if fit and isinstance(element["video"], str):
        element = {**{name: value for name, value in element.items() if name != "fps"}, "nframes": fit.frames}
    elif fit and fit.frames < len(element["video"]):
        chosen = spread(len(element["video"]), fit.frames).tolist()
        element = _with_frames(element, chosen)
    encoding.size = (fit.height, fit.width) if fit else None
    try:
        fetched = original(element, *args, **kwargs)
    finally:
        encoding.size = None
    video, _ = fetched
    if isinstance(video, tuple):
        video, metadata = video
        if chosen:  # the frames that stay keep their times
            metadata["frames_indices"] = chosen
    encoding.shapes[-1].append(VideoShape(len(video), *video.shape[-2:]))
    return fetched


def _with_frames(element: Row, chosen: list[int]) -> Row:
    frames, fps = element["video"], element["sample_fps"]
    fewer = {"video": [frames[at] for at in chosen], "sample_fps": fps * len(chosen) / len(frames)}
    return {"raw_fps": fps, **element, **fewer}


def _resize(original: Original, /, *args: object, **kwargs: object) -> object:
    """Return the fitted size. It is not set in the element, because the limits for images would override it there."""
    encoding = _encoding.get()
    return encoding.size if encoding and encoding.size else original(*args, **kwargs)
