"""Builds each sample as training would, in parallel, and keeps the results but not the tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

from trainfeed.balance.lengths import max_encoders, tokens_in
from trainfeed.commands.job import Job
from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Sample
from trainfeed.reading import recording
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_errors import judge
from trainfeed.runtime.session import Session

_MAX_CHUNK = 64
T = TypeVar("T")


@dataclass
class Seen:
    """What happened to the samples of one chunk."""

    events: list[RowEvent] = field(default_factory=list)
    fatal: list[str] = field(default_factory=list)  # errors that would end the run
    usable: list[int] = field(default_factory=list)  # samples
    tokens: list[int] = field(default_factory=list)  # of each of those
    seconds: list[float] = field(default_factory=list)
    reads: list[recording.Read] = field(default_factory=list)


class _Surveyor:
    def __init__(self, job: Job, name: str, purpose: recording.Purpose, reads: bool) -> None:
        dataset, training = job.framework.samples(job.datasets[name]), name == "train"
        row_ids = job.framework.provenance.row_ids_of(dataset.base, training)
        self._collator = FaultTolerantCollator(job.session, dataset, row_ids, self._collate, True, training)
        self._purpose = purpose
        self._read_media, self._reads_videos = job.read_media, reads
        self._tokens = 0  # of the sample at hand, once it has been collated

    def _collate(self, samples: list[Sample]) -> None:
        if self._read_media:
            self._read_media(samples[0], self._reads_videos)
        self._tokens = tokens_in(samples[0])

    def build(self, chunk: Sequence[int]) -> Seen:
        seen = Seen()
        for index in chunk:
            with recording.record(self._purpose, share=True) as record:
                try:
                    tried = self._collator.try_alone(index)
                    seen.events += tried.events
                    if tried.sample is not None:
                        seen.usable.append(index)
                        seen.tokens.append(self._tokens)
                except DataError as error:  # it would end the run, so it is worth listing
                    seen.fatal.append(str(error))
                    seen.events += [
                        judge(row, "skipped", error.__cause__ or error) for row in self._collator.ids(index)
                    ]
            seen.seconds += record.durations.values()
            seen.reads += record.reads
        return seen


def survey(
    job: Job, name: str, samples: Sequence[int], purpose: recording.Purpose, reads: bool, title: str
) -> Iterator[Seen]:
    """Yield the result of each chunk of `samples`. With `reads`, also open videos that only the collator would open."""
    return in_parallel(_Surveyor(job, name, purpose, reads).build, samples, job.session, title)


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
