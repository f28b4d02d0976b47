"""Lines a stream's batches up in rounds of one for each rank, up to the end of a pass."""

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
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.streaming.batches import DROP_LAST, StreamBatch

_MOST_WITHOUT_A_BATCH = 1000  # rounds
_REMEMBERED, _LISTED = 1000, 10  # notes
UNEVEN_END = "the stream ends before every rank has a batch"


@dataclass
class Round:
    """The share of it that this process has read."""

    turns: list[tuple[Batch, StreamBatch]] = field(default_factory=list)
    beside: BatchMetadata = field(default_factory=BatchMetadata)  # news that is of none of these batches
    moves: list[tuple[int, StreamPosition | None]] = field(default_factory=list)
    has_batch: list[float] = field(default_factory=list)  # by process

    def absorb(self, other: "Round") -> None:
        self.beside.add_news(other.beside)
        self.moves += other.moves


@dataclass
class Rounds:
    """Iterating is a collective over `world`, the processes that read."""

    parts: Iterator[tuple[Batch, StreamBatch | None]]
    world: World
    catalog: RowCatalog
    width: int  # the ranks that this process reads for
    reads_all: bool  # every process reads the same rows
    is_traced: bool
    tells_map_notes: bool
    drop_last: bool
    can_fill: bool  # whether the loop can take a batch that carries no loss
    can_mask: bool
    window: int  # a pass is evened out to a multiple of this many rounds
    untold: list[RowEvent] = field(default_factory=list)  # of a pass that had no batch to send them with
    _spare: tuple[Batch, int] | None = None  # a batch to make fillers of, and its samples
    _recent: deque[RowEvent] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _has_warned: bool = False

    def __iter__(self) -> Iterator[tuple[list[tuple[Batch, BatchMetadata]], Round]]:
        held: list[Round] = []  # until there is a batch to make fillers of
        for count, (round_, is_last) in enumerate(self._with_the_end(), 1):
            held.append(round_)
            self._keep_a_spare(round_)
            if is_last:
                held += [Round() for _ in range(-count % self.window)]
            if self._spare is not None:
                for ready in held:
                    yield self._items(ready, is_last and ready is held[-1]), ready
                held.clear()
            elif len(held) > _MOST_WITHOUT_A_BATCH:
                raise self.nothing_usable(_notes_in(held))
        self.untold += _notes_in(held)

    def nothing_usable(self, notes: list[RowEvent]) -> DataError:
        return DataError(f"The stream gives no batch for each rank. Its first rows:{self._listed(notes)}")

    def _listed(self, notes: list[RowEvent]) -> str:
        return "".join(f"\n  {console.plain(self.catalog.describe(note))}" for note in notes[:_LISTED])

    def _with_the_end(self) -> Iterator[tuple[Round, bool]]:
        """One round ahead, so that the last is known as such, and takes along the notes that follow it."""
        waiting, rest = None, Round()
        while True:
            round_, turns = self._read()
            if min(turns) == self.width or (any(turns) and self.can_fill and not self.drop_last):
                if waiting:
                    yield waiting, False
                waiting = round_
                continue
            for _, part in round_.turns:
                reason = DROP_LAST if self.drop_last else UNEVEN_END
                round_.beside.add_news(part.tag)
                round_.beside.notes += [trace.note("dropped", reason) for trace in part.traces]
            rest.absorb(round_)
            if not any(turns):
                break
        if waiting:
            waiting.absorb(rest)
            yield waiting, True
        else:
            self.untold += rest.beside.notes

    def _read(self) -> tuple[Round, list[float]]:
        """With the number of turns that each process has got."""
        round_, digest, error = Round(), 0, None
        try:
            digest = self._fill(round_)
        except TrainfeedError as own:
            error = own
        has_batch = any(batch is not None for batch, _ in round_.turns)
        numbers = [len(round_.turns), digest, has_batch, error is not None]
        turns, digests, round_.has_batch, failed = self.world.all_gather_floats(numbers)
        if any(failed):  # all ranks stop here, so that they can save together
            self.world.raise_on_all(error)
        if self.reads_all and len(set(zip(turns, digests, strict=True))) > 1:
            self._disagree()
        return round_, turns

    def _fill(self, round_: Round) -> int:
        """Read this process's share of a round. Return the digest of its rows."""
        digest = 0
        for batch, part in self.parts:
            if part is None:
                continue
            round_.moves.append((part.worker, part.mark))
            self._recent += [note for note in part.map_notes if note.action == "dropped"]
            if self.tells_map_notes:
                round_.beside.notes += part.map_notes
            if not part.takes_turn:
                round_.beside.add_news(part.tag)
                continue
            round_.turns.append((batch, part))
            digest = part.digest
            if len(round_.turns) == self.width:
                break
        return digest

    def _disagree(self) -> None:
        text = "Each rank reads the whole stream and keeps its slice, but the ranks have read different rows."
        if self.is_traced:
            each = self.world.all_gather_list([list(self._recent)])
            odd = [note for notes in each for note in notes if not all(note in others for others in each)]
            cause = f" Only some of them dropped:{self._listed(list(dict.fromkeys(odd)))}\n" if odd else " "
            raise DataError(
                f"{text} Rows would be lost or trained twice.{cause}"
                "See that every node has the same files, and resume from the last checkpoint."
            )
        if not self._has_warned:  # the user's own code may vary a row on purpose
            self._has_warned = True
            console.say(f"{text} Unless only their augmentation differs, rows are being lost or trained twice.")

    def _keep_a_spare(self, round_: Round) -> None:
        own = [(batch, part.tag) for batch, part in round_.turns if batch is not None][-1:]
        spares = [(_copied(batch), tag.samples + tag.fillers + tag.repeats) for batch, tag in own]
        if self._spare is None and any(round_.has_batch) and not all(round_.has_batch):
            lent = self.world.all_gather_list(spares if self.world.rank == round_.has_batch.index(1) else [])
            spares = spares or lent
        if spares:
            self._spare = spares[0]

    def _items(self, round_: Round, ends_pass: bool) -> list[tuple[Batch, BatchMetadata]]:
        items = [(batch, part.tag) for batch, part in round_.turns]
        items += [(None, BatchMetadata()) for _ in range(self.width - len(items))]
        items[0][1].add_news(round_.beside)
        for _, tag in items:
            tag.ends_pass = ends_pass
        return [(self._filler(tag) if batch is None else batch, tag) for batch, tag in items]

    def _filler(self, tag: BatchMetadata) -> Batch:
        assert self._spare is not None
        batch, tag.fillers = _copied(self._spare[0]), self._spare[1]
        if self.can_mask and isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels")):
            batch.update(without_loss(batch))  # type: ignore[attr-defined]
        tag.zero_loss = True
        tag.count_tokens(batch)
        return batch


def _copied(batch: Batch) -> Batch:
    """Trainers take entries out of a batch, but leave its tensors alone."""
    return copy.copy(batch) if isinstance(batch, Mapping) else copy.deepcopy(batch)


def _notes_in(rounds: list[Round]) -> list[RowEvent]:
    tags = [tag for round_ in rounds for tag in (round_.beside, *(part.tag for _, part in round_.turns))]
    return [note for tag in tags for note in tag.notes]
