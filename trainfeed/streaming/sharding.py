"""Finds out how a stock loader would share a stream's batches among the ranks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainfeed.loader.loaders import base_loader
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.distributed import World

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")
# first: rank 0 reads, and sends the others their batches. all: each rank reads every row, and keeps its slice.
# own: each rank reads shards of its own.
Readers = Literal["first", "all", "own"]


@dataclass(frozen=True)
class StreamSharding:
    """Describes which ranks read a stream, and how the others get their batches."""

    readers: Readers
    ranks: int
    rank: int
    batch_size: int  # of one rank
    rows: Iterable[Row]  # what a reader reads
    device: torch.device | None
    group: "ProcessGroup | None" = None  # rank 0 sends over the framework's own group, which is the fast one

    def scatter(self, each: list[T] | None) -> T:
        """Send each rank its item of the list that rank 0 gives, and return it. All ranks must call this."""
        import torch.distributed as dist

        box: list[T] = [None]  # type: ignore[list-item]
        source = 0 if self.group is None else dist.get_global_rank(self.group, 0)
        dist.scatter_object_list(box, each, source, group=self.group)
        return box[0]


def sharing_of(loader: DataLoader, world: World) -> StreamSharding | None:
    """Return how a loader shards its stream, or None unless it is a stream's loader of a kind that we know."""
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard

    base = base_loader(loader)
    if not isinstance(base, DataLoader):
        return None
    shard = base.dataset
    rows = shard.dataset if isinstance(shard, IterableDatasetShard) else shard
    if not isinstance(rows, IterableDataset) or hasattr(rows, "__len__") or base.batch_size is None:
        return None
    if getattr(loader, "use_stateful_dataloader", False):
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
