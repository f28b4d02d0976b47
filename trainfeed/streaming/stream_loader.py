"""Loads a stream. Each rank gets the batches that the stock loader would give it, and no row is lost at the end."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from trainfeed.errors import TrainfeedError
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import TrackedLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import BadRows
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.preprocessing.streamed import StreamPosition
from trainfeed.runtime import upgrade
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.streaming.batches import StreamBatches, StreamBatchInfo, WorkerPosition
from trainfeed.streaming.rounds import Rounds

Item = tuple[Batch, BatchMetadata]
_KEPT_OPTIONS = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
T = TypeVar("T")


@dataclass(frozen=True)
class StreamSharding:
    """Describes which ranks read a stream, and how the others get their batches."""

    # first: rank 0 reads, and sends the others their batches. all: each rank reads every row, and keeps its slice.
    # own: each rank reads shards of its own.
    readers: Literal["first", "all", "own"]
    ranks: int
    rank: int
    batch_size: int  # of one rank
    rows: Iterable[Row]  # what a reader reads
    device: torch.device | None
    group: "dist.ProcessGroup | None" = None  # rank 0 sends over the framework's own group, which is the fast one

    def scatter(self, each: list[T] | None) -> T:
        """Send each rank its item of the list that rank 0 gives, and return it. All ranks must call this."""
        box: list[T] = [None]  # type: ignore[list-item]
        source = 0 if self.group is None else dist.get_global_rank(self.group, 0)
        dist.scatter_object_list(box, each, source, group=self.group)
        return box[0]


def sharding_of(loader: DataLoader, world: World) -> StreamSharding | None:
    """Return how a loader shards its stream, or None unless it is a stream's loader of a kind that we know."""
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard

    base = base_loader(loader)
    if not isinstance(base, DataLoader) or getattr(loader, "use_stateful_dataloader", False):
        return None
    shard = base.dataset
    rows = shard.dataset if isinstance(shard, IterableDatasetShard) else shard
    if not isinstance(rows, IterableDataset) or hasattr(rows, "__len__") or base.batch_size is None:
        return None
    if type(loader) is DataLoaderShard:
        if shard is rows:
            return StreamSharding("own", world.size, world.rank, base.batch_size, rows, loader.device)
        return StreamSharding("all", shard.num_processes, shard.process_index, base.batch_size, rows, loader.device)
    if type(loader) is DataLoaderDispatcher:
        if loader.submesh_tp or (loader.split_batches and base.num_workers > 1):
            return None
        state = loader.state
        batch_size = base.batch_size // state.num_processes if loader.split_batches else base.batch_size
        return StreamSharding("first", state.num_processes, state.process_index, batch_size, rows, state.device)
    if hasattr(loader, "_scatter_object_list"):  # ms-swift's dispatchers
        group = loader.group if loader.world_size > 1 else None
        return StreamSharding("first", loader.world_size, loader.rank, base.batch_size, rows, loader.device, group)
    return None


class StreamLoader(TrackedLoader):
    """Replaces the stock loader of a stream, and uses only its settings. Each epoch gets a new DataLoader."""

    def __init__(
        self, loader: DataLoader, sharding: StreamSharding, batches: StreamBatches, world: World, bad_rows: BadRows
    ) -> None:
        super().__init__(loader, None)
        self.sharding = sharding
        # The Trainer takes no step for a short last group of micro-batches, so epochs are filled to a multiple of this.
        self.accumulation = 1
        self.can_fill = True
        self.has_ended = False  # the last batch of this epoch has been handed out
        self._batches, self._world, self._bad_rows = batches, world, bad_rows
        self._workers = WorkerPosition()  # after the last batch that was handed out
        self._stored: WorkerPosition | None = None
        self._batches_to_skip: int | None = None  # of all ranks
        self._unreported: list[RowEvent] = []

    @property
    def _shape(self) -> list[int]:
        """Return the numbers of readers and of their workers, which decide the rows that each worker reads."""
        readers = self.sharding.ranks if self.sharding.readers == "own" else 1
        return [readers, max(base_loader(self.loader).num_workers, 1)]

    def state_dict(self) -> Record:
        """Return the position of every worker, for a checkpoint. All ranks must call this."""
        readers = self._world.all_gather_list([dataclasses.asdict(self._workers)])[: self._shape[0]]
        return {**super().state_dict(), "stream": {"ended": self.has_ended, "shape": self._shape, "places": readers}}

    def bookmark(self) -> Callable[[], None]:
        """Return a function that restores the current position."""
        go_back, has_ended = super().bookmark(), self.has_ended
        workers = WorkerPosition(dict(self._workers.marks), self._workers.next_worker)

        def restore() -> None:
            go_back()
            self._workers, self.has_ended = workers, has_ended

        return restore

    def load_state_dict(self, state: Record, batch_size: int) -> bool:
        """Return whether each worker's position could be restored. If not, the trained samples are skipped by count."""
        stored = state["stream"]
        if stored is None or stored["shape"] != self._shape:
            ranks = upgrade.stream_ranks(state, copies=max(self._world.size // self.sharding.ranks, 1))
            self._batches_to_skip = int(state["position"][1] * ranks * state["plan"]["batch_size"] // batch_size)
            return False
        workers = stored["places"][self.sharding.rank if self.sharding.readers == "own" else 0]
        marks = {int(worker): position and StreamPosition(**position) for worker, position in workers["marks"].items()}
        self._stored = WorkerPosition(marks, workers["next_worker"])
        return True

    def items(self, skipped: int) -> Iterator[Item]:
        """Yield this rank's batches with their metadata, after the first `skipped` batches."""
        from accelerate.utils import send_to_device

        sharding, self.has_ended = self.sharding, False
        non_blocking = getattr(self.loader, "_non_blocking", False)  # as accelerate's own loader would send
        if sharding.readers == "first" and sharding.ranks > 1:
            items = self._sent(skipped) if sharding.rank == 0 else self._received()
        else:
            items = (own for (own,) in self._rounds(skipped))
        for batch, metadata in items:
            self.has_ended = metadata.ends_pass
            metadata.recovered = [row for row in metadata.rows if row is not None and row in self._bad_rows]
            yield (batch if sharding.device is None else send_to_device(batch, sharding.device, non_blocking)), metadata

    def _sent(self, skipped: int) -> Iterator[Item]:
        sharding, rounds = self.sharding, self._rounds(skipped)
        while True:
            try:
                items = next(rounds, None)
            except Exception as error:
                sharding.scatter([TrainfeedError(f"Rank 0 cannot read the stream: {error}")] * sharding.ranks)
                raise
            if items is None:
                sharding.scatter([None] * sharding.ranks)
                return
            sharding.scatter([None, *items[1:]])
            yield items[0]

    def _received(self) -> Iterator[Item]:
        item: Item | TrainfeedError | None
        while (item := self.sharding.scatter(None)) is not None:
            if isinstance(item, TrainfeedError):
                raise item
            yield item

    def _rounds(self, skipped: int) -> Iterator[list[Item]]:
        sharding, batches = self.sharding, self._batches
        self._set_stream_epoch()
        start = (self._stored or self._position_after(skipped)) if skipped else WorkerPosition()
        self._workers = WorkerPosition(dict(start.marks), start.next_worker)
        rounds = Rounds(
            batches=batches,
            parts=self._parts(dataclasses.replace(batches, start=start)),
            world=World() if sharding.readers == "first" else self._world,
            width=sharding.ranks if sharding.readers == "first" else 1,
            reads_all=sharding.readers == "all",
            can_fill=self.can_fill,
            accumulation=self.accumulation,
        )
        for items, round_ in rounds:
            for worker, position in round_.moves:
                self._workers.move(worker, position)
            items[0][1].events += self._unreported
            self._unreported = []
            yield items
        self._unreported += rounds.unreported
        if rounds.unreported and not skipped:
            raise rounds.nothing_usable(rounds.unreported)

    def _set_stream_epoch(self) -> None:
        rows = self._batches.stream.rows
        if hasattr(self.loader, "set_epoch") and hasattr(self.sharding.rows, "set_epoch"):  # ms-swift 3 has neither
            rows.set_epoch(self.epoch)  # type: ignore[attr-defined]
        elif self.sharding.readers == "all" and isinstance(getattr(rows, "generator", None), torch.Generator):
            rows.generator.manual_seed(self.epoch)  # type: ignore[attr-defined]  # how accelerate aligns the ranks

    def _position_after(self, skipped: int) -> WorkerPosition:
        """Find the position after `skipped` batches by reading the stream again, with nothing collated or decoded."""
        sharding, workers = self.sharding, WorkerPosition()
        left = skipped * sharding.ranks if self._batches_to_skip is None else self._batches_to_skip
        if sharding.readers != "first":
            left //= sharding.ranks
        parts = self._parts(dataclasses.replace(self._batches, counts_only=True))
        while left and (item := next(parts, None)):
            if info := item[1]:
                workers.move(info.worker, info.position)
                left -= info.counts_as_batch
        return workers

    def _parts(self, batches: StreamBatches) -> Iterator[tuple[Batch, StreamBatchInfo | None]]:
        base = base_loader(self.loader)
        options = {name: getattr(base, name) for name in _KEPT_OPTIONS}
        # Not the global generator, which a resumed run would move at another moment than an unbroken one.
        generator = torch.Generator().manual_seed((torch.initial_seed() + self.epoch) % 2**63)
        return iter(DataLoader(batches, batch_size=None, collate_fn=tuple, generator=generator, **options))
