"""Takes the place of the collator in loaders that we do not deal, such as a stream's."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from trainfeed import activation, journal, scratch
from trainfeed.errors import DataError, VideoError
from trainfeed.schedule.batches import without_loss
from trainfeed.schedule.notes import Note, from_journal


class GuardedCollator:
    def __init__(self, collate: Callable[[Any], Any], can_mask: bool) -> None:
        self._token = activation.Token()
        self._collate = collate
        self._can_mask = can_mask
        self._last_good: Any = None

    def __call__(self, samples: Any) -> Any:
        with journal.keep(share=not self._can_mask) as book:
            try:
                return self._collate_usable(samples)
            except StopIteration as error:  # to a loader's iterator it would mean that the data has ended
                raise DataError("The collator raised StopIteration. Do the tokens of a row match its media?") from error
            finally:
                for read in book.reads:
                    scratch.post({"read": vars(read)})
                for note in from_journal(None, book):
                    scratch.post({"note": dataclasses.asdict(note)})

    def _collate_usable(self, samples: Any) -> Any:
        if not (self._can_mask and isinstance(samples, list) and all(_has_labels(sample) for sample in samples)):
            return self._collate(samples)
        try:
            batch = self._collate([dict(sample) for sample in samples])
        except VideoError:
            usable = [sample for sample in samples if self._is_usable(sample)]
            if (stand_in := usable[0] if usable else self._last_good) is None:
                raise
            fillers = [without_loss(stand_in) for _ in samples[len(usable) :]]
            return self._collate([dict(sample) for sample in usable + fillers])
        self._last_good = samples[0] if samples[0].get("videos") or self._last_good is None else self._last_good
        return batch

    def _is_usable(self, sample: Any) -> bool:
        try:
            self._collate([dict(sample)])
        except VideoError as error:
            scratch.post({"note": dataclasses.asdict(Note.of_error(None, "skipped", error))})
            return False
        return True


def _has_labels(sample: Any) -> bool:
    return isinstance(sample, Mapping) and sample.get("labels") is not None
