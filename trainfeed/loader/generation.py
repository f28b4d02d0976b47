"""Feeds a trainer that generates from its rows, as GRPO does, and puts fillers in the place of bad rows."""

import copy
from collections.abc import Iterator
from typing import cast

from torch.utils.data import DataLoader

from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import MapStyleLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, ExactBatchSampler
from trainfeed.reading.recording import Read
from trainfeed.rows.events import LOSING, RowEvent
from trainfeed.runtime.session import Session
from trainfeed.schedule.groups import Groups

FILLER = "trainfeed_filler"  # the column that marks a filler, on its way through generation and rewards


class GenerationLoader(MapStyleLoader):
    """The loader gives each round's rows again for every batch that trains on it. They are read and counted once.

    The main process reads them, because the trainer needs the same frames there, and so decodes nothing again.
    """

    def __init__(
        self,
        loader: DataLoader,
        exact_sampler: ExactBatchSampler,
        batch_collator: FaultTolerantCollator,
        groups: Groups,
    ) -> None:
        super().__init__(loader, exact_sampler, batch_collator)
        self.groups, exact_sampler.repeats_in_groups = groups, True
        self.keeps_order = True  # false if the trainer moves generations to other batches, or replaces them
        self.other_reads: list[Read] = []  # this rank's, for rows that the trainer has drawn by itself
        vars(base_loader(loader)).update(collate_fn=list)

    def items(self, skipped: int) -> Iterator[tuple[Batch, BatchMetadata]]:
        """A collective. After a resume within a round, the first batch reads that round again."""
        groups, world = self.groups, self.exact_sampler.world
        ranks = max(world.size // groups.copies, 1)
        for position, slots in enumerate(super().items(skipped), skipped):
            tag, is_new = BatchMetadata(), position % (groups.passes * groups.iterations) == 0
            if is_new or position == skipped:
                rows, own, is_real = self._read_round(cast(list[BatchSlot], slots), tag, is_new)
            size = len(is_real) // ranks // groups.passes
            start = (world.rank // groups.copies * groups.passes + position % groups.passes) * size
            tag.real_slots = is_real[start : start + size]
            tag.samples = sum(tag.real_slots)
            tag.fillers, tag.zero_loss = size - tag.samples, self.keeps_order and not tag.samples
            tag.indices, tag.contents, tag.videos, tag.images = own.indices, own.contents, own.videos, own.images
            yield [copy.deepcopy(row) for row in rows], tag  # trainers change their rows in place

    def _read_round(
        self, slots: list[BatchSlot], tag: BatchMetadata, is_new: bool
    ) -> tuple[Batch, BatchMetadata, list[bool]]:
        """Return this rank's rows, the builder's tag for them, and whether each generation of all ranks is real.

        A group can span ranks, and is skipped on all if one cannot read its row. Rank 0's `tag` gets the round's rows.
        """
        world, batch_collator, distinct = self.exact_sampler.world, self.batch_collator, list(dict.fromkeys(slots))
        with Session.current().sharing_reads(hold_all=True):
            built, own = world.run_and_share_errors(lambda: batch_collator(distinct))
        own.reads, self.other_reads = own.reads + self.other_reads, []
        all_slots, tags = zip(*world.all_gather_list([(slots, own)]), strict=True)
        notes = [note for other in tags for note in other.notes if note.action != "repeated"]
        lost = {note.row: note for note in notes if note.action in LOSING}

        def is_real(slot: BatchSlot) -> bool:
            return slot.role == "turn" and lost.keys().isdisjoint(batch_collator.ids(slot.index))

        tag.build_s = own.build_s
        if world.is_rank0:
            turns = {slot.index: slot for batch in all_slots for slot in batch if slot.role == "turn"}
            ids = [row for index in turns for row in batch_collator.ids(index)]
            tag.reads = [read for other in tags for read in other.reads]
            if is_new:
                tag.rows = [row for row in ids if row not in lost]
                tag.notes = [lost[row] for row in ids if row in lost]
                tag.notes += dict.fromkeys(note for note in notes if note.row not in lost)
                tag.recovered = list({row for other in tags for row in other.recovered} - lost.keys())
            else:  # the checkpoint's totals have these rows already
                tag.notes = [
                    RowEvent(row, "flagged", "left out after a resume", note.why) for row, note in lost.items()
                ]
        by_slot = dict(zip(distinct, built, strict=True))
        rows = [{**by_slot[slot], **({} if is_real(slot) else {FILLER: True})} for slot in slots]
        return rows, own, [is_real(slot) for batch in all_slots for slot in batch]
