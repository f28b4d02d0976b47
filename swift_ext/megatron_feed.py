"""Megatron-SWIFT's training loader, timed, and with our builder inside where a row's loss can be switched off."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from trainfeed.schedule.batches import Tag
from trainfeed.schedule.builder import Builder, Slots
from trainfeed.schedule.dealer import Slot
from trainfeed.schedule.notes import Note


class _Sampler:
    """Passes the stock sampler's batches on, and remembers them until they are trained."""

    def __init__(self, stock: Any, as_slots: bool) -> None:
        self.dealt: deque[list[int]] = deque()
        self.known_bad: dict[int, tuple[Note, ...]] = {}
        self._stock, self._as_slots = stock, as_slots

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self._stock:
            self.dealt.append(list(batch))
            yield [Slot(index, False, self.known_bad.get(index, ())) for index in batch] if self._as_slots else batch


class MegatronFeed:
    def __init__(self, loader: Any, builder: Builder | None, is_sized: bool) -> None:
        self.waited_s = 0.0
        self.taken: list[tuple[Tag, list[int]]] = []  # with each batch's samples
        self.sampler = _Sampler(loader.batch_sampler, builder is not None) if is_sized else None
        self._loader, self._builds = loader, builder is not None
        # DataLoader refuses plain assignment once it is built.
        if self.sampler is not None:
            vars(loader).update(batch_sampler=self.sampler)
        if builder:
            vars(loader).update(dataset=Slots(len(loader.dataset)), collate_fn=builder)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        started = time.perf_counter()
        for item in self._loader:
            batch, tag = item if self._builds else (item, Tag.of_foreign(item))
            self.taken.append((tag, [] if self.sampler is None else self.sampler.dealt.popleft()))
            self.waited_s += time.perf_counter() - started
            yield batch
            started = time.perf_counter()
        self.waited_s += time.perf_counter() - started
