"""Computes Megatron-SWIFT's steps and saves, with no I/O. A step can span the end of an epoch."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction

from trainfeed.errors import ScheduleError, SettingsError
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.plan import LISTED_SAVES, list_saves


@dataclass(frozen=True)
class MegatronPlan:
    """The steps and saves of a Megatron-SWIFT run."""

    samples: int | None  # None for a stream, or where generation decides what an epoch is
    ranks: int  # data-parallel
    batch_size: int
    step_samples: int
    total_steps: int
    save_steps: int | None
    saves_each_epoch: bool
    save_every_epochs: float | None

    @property
    def epoch_samples(self) -> int:
        return (self.samples or 0) // (self.ranks * self.batch_size) * self.ranks * self.batch_size

    def check(self) -> None:
        """Refuse a run that has no step, or that saves by epoch but has no known epoch length."""
        if self.samples is None and self.save_every_epochs:
            raise SettingsError(
                "save_every_epochs cannot apply: this run's epochs have no known length. Use save_steps."
            )
        if self.samples is not None and not (self.epoch_samples and self.total_steps):
            raise ScheduleError(
                f"The run would have no step: {count(self.samples, 'sample')} an epoch cannot fill "
                f"{count(self.ranks, 'rank')} x micro batch {self.batch_size} and a global batch of "
                f"{self.step_samples}. Lower micro_batch_size or global_batch_size."
            )

    def crosses(self, consumed: int, epochs: float | None) -> bool:
        """Return whether the step that ends at `consumed` samples is the first at or past a multiple of `epochs`."""
        interval = Fraction(epochs or 0).limit_denominator(10**6) * self.epoch_samples
        return bool(interval) and consumed // interval > (consumed - self.step_samples) // interval

    def saves_at(self, consumed: int) -> bool:
        """Return whether a save by epoch is due after `consumed` samples."""
        return self.crosses(consumed, 1 if self.saves_each_epoch else None) or self.crosses(
            consumed, self.save_every_epochs
        )

    def saves(self) -> list[int]:
        """Return the numbers of all steps that save."""
        return [
            step
            for step in range(1, self.total_steps + 1)
            if step == self.total_steps
            or step % (self.save_steps or math.inf) == 0
            or self.saves_at(step * self.step_samples)
        ]

    def describe(self) -> list[str]:
        lines = [
            f"{count(self.ranks, 'rank')} x micro batch {self.batch_size}, {count(self.step_samples, 'sample')} a step"
        ]
        if self.samples is None:
            lines += ["where epochs end cannot be known in advance", count(self.total_steps, "step")]
        else:
            epochs = self.total_steps * self.step_samples / self.epoch_samples
            lines += [
                f"{self.epoch_samples / self.step_samples:.4g} steps an epoch; a step can span two epochs",
                f"the sampler drops {count(self.samples - self.epoch_samples, 'sample')} an epoch",
                f"{count(self.total_steps, 'step')} in all, to epoch {epochs:.4g}",
            ]
        return [*lines, list_saves(self.saves())]

    def as_dict(self) -> Record:
        accumulation = self.step_samples // (self.ranks * self.batch_size)
        return {**dataclasses.asdict(self), "accumulation": accumulation, "saves": self.saves()[:LISTED_SAVES]}
