"""Writes the results of a search: the two configs, the page, and the lines for the console."""

import math
from dataclasses import dataclass
from pathlib import Path

from humanize import naturalsize

from trainfeed.commands.job import Config
from trainfeed.commands.tune import compare
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import MARK, Change, ConfigText, spell, with_changes
from trainfeed.commands.tune.launch import Launcher
from trainfeed.commands.tune.records import Trial
from trainfeed.commands.tune.runner import FAST, PAGE, SAFE
from trainfeed.commands.tune.search import BATCH, Search, describe, margin
from trainfeed.report import templates
from trainfeed.runtime import console, json_files
from trainfeed.schedule.layout import Layout, ceil_div
from trainfeed.schedule.plan import Plan

HEADER_START = "Written by `trainfeed tune`"
_USUAL_TRIALS = 15  # in a whole search
_DEFAULT_EPOCHS = 3  # of transformers, which both frameworks keep


@dataclass
class TunedConfig:
    """A config that `tune` writes: fast.yaml or safe.yaml."""

    name: str
    summary: list[str]
    command: str
    changes: list[Change]


@dataclass
class MeasuredOffer:
    """An offer, and what its trial measured."""

    name: str
    result: str
    consequence: str
    lines: list[str]  # to put in fast.yaml


@dataclass
class ResultLine:
    """One line in the table of trials."""

    trial: Trial
    name: str
    step_s: float | None
    gain: float | None
    waiting: float | None
    verdict: str
    is_usable: bool


def steps_of(config: Config, epoch_steps: int) -> int:
    """Return how many steps a Trainer takes with the user's config. A trial's own `max_steps` is not theirs."""
    epochs, most = float(config.get("num_train_epochs") or _DEFAULT_EPOCHS), config.get("max_epochs")
    max_steps = int(config.get("max_steps") or -1)
    return Plan(None, epoch_steps, 1, 1, 1, epochs, max_steps, None if most is None else float(most)).total_steps


def run_length(steps: int, step_s: float) -> str:
    """Return a sentence that says how long a run of these steps takes."""
    total = console.seconds(steps * step_s)
    return f"The whole run of {console.count(steps, 'step')} would take about {total}, without evaluation and saves."


def _memory(trial: Trial) -> str:
    assert trial.memory
    used, limit = (naturalsize(size, binary=True) for size in (trial.memory.used, trial.memory.limit))
    return f"{used} of {limit} of {trial.memory.name}"


def _lines_that_differ(before: Config, changes: list[Change]) -> list[str]:
    values = with_changes(before, changes)
    lines = [f"{key}: {spell(value)}" for key, value in values.items() if before.get(key) != value]
    return lines + [f"remove {key}" for key in before if key not in values]


@dataclass
class Results:
    """Describes a search at any moment, finished or not."""

    search: Search
    adapter: TuneAdapter
    launcher: Launcher
    source: Path
    config: ConfigText  # with `given` in it
    given: list[Change]  # the overrides, and what switches trainfeed on
    folder: Path

    def progress(self, trial: Trial) -> str:
        """Return the line to print after a trial."""
        line = self._line(trial)
        if line.step_s is None:
            return f"  {line.verdict}"
        gain = "" if line.gain is None else f", {line.gain:.2f}x"
        fault = "" if line.is_usable else f" {line.verdict}"
        return f"  {console.seconds(line.step_s)} per step{gain}; {_memory(trial)}.{fault}"

    def _line(self, trial: Trial) -> ResultLine:
        standings, best = self.search.standings, self.search.best
        fault = standings.fault(trial)
        labels = []
        if standings.is_offer(trial.choice):
            labels.append("Not applied")
        elif best:
            labels += [name for name, chosen in ((FAST, best), (SAFE, standings.safest(best))) if chosen is trial]
        line = ResultLine(trial, describe(trial.choice), None, None, None, fault or ", ".join(labels), not fault)
        if trial.outcome == "ran":
            line.step_s, line.waiting = compare.step_s(trial), compare.waiting(trial)
            line.gain = compare.gain(trial, standings.start) if standings.start.outcome == "ran" else None
        return line

    def _speed(self, trial: Trial) -> str:
        start, pace = self.search.standings.start, f"{console.seconds(compare.step_s(trial))} per step"
        if not trial.choice:
            return f"It has your own settings: {pace}."
        if start.outcome != "ran":
            return f"It takes {pace}."
        after, before = (console.seconds(compare.step_s(one)) for one in compare.side_by_side(trial, start))
        return f"It is {compare.gain(trial, start):.2f} times as fast as yours: {after} per step, instead of {before}."

    def _length(self, trial: Trial) -> list[str]:
        """Return the whole run's length with this trial's settings, or nothing if its steps are not known."""
        facts, config = trial.facts or self.search.standings.space.facts, self.config.values
        batches = Layout(facts.samples, facts.ranks, facts.batch, facts.drops_last).batches
        if self.adapter.has_a_trainer:
            steps = steps_of(config, ceil_div(batches, facts.accumulation))
        else:  # Megatron's steps run across the ends of epochs
            by_epochs = batches * int(config.get("num_train_epochs") or 0) // facts.accumulation
            steps = by_epochs or int(config.get("train_iters") or 0)
        return [run_length(steps, compare.step_s(trial))] if steps else []

    def headline(self, is_finished: bool) -> str:
        """Return the main result."""
        start, best = self.search.standings.start, self.search.best
        if not is_finished and not any(trial.choice for trial in self.search.standings.trials):
            minutes = math.ceil(_USUAL_TRIALS * start.seconds / 60)
            own = "Your config was measured" if best else "Your config runs out of memory"
            return (
                f"{own}. Nothing else was tried: one trial takes {console.seconds(start.seconds)}, "
                f"so a search needs about --minutes {max(minutes, 1)}."
            )
        if best is None:
            return "Your config runs out of memory, and no other config that was tried can be used."
        if start.outcome != "ran":
            return f"Your config runs out of memory. {FAST} fits, even on the heaviest batch."
        if not best.choice and not is_finished:
            tried = len({describe(trial.choice) for trial in self.search.standings.trials if trial.choice})
            return f"No faster settings were found so far, in {console.count(tried, 'other config')}."
        if not best.choice:
            return "No faster settings found that give the same result as your config."
        return f"{FAST} is {compare.gain(best, start):.2f} times as fast as your config."

    def _written(self, name: str, trial: Trial) -> TunedConfig:
        wanted = self.search.standings.safe_margin
        summary = [
            self._speed(trial),
            *self._length(trial),
            f"On the heaviest batch it needs {_memory(trial)}, which leaves a margin of {max(margin(trial), 0):.0%}.",
        ]
        if name == SAFE and margin(trial) < wanted:
            summary.append(f"No trial kept the margin of {wanted:.0%} that was asked for. This one came nearest.")
        space = self.search.standings.space
        if why := space.why_batch_matters(space.batch_of(trial.choice)):
            summary.append(f"With --any-batch, its result differs from your config's, because {why}.")
        return TunedConfig(name, summary, self.launcher.typed(self.folder / name), space.changes(trial.choice))

    def configs(self) -> list[TunedConfig]:
        """Return the fast and the safe config, or nothing if no trial can be used."""
        best = self.search.best
        return [self._written(FAST, best), self._written(SAFE, self.search.standings.safest(best))] if best else []

    def offers(self) -> list[MeasuredOffer]:
        """Return the changes that were not applied because they change the data or the result."""
        search, space, offers = self.search, self.search.standings.space, []
        if search.best is None:
            return []
        if trial := search.offers.get(BATCH):
            size = space.batch_of(trial.choice)
            consequence = f"The result differs, because {space.why_batch_matters(size)}. --any-batch accepts that."
            offers.append(self._offered(f"batch {size}", trial, consequence, self.adapter.batch(size, space.facts)))
        for name, offer in space.offers.items():
            offers.append(self._offered(name, search.offers.get(name), offer.consequence, offer.changes))
        return offers

    def _offered(self, name: str, trial: Trial | None, consequence: str, changes: list[Change]) -> MeasuredOffer:
        best = self.search.best
        assert best
        if trial is None:
            result = "Not measured."
        elif fault := self.search.standings.fault(trial):
            result = fault
        elif compare.is_faster(trial, best):
            result = f"{compare.gain(trial, best):.2f} times as many rows per second as {FAST}."
        else:
            result = f"No faster than {FAST}."
        fast = with_changes(self.config.values, self.search.standings.space.changes(best.choice))
        return MeasuredOffer(name, result, consequence, _lines_that_differ(fast, changes))

    def notes(self) -> list[str]:
        """Return remarks on the limits of the measurements."""
        facts = self.search.standings.space.facts
        notes = [f"The heaviest sample is {facts.heaviest_rows}."]
        if facts.unmeasured:
            notes.append(
                f"There was no time to find the length of {facts.unmeasured:,} of the {facts.samples:,} samples, and "
                "one of them may be heavier. Run tune again: it keeps the lengths that it has found."
            )
        if facts.has_dropout:
            notes.append(
                "Losses were compared without dropout. With it, another batch size or kernel gives different masks."
            )
        if facts.grouping_saves:
            notes.append(f"{facts.grouping_saves} tune never sets it. Set it yourself, and tune again.")
        if facts.missing_kernels:
            notes.append(f"The model would be faster after: pip install {' '.join(facts.missing_kernels)}")
        return notes

    def _offer_lines(self) -> list[str]:
        lines = []
        for offer in self.offers():
            lines += [f"  {offer.name}: {offer.result} {offer.consequence}", *(f"    {line}" for line in offer.lines)]
        return ["Not applied, since each changes the data or the result:", *lines] if lines else []

    def write(self, ending: str | None) -> None:
        """Write the configs and the page. `ending` says why the search is not finished, or is None if it is."""
        if self.search.best is None:  # those of an earlier search would seem to be this one's
            for name in (FAST, SAFE):
                (self.folder / name).unlink(missing_ok=True)
        for written in self.configs():
            header = [
                f'{HEADER_START} from {str(self.source)!r}. Each changed line is marked "{MARK}".',
                *written.summary,
                f"Run: {written.command}",
                *(self._offer_lines() if written.name == FAST else []),
                "",
            ]
            json_files.write_text(self.folder / written.name, [self.config.changed(written.changes).under(header)])
        standings = self.search.standings
        page = templates.render(
            "commands/tune/tune.html.j2",
            results=self,
            headline=self.headline(is_finished=ending is None),
            ending=ending,
            facts=standings.space.facts,
            lines=[self._line(trial) for trial in standings.trials],
            skipped=[(describe(choice), why) for choice, why in self.search.skipped],
            spell=spell,
        )
        json_files.write_text(self.folder / PAGE, [page])

    def describe(self, ending: str | None) -> list[str]:
        """Return the lines to print at the end."""
        lines = [self.headline(is_finished=ending is None)]
        configs = self.configs()
        for written in configs:
            fast = configs[0]
            is_twin = written.name == SAFE and (written.summary, written.changes) == (fast.summary, fast.changes)
            changed = [f"  {line}" for line in _lines_that_differ(self.config.values, written.changes)]
            summary = [f"The same as {FAST}."] if is_twin else [*written.summary, *changed]
            lines += [f"{written.name}:", *(f"  {line}" for line in summary), f"  Run: {written.command}"]
        lines += [*self._offer_lines(), *self.notes(), *filter(None, [ending])]
        return [*lines, f"Report: {str(self.folder / PAGE)!r}"]
