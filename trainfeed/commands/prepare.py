"""`trainfeed prepare`: fills the frame cache. Loading the job has already built the framework's tokenized cache."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass

from humanize import naturalsize

from trainfeed.commands.job import Job
from trainfeed.commands.survey import survey, why_training_stops
from trainfeed.errors import TrainfeedError
from trainfeed.reading.cache.frame_cache import FrameCache
from trainfeed.reading.recording import Purpose
from trainfeed.rows.events import NOT_TRAINED, RowEvent
from trainfeed.runtime import console
from trainfeed.runtime.console import count
from trainfeed.settings import VideoSettings

_ESTIMATED_FROM = 200
_JPEG_SHARE = 0.15
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class WorkShare:
    """This process's part of the work."""

    rank: int
    ranks: int

    @classmethod
    def take(cls) -> "WorkShare":
        """Read and remove torchrun's variables, because the processes need no process group."""
        found = {name: os.environ.pop(name, None) for name in _LAUNCHER_VARIABLES}
        return cls(int(found["RANK"] or 0), int(found["WORLD_SIZE"] or 1))


def _estimate_cache_bytes(job: Job, video: VideoSettings) -> float:
    total = 0.0
    for name, dataset in job.datasets.items():
        some = range(0, len(dataset), max(len(dataset) // _ESTIMATED_FROM, 1))
        reads = [read for seen in survey(job, name, some, "count", True, f"Estimating {name}") for read in seen.reads]
        volumes = {(read.video, read.frames): read.frame_bytes for read in reads}
        total += sum(volumes.values()) * len(dataset) / max(len(some), 1)
    return total * (_JPEG_SHARE if video.cache_format == "jpeg" else 1)


def prepare(job: Job, share: WorkShare) -> None:
    """Decode this process's share of the videos into the frame cache, and report the bad rows."""
    change = "streaming: false" if job.streams else job.reuse_tokens
    console.say(f"Training will tokenize again unless you set {change}." if change else "The tokenized cache is ready.")
    events = list(dict.fromkeys(job.provenance.events))
    if share.rank == 0:  # every process knows these
        _report_bad_rows(job, events)
    video = job.session.settings.video
    if video is None or video.cache_dir is None:
        console.say("video_cache_dir is not set, so there is no frame cache to fill.")
        if job.session.reader and job.session.archived.has_zips:
            job.session.reader.verifies = True
            _read_all(job, share, events, "count", "Checking the zip members of")
    else:
        cache = _cache_with_room(job, video, video.cache_dir)
        hits = _read_all(job, share, events, "fill", "Decoding")
        console.say(
            f"{count(hits[False], 'video')} decoded, {hits[True]:,} already cached. "
            f"The cache holds {naturalsize(cache.used_bytes())}."
        )
    if stop := why_training_stops(job, events):
        console.say(stop)


def _report_bad_rows(job: Job, events: list[RowEvent]) -> None:
    bad = [event for event in events if event.bad and event.action in NOT_TRAINED]
    console.say(*(f"{event.action}: {job.provenance.catalog.describe(event)}" for event in bad))


def _cache_with_room(job: Job, video: VideoSettings, folder: str) -> FrameCache:
    cache, needed = FrameCache(folder, video.cache_gb * 1e9), _estimate_cache_bytes(job, video)
    try:
        cache.root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TrainfeedError(f"Cannot create the frame cache in {folder!r}: {error.strerror}.") from None
    used, free = cache.used_bytes(), shutil.disk_usage(cache.root).free
    console.say(
        f"The frames need about {naturalsize(needed)}. The cache holds {naturalsize(used)} "
        f"of at most {naturalsize(cache.limit_bytes)}, and the disk has {naturalsize(free)} free."
    )
    if min(needed, cache.limit_bytes) - used > free:
        raise TrainfeedError("The disk has too little space. Lower video_cache_gb, or set video_cache_format: jpeg.")
    if needed > cache.limit_bytes:
        console.say("Not all frames will fit in the cache. Raise video_cache_gb, or set video_cache_format: jpeg.")
    return cache


def _read_all(job: Job, share: WorkShare, events: list[RowEvent], purpose: Purpose, title: str) -> Counter[bool]:
    """Read this process's rows, and add what happened to `events`. Return the counts of cache hits and misses."""
    hits: Counter[bool] = Counter()
    for name, dataset in job.datasets.items():
        for seen in survey(job, name, range(share.rank, len(dataset), share.ranks), purpose, True, f"{title} {name}"):
            hits.update(read.cache_hit for read in seen.reads)
            _report_bad_rows(job, seen.events)
            events += seen.events
    return hits
