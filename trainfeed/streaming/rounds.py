"""Groups a stream's batches into rounds of one batch for each rank, and evens out the end of an epoch."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from trainfeed.errors import DataError, TrainfeedError
from trainfeed.loader.fillers import Batch, without_loss
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.streamed import StreamPosition
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.streaming.batches import DROP_LAST, StreamBatches, StreamBatchInfo

_MOST_WITHOUT_A_BATCH = 1000  # rounds
_REMEMBERED, _LISTED = 1000, 10  # row events
UNEVEN_END = "the stream ends before every rank has a batch"


@dataclass
class Round:
    """Holds the part of one round that this process has read."""

    batches: list[tuple[Batch, StreamBatchInfo]] = field(default_factory=list)
    extra: BatchMetadata = field(default_factory=BatchMetadata)  # events and reads of none of these batches
    moves: list[tuple[int, StreamPosition | None]] = field(default_factory=list)
    has_batch: list[float] = field(default_factory=list)  # by process

    def absorb(self, other: "Round") -> None:
        """Take over the events and positions of another round, but not its batches."""
        self.extra.add_events(other.extra)
        self.moves += other.moves


@dataclass
class Rounds:
    """Yields the rounds of one epoch of a stream. All processes of `world`, which are the readers, must iterate."""

    batches: StreamBatches
    parts: Iterator[tuple[Batch, StreamBatchInfo | None]]  # what the workers make of `batches`
    world: World
    width: int  # the ranks that this process reads for
    reads_all: bool  # every process reads the same rows
    can_fill: bool  # whether the loop can take a batch that carries no loss
    accumulation: int  # an epoch is evened out to a multiple of this many rounds
    unreported: list[RowEvent] = field(default_factory=list)  # events of an epoch that had no batch to carry them
    _spare: tuple[Batch, int] | None = None  # a batch to make fillers of, and its samples
    _recent: deque[RowEvent] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _has_warned: bool = False

    def __iter__(self) -> Iterator[tuple[list[tuple[Batch, BatchMetadata]], Round]]:
        held: list[Round] = []  # until there is a batch to make fillers of
        for count, (round_, is_last) in enumerate(self._with_is_last(), 1):
            held.append(round_)
            self._keep_a_spare(round_)
            if is_last:
                held += [Round() for _ in range(-count % self.accumulation)]
            if self._spare is not None:
                for ready in held:
                    yield self._items(ready, is_last and ready is held[-1]), ready
                held.clear()
            elif len(held) > _MOST_WITHOUT_A_BATCH:
                raise self.nothing_usable(_events_in(held))
        self.unreported += _events_in(held)

    def nothing_usable(self, events: list[RowEvent]) -> DataError:
        """Return the error for a stream that cannot give each rank a batch."""
        return DataError(f"The stream gives no batch for each rank. Its first rows:{self._listed(events)}")

    def _listed(self, events: list[RowEvent]) -> str:
        return "".join(f"\n  {console.plain(self.batches.catalog.describe(event))}" for event in events[:_LISTED])

    def _with_is_last(self) -> Iterator[tuple[Round, bool]]:
        """Yield each round and whether it is the last. Read one ahead, so the last carries the events after it."""
        waiting, rest = None, Round()
        while True:
            round_, counts = self._read()
            if min(counts) == self.width or (any(counts) and self.can_fill and not self.batches.drop_last):
                if waiting:
                    yield waiting, False
                waiting = round_
                continue
            for _, info in round_.batches:
                reason = DROP_LAST if self.batches.drop_last else UNEVEN_END
                round_.extra.add_events(info.metadata)
                round_.extra.events += [excerpt.event("dropped", reason) for excerpt in info.excerpts]
            rest.absorb(round_)
            if not any(counts):
                break
        if waiting:
            waiting.absorb(rest)
            yield waiting, True
        else:
            self.unreported += rest.extra.events

    def _read(self) -> tuple[Round, list[float]]:
        """Read a round, and return it with the number of batches that each process has got."""
        round_, digest, error = Round(), 0, None
        try:
            digest = self._fill(round_)
        except TrainfeedError as own:
            error = own
        has_batch = any(batch is not None for batch, _ in round_.batches)
        numbers = [len(round_.batches), digest, has_batch, error is not None]
        counts, digests, round_.has_batch, failed = self.world.all_gather_floats(numbers)
        if any(failed):  # all ranks stop here, so that they can save together
            self.world.raise_on_all(error)
        if self.reads_all and len(set(zip(counts, digests, strict=True))) > 1:
            self._report_different_rows()
        return round_, counts

    def _fill(self, round_: Round) -> int:
        """Read this process's share of a round. Return the digest of its rows."""
        digest = 0
        for batch, info in self.parts:
            if info is None:
                continue
            round_.moves.append((info.worker, info.position))
            self._recent += [event for event in info.map_events if event.action == "dropped"]
            if self.batches.own_slice == 0:  # the other slices have the same events
                round_.extra.events += info.map_events
            if not info.counts_as_batch:
                round_.extra.add_events(info.metadata)
                continue
            round_.batches.append((batch, info))
            digest = info.digest
            if len(round_.batches) == self.width:
                break
        return digest

    def _report_different_rows(self) -> None:
        text = "Each rank reads the whole stream and keeps its slice, but the ranks have read different rows."
        if self.batches.stream.is_traced:
            each = self.world.all_gather_list([list(self._recent)])
            odd = [event for events in each for event in events if not all(event in others for others in each)]
            cause = f" Only some of them dropped:{self._listed(list(dict.fromkeys(odd)))}\n" if odd else " "
            raise DataError(
                f"{text} Rows would be lost or trained twice.{cause}"
                "Check that every node has the same files, and resume from the last checkpoint."
            )
        if not self._has_warned:  # the user's own code may vary a row on purpose
            self._has_warned = True
            console.say(f"{text} Unless only their augmentation differs, rows are being lost or trained twice.")

    def _keep_a_spare(self, round_: Round) -> None:
        own = [(batch, info.metadata) for batch, info in round_.batches if batch is not None][-1:]
        spares = [(_copied(batch), metadata.samples + metadata.fillers + metadata.repeats) for batch, metadata in own]
        if self._spare is None and any(round_.has_batch) and not all(round_.has_batch):
            lent = self.world.all_gather_list(spares if self.world.rank == round_.has_batch.index(1) else [])
            spares = spares or lent
        if spares:
            self._spare = spares[0]

    def _items(self, round_: Round, ends_pass: bool) -> list[tuple[Batch, BatchMetadata]]:
        items = [(batch, info.metadata) for batch, info in round_.batches]
        items += [(None, BatchMetadata()) for _ in range(self.width - len(items))]
        items[0][1].add_events(round_.extra)
        for _, metadata in items:
            metadata.ends_pass = ends_pass
        return [(self._filler(metadata) if batch is None else batch, metadata) for batch, metadata in items]

    def _filler(self, metadata: BatchMetadata) -> Batch:
        assert self._spare is not None
        batch, metadata.fillers = _copied(self._spare[0]), self._spare[1]
        if self.batches.can_mask and isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels")):
            batch.update(without_loss(batch))  # type: ignore[attr-defined]
        metadata.zero_loss = True
        metadata.count_tokens(batch)
        return batch


def _copied(batch: Batch) -> Batch:
    """Return a copy that shares the tensors: trainers take entries out of a batch, but leave its tensors alone."""
    return copy.copy(batch) if isinstance(batch, Mapping) else copy.deepcopy(batch)


def _events_in(rounds: list[Round]) -> list[RowEvent]:
    parts = (part for round_ in rounds for part in (round_.extra, *(info.metadata for _, info in round_.batches)))
    return [event for metadata in parts for event in metadata.events]
