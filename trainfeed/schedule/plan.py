"""Computes a run's steps and saves before the first step."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import Any

from trainfeed.errors import ScheduleError, SettingsError
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import Curve, Geometry, Groups, Layout, ceil_div

LISTED_SAVES = 1000
_PRINTED_SAVES = 12


def list_saves(saves: list[int]) -> str:
    """Describe the steps at which a run saves, and shorten a long list."""
    shown = saves if len(saves) <= _PRINTED_SAVES else [*saves[: _PRINTED_SAVES - 2], "...", saves[-1]]
    return f"{count(len(saves), 'save')}, at step {', '.join(map(str, shown))}"


@dataclass(frozen=True)
class Plan:
    """Holds a run's batch sizes and limits, and computes its steps and saves. The fields are stored in the logs."""

    layout: Layout | None  # None for a stream, or for a kind of loader that we do not know
    batches: int | None  # per rank and epoch; None for a stream
    ranks: int
    batch_size: int
    accumulation: int
    epochs: float
    max_steps: int = -1
    max_epochs: float | None = None
    save_strategy: str = "no"
    save_steps: float = 0
    save_every_epochs: float | None = None
    save_total_limit: int | None = None
    # After a resume with another global batch, steps go on rising from where they were.
    resumed_step: int = 0
    step_offset: int = 0  # a step's number, minus the one that it would have had with this batch from the start
    added_steps: int = 0  # to the run's end, so that it ends at the same epoch
    groups: Groups | None = None  # with these, a sample is one generation

    @classmethod
    def of(cls, args: Any, layout: Layout | None, batches: int | None, ranks: int, every: float | None) -> "Plan":
        """Return the plan for either framework's training arguments. `every` is `save_every_epochs`."""
        return cls(
            layout,
            batches,
            layout.ranks if layout else ranks,
            layout.batch_size if layout else args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            args.num_train_epochs,
            args.max_steps,
            getattr(args, "max_epochs", None),
            args.save_strategy.value if isinstance(args.save_strategy, Enum) else args.save_strategy,
            args.save_steps or 0,
            every,
            args.save_total_limit,
        )

    def in_groups(self, groups: Groups) -> "Plan":
        """Return this plan of a generating trainer's loader, in the batches that the model trains on."""
        layout = groups.layout(self.ranks)
        sizes = {"batches": layout.batches, "ranks": layout.ranks, "batch_size": layout.batch_size}
        return dataclasses.replace(self, layout=layout, groups=groups, **sizes)  # type: ignore[arg-type]

    def check(self) -> None:
        """Raise if an epoch would have no step, or if `save_every_epochs` cannot apply."""
        if self.batches == 0:
            raise ScheduleError(self._why_no_steps())
        if self.save_every_epochs and self.batches is None:
            raise SettingsError(
                "save_every_epochs cannot apply: a stream's epochs have no known length. Use save_steps."
            )
        if self.save_every_epochs and self.save_strategy == "best":
            raise SettingsError("save_every_epochs cannot apply with save_strategy: best. Remove one of them.")

    def _why_no_steps(self) -> str:
        if self.groups and self.groups.rows:
            return (
                f"An epoch would have no step: {count(self.groups.rows, 'row')} cannot fill a round of "
                f"{self.groups.round_rows:,}. Add rows, or lower generation_batch_size or the batch size."
            )
        if self.layout and not self.layout.samples:
            return "An epoch would have no step: no row is left to train on. See the rows removed in preprocessing."
        samples = count(self.layout.samples, "sample") if self.layout else "the samples"
        return (
            f"An epoch would have no step: {samples} cannot fill {count(self.ranks, 'rank')} x batch "
            f"{self.batch_size} = {self.ranks * self.batch_size}, and drop_last discards what is left. Set "
            "dataloader_drop_last (or trainfeed's drop_last) to false, or lower per_device_train_batch_size."
        )

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self.batches is None else ceil_div(self.batches, self.accumulation)

    @property
    def scheduled_steps(self) -> int:
        """Return the step at which the learning rate's schedule ends."""
        if self.max_steps > 0:
            return self.max_steps
        # In floating point, as the trainer does it: 1.1 epochs of 100 steps come to 111.
        return math.ceil(self.epochs * (self.steps_per_epoch or 0)) + self.added_steps

    @property
    def total_steps(self) -> int:
        """Return the step at which the run ends. With `max_epochs`, that can be before the schedule ends."""
        if self.max_epochs is None or self.steps_per_epoch is None:
            return self.scheduled_steps
        return min(self.scheduled_steps, max(math.ceil(self.max_epochs), 1) * self.steps_per_epoch + self.step_offset)

    @property
    def step_samples(self) -> int:
        return self.geometry.step_samples

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.ranks, self.batch_size, self.accumulation)

    @property
    def curve(self) -> Curve | None:
        """Return the map from progress to the learning rate's schedule, or None if the layout is not known."""
        if self.layout is None or not self.steps_per_epoch:
            return None
        return Curve(self.steps_per_epoch, self.step_samples / (self.layout.samples - self.layout.dropped))

    @property
    def last_step_samples(self) -> int | None:
        """Return the number of samples in the last step of each epoch, without fillers."""
        if self.layout is None or not self.steps_per_epoch:
            return None
        return self.layout.samples - self.layout.dropped - (self.steps_per_epoch - 1) * self.step_samples

    def ends_epoch(self, step: int) -> bool:
        return bool(self.steps_per_epoch and (step - self.step_offset) % self.steps_per_epoch == 0)

    def is_epoch_multiple(self, step: int) -> bool:
        """Return whether this is the first step at or past a multiple of `save_every_epochs`."""
        if not (self.save_every_epochs and self.steps_per_epoch):
            return False
        interval, own_step = self._epoch_interval(), step - self.step_offset
        return own_step // interval > (own_step - 1) // interval

    def _epoch_interval(self) -> Fraction:
        epochs = Fraction(self.save_every_epochs or 0).limit_denominator(10**6)
        return max(epochs * (self.steps_per_epoch or 0), Fraction(1))

    def saves(self) -> Iterator[int]:
        """Yield the steps of the saves that are still to come."""
        series: list[tuple[int, Fraction]] = []  # where each starts, and its interval
        if self.save_every_epochs and self.steps_per_epoch:
            series.append((self.step_offset, self._epoch_interval()))
        if self.save_strategy == "epoch" and self.steps_per_epoch:
            series.append((self.step_offset, Fraction(self.steps_per_epoch)))
        if self.save_strategy == "steps" and self.save_steps > 0:
            steps = self.save_steps * self.scheduled_steps if self.save_steps < 1 else self.save_steps
            series.append((0, Fraction(math.ceil(steps))))
        step = self.resumed_step
        while series:
            following = min(start + math.ceil(((step - start) // every + 1) * every) for start, every in series)
            if following > self.total_steps:
                break
            step = following
            yield step
        if self.save_strategy in ("steps", "epoch") and step < self.total_steps:
            yield self.total_steps

    def as_dict(self) -> Record:
        """Return the plan as the logs and checkpoints store it."""
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "layout"}
        for name in ("samples", "drop_last", "padding", "dropped"):
            record[name] = getattr(self.layout, name, None)
        for name in ("steps_per_epoch", "step_samples", "last_step_samples", "total_steps"):
            record[name] = getattr(self, name)
        record["groups"] = self.groups and {**dataclasses.asdict(self.groups), "dropped": self.groups.dropped}
        record["saves"] = list(itertools.islice(self.saves(), LISTED_SAVES))
        return record

    def describe(self, padding_repeats: bool = False) -> list[str]:
        """Return the lines that are printed before the first step."""
        noun = "generation" if self.groups else "sample"
        lines = [
            f"{count(self.ranks, 'rank')} x batch {self.batch_size} x accumulation {self.accumulation} "
            f"= {count(self.step_samples, noun)} a step"
        ]
        if self.steps_per_epoch is None:
            lines.append("streaming: the rows, the steps in an epoch and where epochs end cannot be known in advance")
            return [*lines, f"{count(self.total_steps, 'step')} (max_steps)", *self._describe_saves()]
        last = "" if self.last_step_samples is None else f"; the last has {count(self.last_step_samples, noun)}"
        lines.append(f"{count(self.steps_per_epoch, 'step')} an epoch{last}")
        if self.layout is None:
            lines.append("trainfeed does not know this kind of loader, so it cannot check that each row is used once")
        elif self.groups:
            lines += self.groups.describe()
        elif self.layout.padding:
            padding = count(self.layout.padding, "repeated sample" if padding_repeats else "zero-loss filler")
            lines.append(f"{padding} an epoch to even out the ranks")
        elif self.layout.drop_last:
            lines.append(f"drop_last costs {count(self.layout.dropped, 'sample')} an epoch")
        ends_early = self.total_steps < self.scheduled_steps
        limit = " (max_epochs)" if ends_early else " (max_steps)" if self.max_steps > 0 else ""
        lines.append(f"{count(self.total_steps, 'step')} in all{limit}, to epoch {self._epoch_at(self.total_steps)}")
        if ends_early:
            lines.append(
                f"warning: the learning rate's schedule, warm-up included, spans {self.scheduled_steps:,} steps, and "
                f"the run ends {self.total_steps / self.scheduled_steps:.1%} of the way through it. "
                "Set num_train_epochs in place of max_epochs and max_steps"
            )
        return [*lines, *self._describe_saves()]

    def _epoch_at(self, step: int) -> str:
        epochs, rest = divmod(step - self.step_offset, self.steps_per_epoch or 1)
        return f"{epochs + rest * self.accumulation / (self.batches or 1):.4g}"

    def _describe_saves(self) -> list[str]:
        if self.save_strategy == "best":
            return ["saves at each new best evaluation"]
        if self.save_strategy == "epoch" and self.batches is None:
            return ["saves when the stream ends, and at the last step"]
        saves = list(self.saves())
        if not saves:
            return ["no checkpoints"]
        lines = [list_saves(saves)]
        old = saves[: -self.save_total_limit] if self.save_total_limit else []
        saves_each_epoch = self.save_strategy == "epoch"
        removed = [step for step in old if self.is_epoch_multiple(step) or (saves_each_epoch and self.ends_epoch(step))]
        if removed:
            lines.append(
                f"save_total_limit {self.save_total_limit} will remove {count(len(removed), 'epoch save')}, "
                f"up to step {removed[-1]}; raise or unset it to keep them"
            )
        return lines
