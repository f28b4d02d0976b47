"""Turns the loader that a framework has built into the right kind of `TrackedLoader`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.utils.data import DataLoader, Dataset

from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Collate
from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import GenerationLoader, MapStyleLoader, TrackedLoader, base_loader
from trainfeed.loader.passthrough import IndexedLoader, PassthroughLoader
from trainfeed.loader.sampler import ExactBatchSampler, Failures, ShardingSpec
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import BadRows
from trainfeed.rows.preprocessing.streamed import Stream
from trainfeed.rows.samples import Samples
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import Groups
from trainfeed.streaming.batches import StreamBatches
from trainfeed.streaming.stream_loader import StreamLoader, StreamSharding, sharding_of


@dataclass
class LoaderWrapper:
    """The options with which a framework's loader is wrapped."""

    session: Session
    framework: Framework
    bad_rows: BadRows
    can_mask: bool  # whether labels can switch a sample's loss off
    training: bool
    drop_last: bool = False  # for a stream, whose stock loader does not get this argument
    drops_repeats: bool = False  # see `FaultTolerantCollator`
    keeps_order: bool = False  # outputs are matched to rows by position, so no sampler may reorder them
    groups_of: Callable[[ShardingSpec], Groups | None] | None = None  # for a trainer that generates in rounds

    def adopt(self, loader: DataLoader, source: Dataset | None, world: World, may_shard: bool = True) -> TrackedLoader:
        """Wrap a loader. `source` is the dataset that the trainer was given; the loader's may have fewer columns."""
        framework, base = self.framework, base_loader(loader)
        if may_shard and (sharding := sharding_of(loader, self.session.world)):
            batches = self._stream_batches(sharding, source, base.collate_fn)
            return StreamLoader(loader, sharding, batches, world, self.bad_rows)
        sharding_spec = framework.sharding_spec(loader) if may_shard else None
        if sharding_spec is None:
            if may_shard and self._asks_by_index(loader, source):
                return IndexedLoader(loader, self._collator(base, source, False, not self.groups_of), self.bad_rows)
            can_mask = self.can_mask and self.training
            return PassthroughLoader(loader, self.session, framework.provenance.event_queue, can_mask)
        if self.training:
            sharding_spec = self.session.hooks.adjust_sharding(sharding_spec)
        size = len(base.dataset)
        if self.keeps_order and sharding_spec.layout.samples == size:
            sharding_spec = replace(sharding_spec, order=lambda _: list(range(size)))
        if source is None or not hasattr(source, "__len__") or len(source) != size:
            source = base.dataset
        groups = self.groups_of and self.groups_of(sharding_spec)
        uint8 = framework.knows_collator and self.session.settings.light_batches
        collator = self._collator(base, source, uint8, bool(groups or not self.groups_of))
        sampler = ExactBatchSampler(sharding_spec, size, world, failures_of(collator, self.bad_rows))
        if groups:
            return GenerationLoader(loader, sampler, collator, groups)
        return MapStyleLoader(loader, sampler, collator)

    def _asks_by_index(self, loader: DataLoader, source: Dataset | None) -> bool:
        """Return whether each rank builds its own batches from a framework's dataset, and no output needs its row."""
        from accelerate.data_loader import DataLoaderShard

        if type(loader) is not DataLoaderShard or loader.use_stateful_dataloader or self.keeps_order:
            return False
        return hasattr(source, "__len__") and self.framework.provenance.knows(self.framework.samples(source).base)

    def _collator(self, loader: DataLoader, source: Dataset, uint8: bool, may_skip: bool) -> FaultTolerantCollator:
        """Make the collator. `may_skip` is false for unknown rounds, where a filler would mix two rows in a group."""
        row_ids = self.framework.provenance.row_ids_of(self.framework.samples(source).base, self.training)
        samples = self.framework.samples(loader.dataset) if may_skip else Samples(loader.dataset)
        can_mask = self.can_mask and samples.has_labels
        return FaultTolerantCollator(
            self.session, samples, row_ids, loader.collate_fn, can_mask, self.training, uint8, self.drops_repeats
        )

    def _stream_batches(self, sharding: StreamSharding, source: Dataset | None, collate: Collate) -> StreamBatches:
        provenance = self.framework.provenance
        stream = provenance.stream_of(sharding.rows)
        if stream is None and sharding.readers == "own" and (unsharded := provenance.stream_of(source)):
            stream = unsharded.shard(sharding.ranks, sharding.rank)
        reads_all = sharding.readers == "all"
        return StreamBatches(
            session=self.session,
            stream=stream or Stream(sharding.rows, provenance.event_queue),
            catalog=provenance.catalog,
            collate=collate,
            keep_rows=self.framework.samples_class.keep_rows,
            batch_size=sharding.batch_size,
            slices=sharding.ranks if reads_all else 1,
            own_slice=sharding.rank if reads_all else 0,
            can_mask=self.can_mask,
            drop_last=self.drop_last,
            fills_up=not self.training and sharding.ranks > 1,
            drops_repeats=self.drops_repeats and self.training,
        )


def failures_of(collator: FaultTolerantCollator, bad_rows: BadRows) -> Failures:
    """Return a function that gives the earlier failures of a sample's rows."""

    def failures(index: int) -> tuple[RowEvent, ...]:
        return bad_rows.failures_of(collator.ids(index)) if bad_rows.has_failures else ()

    return failures


def rows_left_out(loader: MapStyleLoader, reason: str | None = None) -> list[RowEvent]:
    """Return an event for each row that the current epoch or evaluation does not reach."""
    reason = reason or ("drop_last" if loader.slots.draws_each_once() else "not drawn by the sampler")
    events = []
    for index in loader.slots.left_out():
        done = loader.slots.partly_done.get(index, ())
        events += [
            RowEvent(row, "dropped", reason) for at, row in enumerate(loader.collator.ids(index)) if at not in done
        ]
    return events
