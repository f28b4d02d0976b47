"""Adds records to a `tokenized_path`: the settings that its video tokens depend on, and the ids of its rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llamafactory_ext.data import old_tokens
from llamafactory_ext.video.media_hooks import PACK
from trainfeed.checkpoint import atomic
from trainfeed.errors import DataError
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.columns import video_bytes
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console, json_files, packages, upgrade
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original, Patches

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from llamafactory.data.data_utils import DatasetModule
    from llamafactory.hparams import ModelArguments

FILE, IDS = "trainfeed_tokens.json", "trainfeed_rows.npz"
_PACKS = "trainfeed_packs"
_VIDEOS = "video_fingerprints"  # in IDS
_VIDEO_ARGUMENTS = ("video_fps", "video_maxlen", "video_max_pixels", "video_min_pixels")


def install(patches: Patches) -> None:
    """Store the `PACK` column separately. Stock may load this path, and its collator would fail on that column."""
    loader = packages.module("llamafactory.data.loader")
    patches.wrap(loader.DatasetDict, "save_to_disk", _save)
    patches.wrap(loader, "load_from_disk", _load)


def _save(original: Original, parts: "DatasetDict", /, path: str, *args: object, **kwargs: object) -> None:
    packed = {name: part for name, part in parts.items() if PACK in part.column_names}
    plain = {name: part.remove_columns(PACK) for name, part in packed.items()}
    original(type(parts)({**parts, **plain}), path, *args, **kwargs)
    for name, part in packed.items():
        part.select_columns(PACK).save_to_disk(Path(path) / _PACKS / name)


def _load(original: Original, /, path: str) -> "Dataset | DatasetDict":
    parts = original(path)
    for folder in Path(path).glob(f"{_PACKS}/*"):
        parts[folder.name] = parts[folder.name].add_column(PACK, original(folder).data.column(PACK))
    return parts


def _basis(tokens_key: str, model_args: "ModelArguments") -> Record:
    return {
        "the video reader": tokens_key,
        **{name: getattr(model_args, name) for name in _VIDEO_ARGUMENTS},
    }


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
        if gone := video_bytes.missing_file(dataset, "videos"):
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
                    if why := old_tokens.why_wrong(dataset, processor, reader):
                        raise DataError(f"tokenized_path {path!r} is stale: {why}. Delete it, or give another path.")
                console.say(
                    f"tokenized_path {path!r} is from an older trainfeed, so a video that has changed since then "
                    "cannot be noticed. Delete it to have it made again."
                )
        for name, dataset in splits(module).items():
            row_ids = SampleRowIds(provenance.catalog, arrays[f"{name}.ids"], arrays.get(f"{name}.starts"))
            provenance.remember(dataset, row_ids, name == "train")
