"""Builds each sample as training would, in parallel, and predicts whether the bad rows would stop training."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from trainfeed.balance.lengths import max_encoders, tokens_in
from trainfeed.commands.job import Job
from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Sample
from trainfeed.reading import recording
from trainfeed.reading.reader import RunVideo
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.events import HELD_OUT, NOT_TRAINED, OVER_LENGTH, RowEvent
from trainfeed.rows.ledger import BadRows
from trainfeed.rows.row_errors import event_for_error
from trainfeed.runtime import patching
from trainfeed.runtime.session import Session
from trainfeed.video.convert import Pixels
from trainfeed.video.index import Ints

_MAX_CHUNK = 64
T = TypeVar("T")


@dataclass
class SurveyedChunk:
    """What happened to the samples of one chunk."""

    events: list[RowEvent] = field(default_factory=list)
    fatal: list[str] = field(default_factory=list)  # errors that would end the run
    usable: list[int] = field(default_factory=list)  # samples
    tokens: list[int] = field(default_factory=list)  # of each of those
    seconds: list[float] = field(default_factory=list)
    reads: list[recording.Read] = field(default_factory=list)


def survey(
    job: Job, name: str, samples: Sequence[int], purpose: recording.Purpose, reads: bool, title: str
) -> Iterator[SurveyedChunk]:
    """Yield the result of each chunk of `samples`. With `reads`, also open videos that only the collator would open."""
    tokens = 0  # of the sample at hand, once it has been collated

    def collate(batch: list[Sample]) -> None:
        nonlocal tokens
        if job.read_media:
            job.read_media(batch[0], reads)
        tokens = tokens_in(batch[0])

    def build(chunk: Sequence[int]) -> SurveyedChunk:
        seen = SurveyedChunk()
        for index in chunk:
            with recording.record(purpose, share=True) as record:
                try:
                    tried = collator.try_alone(index)
                    seen.events += tried.events
                    if tried.sample is not None:
                        seen.usable.append(index)
                        seen.tokens.append(tokens)
                except DataError as error:  # it would end the run, so it is worth listing
                    seen.fatal.append(str(error))
                    cause = error.__cause__ or error
                    seen.events += [event_for_error(row, "skipped", cause) for row in collator.ids(index)]
            seen.seconds += record.durations.values()
            seen.reads += record.reads
        return seen

    collator = FaultTolerantCollator(job.session, job.samples(name), job.row_ids(name), collate, True, name == "train")
    return in_parallel(build, samples, job.session, title)


def in_parallel(
    work: Callable[[Sequence[int]], T], indices: Sequence[int], session: Session, title: str
) -> Iterator[T]:
    """Call `work` on chunks of `indices` in forked workers, under a progress bar. Yield the results in order."""
    size = max(min(len(indices) // 100, _MAX_CHUNK), 1)
    chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
    workers = min(max_encoders(session.world.local_size), len(chunks))
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers > 1 else {}
    loader = torch.utils.data.DataLoader(chunks, batch_size=None, collate_fn=work, **options)
    # Forked before the bar starts its thread.
    yield from track(iter(loader), title, total=len(chunks), console=Console(stderr=True))


def on_each_read(callback: Callable[[RunVideo, Ints, Pixels], None]) -> AbstractContextManager[object]:
    """Call `callback` with the video, the frames and their pixels, for each read that decodes in the block.

    A recording keeps no pixels, so this is the only way to see them as they leave the reader.
    """
    reader = ReadingSession.current().reader
    return patching.replaced(reader, "on_read", callback) if reader else nullcontext()


def why_training_stops(job: Job, events: list[RowEvent]) -> str | None:
    """Return a message if these row events would stop training, or else None."""
    lost = (event for event in events if event.action in NOT_TRAINED)
    if job.is_strict and any(event.bad or event.reason == OVER_LENGTH for event in lost):
        return "Training will stop at the first row that fails, because strict is true."
    for name in job.datasets:
        summary = job.provenance.summarize(job.row_ids(name))
        bad_rows = BadRows(job.provenance.catalog, job.session.settings.max_bad_rows, name)
        if job.streams:
            bad_rows.streamed = summary.chosen
        else:
            bad_rows.chosen = summary.chosen
        own = np.setdiff1d(summary.rows, summary.asked_for[HELD_OUT])
        bad_rows.add(itertools.compress(events, np.isin([event.row or 0 for event in events], own)))
        if bad_rows.is_over_limit:
            return f"Training will stop: {bad_rows.describe()} Fix or remove them, or raise max_bad_rows."
    return None
