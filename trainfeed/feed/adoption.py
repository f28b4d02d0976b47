"""Turns the loader that a framework has built into a feed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.utils.data import DataLoader, Dataset

from trainfeed.feed.builder import Builder, Collate
from trainfeed.feed.dealer import Dealer, Failures
from trainfeed.feed.dealing import Dealing
from trainfeed.feed.framework import Framework
from trainfeed.feed.group_feed import GroupFeed
from trainfeed.feed.loader import DealtFeed, Feed, base_loader
from trainfeed.feed.sharing import Sharing, sharing_of
from trainfeed.feed.stream_batches import StreamBatches
from trainfeed.feed.streams import StreamFeed
from trainfeed.feed.undealt import IndexedFeed, UndealtFeed
from trainfeed.rows.bad_rows import BadRows
from trainfeed.rows.notes import Note
from trainfeed.rows.samples import Samples
from trainfeed.rows.streamed import Stream
from trainfeed.runtime.session import Session
from trainfeed.runtime.world import World
from trainfeed.schedule.groups import Groups


@dataclass
class Adopter:
    session: Session
    framework: Framework
    bad_rows: BadRows
    can_mask: bool  # whether labels can switch a sample's loss off
    training: bool
    drop_last: bool = False  # for a stream, whose stock loader is not told
    drops_repeats: bool = False  # see `Builder`
    keeps_order: bool = False  # outputs are matched to rows by position, so no sampler may reorder them
    groups_of: Callable[[Dealing], Groups | None] | None = None  # for a trainer that generates in rounds

    def adopt(self, loader: DataLoader, source: Dataset | None, world: World, may_deal: bool = True) -> Feed:
        """`source` is the dataset as the trainer was given it; the loader may hold a copy with fewer columns."""
        framework, base = self.framework, base_loader(loader)
        if may_deal and (sharing := sharing_of(loader, self.session.world)):
            batches = self._stream_batches(sharing, source, base.collate_fn)
            return StreamFeed(loader, sharing, batches, world, self.bad_rows)
        dealing = framework.dealing(loader) if may_deal else None
        if dealing is None:
            if may_deal and self._asks_by_index(loader, source):
                return IndexedFeed(loader, self._builder(base, source, False, not self.groups_of), self.bad_rows)
            return UndealtFeed(loader, self.session, framework.provenance.outbox, self.can_mask and self.training)
        size = len(base.dataset)
        if self.keeps_order and dealing.layout.samples == size:
            dealing = replace(dealing, order=lambda _: list(range(size)))
        if source is None or not hasattr(source, "__len__") or len(source) != size:
            source = base.dataset
        groups = self.groups_of and self.groups_of(dealing)
        light = framework.knows_collator and self.session.settings.light_batches
        builder = self._builder(base, source, light, bool(groups or not self.groups_of))
        dealer = Dealer(dealing, size, world, failures_of(builder, self.bad_rows))
        return GroupFeed(loader, dealer, builder, groups) if groups else DealtFeed(loader, dealer, builder)

    def _asks_by_index(self, loader: DataLoader, source: Dataset | None) -> bool:
        """Whether each rank builds its own batches from a framework's dataset. Outputs must not need their rows."""
        from accelerate.data_loader import DataLoaderShard

        if type(loader) is not DataLoaderShard or loader.use_stateful_dataloader or self.keeps_order:
            return False
        return hasattr(source, "__len__") and self.framework.provenance.knows(self.framework.samples(source).base)

    def _builder(self, loader: DataLoader, source: Dataset, light: bool, may_skip: bool) -> Builder:
        """`may_skip` is false for rounds of an unknown layout, where a filler would mix two rows in one group."""
        origins = self.framework.provenance.origins(self.framework.samples(source).base, self.training)
        samples = self.framework.samples(loader.dataset) if may_skip else Samples(loader.dataset)
        can_mask = self.can_mask and samples.has_labels
        return Builder(
            self.session, samples, origins, loader.collate_fn, can_mask, self.training, light, self.drops_repeats
        )

    def _stream_batches(self, sharing: Sharing, source: Dataset | None, collate: Collate) -> StreamBatches:
        provenance = self.framework.provenance
        stream = provenance.stream_of(sharing.rows)
        if stream is None and sharing.readers == "own" and (whole := provenance.stream_of(source)):
            stream = whole.shard(sharing.ranks, sharing.rank)
        reads_all = sharing.readers == "all"
        return StreamBatches(
            session=self.session,
            stream=stream or Stream(sharing.rows, provenance.outbox),
            catalog=provenance.catalog,
            collate=collate,
            keep_rows=self.framework.samples_class.keep_rows,
            batch_size=sharing.batch_size,
            slices=sharing.ranks if reads_all else 1,
            own_slice=sharing.rank if reads_all else 0,
            can_mask=self.can_mask,
            drop_last=self.drop_last,
            fills_up=not self.training and sharing.ranks > 1,
            drops_repeats=self.drops_repeats and self.training,
        )


def failures_of(builder: Builder, bad_rows: BadRows) -> Failures:
    def failures(index: int) -> tuple[Note, ...]:
        return bad_rows.failures_of(builder.ids(index)) if bad_rows.has_failures else ()

    return failures


def rows_left_out(feed: DealtFeed, reason: str | None = None) -> list[Note]:
    """Return a note for each row that the current pass does not reach."""
    reason = reason or ("drop_last" if feed.dealer.deals_each_once() else "not drawn by the sampler")
    notes = []
    for index in feed.dealer.left_out():
        done = feed.dealer.partly_done.get(index, ())
        notes += [Note(row, "dropped", reason) for at, row in enumerate(feed.builder.ids(index)) if at not in done]
    return notes
