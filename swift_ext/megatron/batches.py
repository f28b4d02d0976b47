"""Times Megatron-SWIFT's loaders, and puts our collator in them where a row's loss can be switched off."""

import time
from collections import deque
from collections.abc import Iterable, Iterator

from torch.utils.data import DataLoader, Sampler

from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import FetchedBatches
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, Failures
from trainfeed.rows.ledger import BadRows
from trainfeed.streaming.stream_loader import StreamLoader
from trainfeed.trainer.loader_setup import failures_of


class _Sampler:
    """Passes the stock sampler's batches on, and remembers them until they come back."""

    def __init__(self, stock: Sampler, failures: Failures | None) -> None:
        """Wrap the stock sampler. With `failures`, batches are passed on as slots for our collator."""
        self.pending: deque[list[int]] = deque()
        self._stock, self._failures = stock, failures

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[list[int] | list[BatchSlot]]:
        for batch in self._stock:
            if self._failures:
                yield [BatchSlot(index, "own", self._failures(index)) for index in batch]
            else:
                self.pending.append(list(batch))
                yield batch


class MegatronLoader:
    """Wraps a Megatron-SWIFT loader, and keeps the metadata and the waiting time of the batches that it yields."""

    def __init__(
        self,
        loader: DataLoader | StreamLoader,
        collator: FaultTolerantCollator | None,
        bad_rows: BadRows,
        builds: bool,
    ) -> None:
        """Wrap `loader`. Without `builds`, the collator is used only to count rows. A stream has no collator."""
        self._loader, self._collator, self._builds = loader, collator, builds
        self._taken = FetchedBatches()
        if collator is None:
            return
        self._sampler = _Sampler(loader.batch_sampler, failures_of(collator, bad_rows) if builds else None)
        # DataLoader refuses plain assignment once it is built.
        vars(loader).update(batch_sampler=self._sampler)
        if builds:
            vars(loader).update(dataset=SlotDataset(len(loader.dataset)), collate_fn=collator)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def metadata(self) -> list[BatchMetadata]:
        """Return the metadata of the batches that were yielded since the last `take`."""
        return self._taken.metadata

    def take(self) -> FetchedBatches:
        """Return the metadata and the waiting time since the last call, and reset them."""
        taken, self._taken = self._taken, FetchedBatches()
        return taken

    def __iter__(self) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch, metadata in self._items():
            self._taken.metadata.append(metadata)
            self._taken.waited_s += time.perf_counter() - started
            yield batch
            started = time.perf_counter()
        self._taken.waited_s += time.perf_counter() - started

    def _items(self) -> Iterable[tuple[Batch, BatchMetadata]]:
        if isinstance(self._loader, StreamLoader):
            return self._loader.items(0)
        return (item if self._builds else (item, self._metadata_of(item)) for item in self._loader)

    def _metadata_of(self, batch: Batch) -> BatchMetadata:
        metadata = BatchMetadata.of_foreign(batch)
        if self._collator:
            metadata.indices = self._sampler.pending.popleft()
            metadata.samples = len(metadata.indices)
            metadata.rows = [row for index in metadata.indices for row in self._collator.ids(index)]
        return metadata
