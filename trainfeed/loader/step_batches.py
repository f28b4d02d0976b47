"""One optimizer step's batches, added up over the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from trainfeed.errors import TrainfeedError
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.reading.recording import Read
from trainfeed.rows.accounting.totals import RowCounts, checksum
from trainfeed.rows.events import RowEvent
from trainfeed.runtime.distributed import World


class StepTotals(NamedTuple):
    batches: float
    weighty_batches: float  # those that carry loss
    short_batches: float  # those that lack some of their samples, since no repeat took the place
    samples: float
    rows: float
    rows_checksum: float
    fillers: float
    tokens: float
    padded_tokens: float
    videos: float
    build_s: float
    news: float  # notes and recovered rows
    reads: float

    @classmethod
    def of(cls, tags: list[BatchMetadata]) -> "StepTotals":
        rows = [row for tag in tags for row in tag.rows]
        return cls(
            batches=len(tags),
            weighty_batches=sum(not tag.zero_loss for tag in tags),
            short_batches=sum(tag.is_short for tag in tags),
            samples=sum(tag.samples for tag in tags),
            rows=len(rows),
            rows_checksum=checksum([row for row in rows if row is not None]),
            fillers=sum(tag.fillers for tag in tags),
            tokens=sum(tag.tokens for tag in tags),
            padded_tokens=sum(tag.padded_tokens for tag in tags),
            videos=sum(tag.videos for tag in tags),
            build_s=sum(tag.build_s for tag in tags),
            news=sum(len(tag.notes) + len(tag.recovered) for tag in tags),
            reads=sum(len(tag.reads) for tag in tags),
        )


@dataclass
class StepBatches:
    tags: list[BatchMetadata]  # this rank's
    waits: list[float]  # seconds, by rank
    by_rank: list[StepTotals]
    totals: StepTotals
    notes: list[RowEvent]
    recovered: list[int]
    reads: list[Read]  # every rank's, on rank 0

    @classmethod
    def exchange(
        cls,
        world: World,
        tags: list[BatchMetadata],
        waited_s: float,
        counts: bool,
        with_reads: bool,
        error: TrainfeedError | None = None,
    ) -> "StepBatches":
        """Add up the ranks' batches. A collective.

        Of the ranks that hold the same batches, as under tensor parallelism, only one `counts`. If any rank gives the
        `error` that kept it from fetching its batches, every rank raises one.
        """
        own = tags if counts else []
        failed, waits, *columns = world.all_gather_floats([error is not None, waited_s, *StepTotals.of(own)])
        if any(failed):
            world.raise_on_all(error)
        totals = StepTotals(*map(sum, columns))
        window = cls(tags, waits, [StepTotals(*row) for row in zip(*columns, strict=True)], totals, [], [], [])
        if totals.news:
            for notes, recovered in world.all_gather_list([(tag.notes, tag.recovered) for tag in own]):
                window.notes += notes
                window.recovered += recovered
        if totals.reads and with_reads:
            window.reads = world.gather_list_on_rank0([read for tag in own for read in tag.reads])
        return window

    @property
    def row_counts(self) -> RowCounts:
        sums = self.totals
        numbers = sums.rows, sums.rows_checksum, sums.samples, sums.fillers
        return RowCounts(self.notes, self.recovered, *map(round, numbers))

    @property
    def is_weightless(self) -> bool:
        """Whether the whole step is fillers."""
        return not self.totals.weighty_batches

    def batch_scale(self, tag: BatchMetadata) -> float:
        """Return the factor that corrects one batch's part in a mean over batches, where some are short or empty."""
        if self.totals.short_batches:  # each batch's loss is a mean over its samples
            return tag.samples * self.totals.batches / self.totals.samples
        return self.totals.batches / max(self.totals.weighty_batches, 1)

    @property
    def rank_scale(self) -> float:
        """The same for a mean over ranks."""
        counting = sum(sums.batches > 0 for sums in self.by_rank)
        return counting / max(sum(sums.weighty_batches > 0 for sums in self.by_rank), 1)
