"""Adds records to a `tokenized_path`: the settings that its video tokens depend on, and the ids of its rows."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llamafactory_ext.video.media_hooks import PACK
from trainfeed.checkpoint import atomic
from trainfeed.errors import DataError, VideoError
from trainfeed.reading import audio_spans, recording
from trainfeed.reading.media_files import MediaError
from trainfeed.reading.reader import Reader, display_name
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import media_columns
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console, json_files, upgrade
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original
from trainfeed.video.formats.frame_folder import DEFAULT_FPS
from trainfeed.video.track import Track

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from llamafactory.data.data_utils import DatasetModule
    from llamafactory.hparams import ModelArguments

FILE, IDS = "trainfeed_tokens.json", "trainfeed_rows.npz"
_PACKS = "trainfeed_packs"
_VIDEOS = "video_fingerprints"  # in IDS
_VIDEO_ARGUMENTS = ("video_fps", "video_maxlen", "video_max_pixels", "video_min_pixels")
_MPEG_TS = (".ts", ".m2ts", ".mts")
_TOLERANCE_S = 0.5


def save(original: Original, parts: "DatasetDict", /, path: str, *args: object, **kwargs: object) -> None:
    """Store the `PACK` column separately. Stock may load this path, and its collator would fail on that column."""
    packed = {name: part for name, part in parts.items() if PACK in part.column_names}
    plain = {name: part.remove_columns(PACK) for name, part in packed.items()}
    original(type(parts)({**parts, **plain}), path, *args, **kwargs)
    for name, part in packed.items():
        part.select_columns(PACK).save_to_disk(Path(path) / _PACKS / name)


def load(original: Original, /, path: str) -> "Dataset | DatasetDict":
    """Load the tokens, with the `PACK` column that `save` has stored beside them."""
    parts = original(path)
    for folder in Path(path).glob(f"{_PACKS}/*"):
        parts[folder.name] = parts[folder.name].add_column(PACK, original(folder).data.column(PACK))
    return parts


def _basis(tokens_key: str, model_args: "ModelArguments") -> Record:
    return {"the video reader": tokens_key, **{name: getattr(model_args, name) for name in _VIDEO_ARGUMENTS}}


def splits(module: "DatasetModule") -> dict[str, "Dataset"]:
    """Return the splits that have a length, by name."""
    parts, evaluation = {"train": module.get("train_dataset")}, module.get("eval_dataset")
    if isinstance(evaluation, dict):
        parts.update({f"eval_{name}": part for name, part in evaluation.items()})
    else:
        parts["eval"] = evaluation
    return {name: part for name, part in parts.items() if hasattr(part, "__len__")}


def stamp(
    path: str, tokens_key: str, model_args: "ModelArguments", module: "DatasetModule", provenance: Provenance
) -> None:
    """Write the video settings, row ids and video fingerprints into a new `tokenized_path`."""
    arrays: dict[str, Any] = {"spread": provenance.spread}
    for name, dataset in splits(module).items():
        row_ids = provenance.row_ids_of(dataset, name == "train")
        arrays[f"{name}.ids"] = row_ids.ids
        if row_ids.starts is not None:
            arrays[f"{name}.starts"] = row_ids.starts
    if reader := ReadingSession.current().reader:
        arrays[_VIDEOS] = reader.tokenized.table
    np.savez(Path(path) / IDS, **arrays)
    atomic.flush(Path(path))  # a later run trusts the folder once it has the next file
    json_files.write(Path(path) / FILE, {"basis": _basis(tokens_key, model_args), **provenance.state_dict()})


def check(path: str, tokens_key: str, model_args: "ModelArguments") -> None:
    """Refuse a `tokenized_path` whose video tokens were made with another reader or other video arguments."""
    from datasets import load_from_disk

    now, stored = _basis(tokens_key, model_args), json_files.read(Path(path) / FILE)
    then = stored["basis"] if stored else {**now, "the video reader": "stock"}
    changed = [f"{name} was {then[name]} and is {now[name]}" for name in now if then[name] != now[name]]
    if not changed:
        return
    loaded = load_from_disk(path)
    if any(Samples(part).has_videos for part in (loaded.values() if isinstance(loaded, dict) else [loaded])):
        raise DataError(
            f"tokenized_path {path!r} is stale: {'; '.join(changed)}. Its video tokens would not match the frames. "
            "Delete it, or give another path."
        )


def require_its_videos(path: str, module: "DatasetModule") -> None:
    """Refuse the path if a video that came as bytes is gone. Those videos are in the `datasets` cache, not here."""
    for dataset in splits(module).values():
        if gone := media_columns.missing_file(dataset, "videos"):
            raise DataError(
                f"tokenized_path {path!r} refers to videos in {gone!r}, a file in the cache of `datasets` that is "
                "gone or has changed. Restore that file, or delete the tokenized_path."
            )


def restore(path: str, module: "DatasetModule", provenance: Provenance, processor: object) -> None:
    """Load what `stamp` wrote. Refuse the path if an older release tokenized it wrongly."""
    if (stored := json_files.read(Path(path) / FILE)) is None:
        return
    provenance.load_state_dict(upgrade.tokenized_rows(stored))
    with np.load(Path(path) / IDS) as arrays:
        provenance.spread = arrays["spread"]
        if reader := ReadingSession.current().reader:
            if _VIDEOS in arrays:
                reader.tokenized.table = arrays[_VIDEOS]
            elif with_video := [dataset for dataset in splits(module).values() if Samples(dataset).has_videos]:
                for dataset in with_video:
                    if why := _why_old_tokens_are_wrong(dataset, processor, reader):
                        raise DataError(f"tokenized_path {path!r} is stale: {why}. Delete it, or give another path.")
                console.say(
                    f"tokenized_path {path!r} is from an older trainfeed, so a video that has changed since then "
                    "cannot be noticed. Delete it to have it made again."
                )
        for name, dataset in splits(module).items():
            row_ids = SampleRowIds(provenance.catalog, arrays[f"{name}.ids"], arrays.get(f"{name}.starts"))
            provenance.remember(dataset, row_ids, name == "train")


def _why_old_tokens_are_wrong(dataset: "Dataset", processor: object, reader: Reader) -> str | None:
    """Return what releases up to 0.2.0 have tokenized wrongly in these rows, or None if the tokens are right."""
    streams: set[str] = set()
    for row in dataset.select_columns(["videos", "audios"]):
        videos, audios = row["videos"] or [], row["audios"] or []
        in_video = list(zip(audios, videos, strict=False)) if getattr(processor, "use_audio_in_video", False) else []
        if in_video and "Qwen3" in type(processor).__name__:
            return "it has Qwen3-Omni's video and audio tokens in the wrong order"
        if audio_spans.paired(audios, videos) != audios or any(_is_out_of_step(*pair, reader) for pair in in_video):
            return "it has sound that does not cover the same span as its video"
        streams.update(video for video in videos if isinstance(video, str) and video.lower().endswith(_MPEG_TS))
    joined = next((name for name in sorted(streams) if _is_joined(name, reader)), None)
    return joined and f"it has wrong times for {display_name(joined)!r}, whose clock jumps"


def _is_out_of_step(audio: str, video: str, reader: Reader) -> bool:
    with contextlib.suppress(VideoError, MediaError), recording.record("count"):
        return audio_spans.of_track(reader, audio, video, DEFAULT_FPS) != audio
    return False  # the run itself reports a file that cannot be read


def _is_joined(name: str, reader: Reader) -> bool:
    """Return whether the file's first and last times disagree with the length of its frames."""
    with contextlib.suppress(VideoError), recording.record("count"), reader.open(name, "first") as video:
        with contextlib.closing(Track(video.source, "first")) as track:
            seconds = (track.stream.duration or 0) * track.stream.time_base
        return bool(abs(seconds - video.index.duration) > _TOLERANCE_S)
    return False
