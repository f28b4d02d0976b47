"""Turns the loader that a framework has built into a feed."""

from dataclasses import dataclass

from torch.utils.data import DataLoader, Dataset

from trainfeed.feed.builder import Builder
from trainfeed.feed.dealer import Dealer, Failures
from trainfeed.feed.framework import Framework
from trainfeed.feed.loader import DealtFeed, Feed, base_loader
from trainfeed.feed.streams import UndealtFeed
from trainfeed.rows.bad_rows import BadRows
from trainfeed.rows.notes import Note
from trainfeed.runtime.session import Session
from trainfeed.runtime.world import World


@dataclass
class Adopter:
    session: Session
    framework: Framework
    bad_rows: BadRows
    can_mask: bool  # whether labels can switch a sample's loss off
    training: bool

    def adopt(self, loader: DataLoader, source: Dataset | None, world: World, may_deal: bool = True) -> Feed:
        """`source` is the dataset as the trainer was given it; the loader may hold a copy with fewer columns."""
        framework, base = self.framework, base_loader(loader)
        dealing = framework.dealing(loader) if may_deal else None
        if dealing is None:
            return UndealtFeed(loader, self.session, framework.provenance.outbox, self.can_mask and self.training)
        size = len(base.dataset)
        if source is None or not hasattr(source, "__len__") or len(source) != size:
            source = base.dataset
        origins = framework.provenance.origins(framework.samples(source).base, self.training)
        samples = framework.samples(base.dataset)
        builder = Builder(self.session, samples, origins, base.collate_fn, self.can_mask, self.training)
        return DealtFeed(loader, Dealer(dealing, size, world, failures_of(builder, self.bad_rows)), builder)


def failures_of(builder: Builder, bad_rows: BadRows) -> Failures:
    def failures(index: int) -> tuple[Note, ...]:
        return bad_rows.failures_of(builder.ids(index)) if bad_rows.has_failures else ()

    return failures
