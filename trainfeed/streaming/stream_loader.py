"""Feeds from a stream: each rank gets the batches that the stock loader would give it, and the end loses no row."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch.utils.data import DataLoader

from trainfeed.errors import TrainfeedError
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import TrackedLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.rows.accounting.bad_rows import BadRows
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.streamed import StreamPosition
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.streaming.batches import StreamBatch, StreamBatches, WorkerPosition
from trainfeed.streaming.rounds import Rounds
from trainfeed.streaming.sharding import StreamSharding

Item = tuple[Batch, BatchMetadata]
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class StreamLoader(TrackedLoader):
    """The stock loader only lends its settings. Each pass has a loader of its own."""

    def __init__(
        self, loader: DataLoader, sharing: StreamSharding, batches: StreamBatches, world: World, bad_rows: BadRows
    ) -> None:
        super().__init__(loader, None)
        self.sharing = sharing
        self.window = 1  # the Trainer never steps for a short last window, so a pass is filled up to a whole one
        self.can_fill = True
        self.has_ended = False  # the last batch of this pass has been handed out
        self._batches, self._world, self._bad_rows = batches, world, bad_rows
        self._place = WorkerPosition()  # after the last batch that was handed out
        self._stored: WorkerPosition | None = None
        self._turns_to_skip: int | None = None  # batches, of all ranks
        self._untold: list[RowEvent] = []

    @property
    def _shape(self) -> list[int]:
        """What decides which rows each worker reads."""
        readers = self.sharing.ranks if self.sharing.readers == "own" else 1
        return [readers, max(base_loader(self.loader).num_workers, 1)]

    def state_dict(self) -> Record:
        """A collective."""
        places = self._world.all_gather_list([dataclasses.asdict(self._place)])[: self._shape[0]]
        return {**super().state_dict(), "stream": {"ended": self.has_ended, "shape": self._shape, "places": places}}

    def bookmark(self) -> Callable[[], None]:
        go_back, has_ended = super().bookmark(), self.has_ended
        place = WorkerPosition(dict(self._place.marks), self._place.next_worker)

        def restore() -> None:
            go_back()
            self._place, self.has_ended = place, has_ended

        return restore

    def load_state_dict(self, state: Record, batch_size: int) -> bool:
        """Whether the checkpoint says where each worker was. If not, as many samples are skipped as it had trained."""
        old, stored = state["plan"], state.get("stream")
        if stored is None or stored["shape"] != self._shape:
            # Release 0.1.0 counted every process as a rank, even where several hold the same batches.
            copies = 1 if stored else max(self._world.size // self.sharing.ranks, 1)
            self._turns_to_skip = state["position"][1] * old["ranks"] * old["batch_size"] // (batch_size * copies)
            return False
        place = stored["places"][self.sharing.rank if self.sharing.readers == "own" else 0]
        marks = {int(worker): mark and StreamPosition(**mark) for worker, mark in place["marks"].items()}
        self._stored = WorkerPosition(marks, place["next_worker"])
        return True

    def items(self, skipped: int) -> Iterator[Item]:
        from accelerate.utils import send_to_device

        sharing, self.has_ended = self.sharing, False
        non_blocking = getattr(self.loader, "_non_blocking", False)  # as accelerate's own loader would send
        if sharing.readers == "first" and sharing.ranks > 1:
            items = self._sent(skipped) if sharing.rank == 0 else self._received()
        else:
            items = (own for (own,) in self._rounds(skipped))
        for batch, tag in items:
            self.has_ended = tag.ends_pass
            tag.recovered = [row for row in tag.rows if row is not None and row in self._bad_rows]
            yield (batch if sharing.device is None else send_to_device(batch, sharing.device, non_blocking)), tag

    def _sent(self, skipped: int) -> Iterator[Item]:
        sharing, rounds = self.sharing, self._rounds(skipped)
        while True:
            try:
                items = next(rounds, None)
            except Exception as error:
                sharing.scatter([TrainfeedError(f"Rank 0 cannot read the stream: {error}")] * sharing.ranks)
                raise
            if items is None:
                sharing.scatter([None] * sharing.ranks)
                return
            sharing.scatter([None, *items[1:]])
            yield items[0]

    def _received(self) -> Iterator[Item]:
        item: Item | TrainfeedError | None
        while (item := self.sharing.scatter(None)) is not None:
            if isinstance(item, TrainfeedError):
                raise item
            yield item

    def _rounds(self, skipped: int) -> Iterator[list[Item]]:
        sharing, batches = self.sharing, self._batches
        self._set_stream_epoch()
        start = (self._stored or self._place_after(skipped)) if skipped else WorkerPosition()
        self._place = WorkerPosition(dict(start.marks), start.next_worker)
        rounds = Rounds(
            parts=self._parts(dataclasses.replace(batches, start=start)),
            world=World() if sharing.readers == "first" else self._world,
            catalog=batches.catalog,
            width=sharing.ranks if sharing.readers == "first" else 1,
            reads_all=sharing.readers == "all",
            is_traced=batches.stream.is_traced,
            tells_map_notes=batches.own_slice == 0,
            drop_last=batches.drop_last,
            can_fill=self.can_fill,
            can_mask=batches.can_mask,
            window=self.window,
        )
        for items, round_ in rounds:
            for worker, mark in round_.moves:
                self._place.move(worker, mark)
            items[0][1].notes += self._untold
            self._untold = []
            yield items
        self._untold += rounds.untold
        if rounds.untold and not skipped:
            raise rounds.nothing_usable(rounds.untold)

    def _set_stream_epoch(self) -> None:
        rows = self._batches.stream.rows
        if hasattr(self.loader, "set_epoch") and hasattr(self.sharing.rows, "set_epoch"):  # ms-swift 3 has neither
            rows.set_epoch(self.epoch)  # type: ignore[attr-defined]
        elif self.sharing.readers == "all" and isinstance(getattr(rows, "generator", None), torch.Generator):
            rows.generator.manual_seed(self.epoch)  # type: ignore[attr-defined]  # how accelerate aligns the ranks

    def _place_after(self, skipped: int) -> WorkerPosition:
        """Found by going through the rounds again, with nothing collated or decoded."""
        sharing, place = self.sharing, WorkerPosition()
        turns = skipped * sharing.ranks if self._turns_to_skip is None else self._turns_to_skip
        if sharing.readers != "first":
            turns //= sharing.ranks
        parts = self._parts(dataclasses.replace(self._batches, counts_only=True))
        while turns and (item := next(parts, None)):
            if part := item[1]:
                place.move(part.worker, part.mark)
                turns -= part.takes_turn
        return place

    def _parts(self, batches: StreamBatches) -> Iterator[tuple[Batch, StreamBatch | None]]:
        base = base_loader(self.loader)
        options = {name: getattr(base, name) for name in _LOADER_OPTIONS}
        # Not the global generator, which a resumed run would move at another moment than an unbroken one.
        generator = torch.Generator().manual_seed((torch.initial_seed() + self.epoch) % 2**63)
        return iter(DataLoader(batches, batch_size=None, collate_fn=tuple, generator=generator, **options))
