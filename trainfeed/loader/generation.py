"""Loads rows for a trainer that generates from them, as GRPO does, and replaces bad rows with fillers."""

import copy
from collections.abc import Iterator
from typing import cast

from torch.utils.data import DataLoader

from trainfeed.loader.collator import FaultTolerantCollator, lost_rows
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import MapStyleLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, ExactBatchSampler
from trainfeed.reading.recording import Read
from trainfeed.rows.events import RowEvent
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import Groups

FILLER = "trainfeed_filler"  # the column that marks a filler, on its way through generation and rewards


class GenerationLoader(MapStyleLoader):
    """Reads and counts each round's rows once, though the stock loader repeats them for each batch of the round.

    The main process reads them, because the trainer needs the same frames there, and so decodes nothing again.
    """

    def __init__(
        self, loader: DataLoader, sampler: ExactBatchSampler, collator: FaultTolerantCollator, groups: Groups
    ) -> None:
        super().__init__(loader, sampler, collator)
        self.groups, sampler.repeats_in_groups = groups, True
        self.keeps_order = True  # false if the trainer moves generations to other batches, or replaces them
        self.other_reads: list[Read] = []  # this rank's, for rows that the trainer has drawn by itself
        vars(base_loader(loader)).update(collate_fn=list)

    def items(self, skipped: int) -> Iterator[tuple[Batch, BatchMetadata]]:
        """Yield each batch (a collective). After a resume within a round, the first batch reads that round again."""
        groups, world = self.groups, self.slots.world
        ranks = max(world.size // groups.copies, 1)
        for position, slots in enumerate(super().items(skipped), skipped):
            metadata, is_new = BatchMetadata(), position % (groups.passes * groups.iterations) == 0
            if is_new or position == skipped:
                rows, own, is_real = self._read_round(cast(list[BatchSlot], slots), metadata, is_new)
            size = len(is_real) // ranks // groups.passes
            start = (world.rank // groups.copies * groups.passes + position % groups.passes) * size
            metadata.real_slots = is_real[start : start + size]
            metadata.samples = sum(metadata.real_slots)
            metadata.fillers, metadata.zero_loss = size - metadata.samples, self.keeps_order and not metadata.samples
            metadata.indices, metadata.contents = own.indices, own.contents
            metadata.videos, metadata.images = own.videos, own.images
            yield [copy.deepcopy(row) for row in rows], metadata  # trainers change their rows in place

    def _read_round(
        self, slots: list[BatchSlot], metadata: BatchMetadata, is_new: bool
    ) -> tuple[Batch, BatchMetadata, list[bool]]:
        """Return this rank's rows, the collator's metadata for them, and whether each generation of all ranks is real.

        A group can span ranks, and all skip it if one cannot read its row. Rank 0's `metadata` gets the round's rows.
        """
        world, collator, distinct = self.slots.world, self.collator, list(dict.fromkeys(slots))
        with Session.current().sharing_reads(hold_all=True):
            built, own = world.run_and_share_errors(lambda: collator(distinct))
        own.reads, self.other_reads = own.reads + self.other_reads, []
        all_slots, by_rank = zip(*world.all_gather_list([(slots, own)]), strict=True)
        events = [event for other in by_rank for event in other.events if event.action != "repeated"]
        lost = lost_rows(events)

        def is_real(slot: BatchSlot) -> bool:
            return slot.role == "own" and lost.keys().isdisjoint(collator.ids(slot.index))

        metadata.build_s = own.build_s
        if world.is_rank0:
            indices = dict.fromkeys(slot.index for batch in all_slots for slot in batch if slot.role == "own")
            ids = [row for index in indices for row in collator.ids(index)]
            metadata.reads = [read for other in by_rank for read in other.reads]
            if is_new:
                metadata.rows = [row for row in ids if row not in lost]
                metadata.events = [lost[row] for row in ids if row in lost]
                metadata.events += dict.fromkeys(event for event in events if event.row not in lost)
                metadata.recovered = list({row for other in by_rank for row in other.recovered} - lost.keys())
            else:  # the checkpoint's totals have these rows already
                reason = "left out after a resume"
                metadata.events = [RowEvent(row, "flagged", reason, event.why) for row, event in lost.items()]
        by_slot = dict(zip(distinct, built, strict=True))
        rows = [{**by_slot[slot], **({} if is_real(slot) else {FILLER: True})} for slot in slots]
        return rows, own, [is_real(slot) for batch in all_slots for slot in batch]
