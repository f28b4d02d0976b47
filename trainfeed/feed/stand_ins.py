"""Chooses the sample that a filler is made from, where the slot's own cannot be used."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

from trainfeed.rows.notes import Note
from trainfeed.rows.samples import Samples

_SCANNED, _TRIED = 20_000, 500
_TRIED_IN_AN_OUTAGE = 3  # each costs a whole timeout
Modality = tuple[str, ...] | None  # None is any
Trial = Callable[[int], list[Note] | None]  # why a sample cannot be used, or None if it can


class StandIns:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._chosen: dict[Modality, int] = {}

    def choose(self, index: int, unusable: Collection[int], trial: Trial) -> int | None:
        """Of the same modality if there is one: ranks that call the vision tower unequally often hang under ZeRO."""
        for modality in (self._samples.modality(index), None):
            chosen = self._chosen.get(modality)
            if chosen is None or chosen in unusable:
                chosen = self._search(modality, unusable, trial)
            if chosen is not None:
                self._chosen[modality] = chosen
                return chosen
        return None

    def _search(self, modality: Modality, unusable: Collection[int], trial: Trial) -> int | None:
        alike = (n for n in self._candidates() if modality is None or self._samples.modality(n) == modality)
        outages = 0
        for candidate in itertools.islice(alike, _TRIED):
            if candidate in unusable:
                continue
            notes = trial(candidate)
            if notes is None:
                return candidate
            outages += any(note.fault == "passing" for note in notes)
            if outages == _TRIED_IN_AN_OUTAGE:
                break
        return None

    def _candidates(self) -> Iterator[int]:
        """The same in every process, so that a resumed run is exact, and scattered, since bad rows come in runs."""
        size = len(self._samples.dataset)
        stride = next(n for n in itertools.count(max(round(size * 0.618), 1)) if math.gcd(n, size) == 1)
        return (n * stride % size for n in range(min(size, _SCANNED)))
