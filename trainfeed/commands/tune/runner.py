"""Runs the trial for each choice, within the user's time limit."""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainfeed.commands.tune import launch
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.journal import Journal
from trainfeed.commands.tune.launcher import Launcher
from trainfeed.commands.tune.records import Choice, Orders, Trial
from trainfeed.commands.tune.space import OFFER, describe
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console, json_files, machine

_LEAST_STEPS = 3
_TIMED_SHARE, _MEASURING_SHARE = 1 / 60, 1 / 4  # of all the time: for the first trial's timed steps, and for lengths
_LATER_TIMED_SHARE = 1 / 100  # a config that is ten times as fast would otherwise be timed for only a moment
_LEAST_PATIENCE_S, _PATIENCE = 60.0, 4  # times the first trial's longest silence. Kernels can take a minute to compile
_CLOSING_S = 3.0  # to end a trial and write the results

Launch = Callable[[Trial, Sequence[str], Path, Orders, float, float], None]  # as `launch.run`


class OutOfTimeError(Exception):
    """The time limit leaves no room to finish a trial."""


def run_config(
    start: Launch,
    trial: Trial,
    config: ConfigText,
    launcher: Launcher,
    folder: Path,
    orders: Orders,
    limit_s: float,
    patience_s: float,
) -> None:
    """Write a trial's config into its folder, run it, and delete what the framework saved."""
    json_files.write_text(file := folder / "config.yaml", [config.text])
    with tempfile.TemporaryDirectory(prefix="trainfeed-") as plain_folder:
        if len(str(file).split()) > 1:  # LLaMA-Factory splits its torchrun command at each space
            file = Path(shutil.copy(file, plain_folder))
        start(trial, launcher.command(file), folder, orders, limit_s, patience_s)
    shutil.rmtree(folder / "output", ignore_errors=True)


def failure_of(headline: str, trial: Trial, folder: Path) -> TrainfeedError:
    """Return the error to raise when a required trial has failed."""
    if trial.outcome == "refused":
        return TrainfeedError(trial.detail)
    log = folder / launch.LOG_FILE
    offline = "" if trial.facts or trial.doing else " Trials run with HF_HUB_OFFLINE=1, unless you set it to 0."
    return TrainfeedError(f"{headline} ({trial.outcome}). {trial.detail}\nSee {str(log)!r}.{offline}")


@dataclass
class Runner:
    """Runs trials and stores them in the journal, or takes them from there when a search resumes."""

    adapter: TuneAdapter
    config: ConfigText
    journal: Journal
    launcher: Launcher
    seconds: float
    deadline: float  # on the monotonic clock
    cap_bytes: int | None
    launch: Launch = launch.run

    def measure(self, choice: Choice, changes: list[Change]) -> Trial:
        """Return a trial of the config with these changes. Raise OutOfTimeError if it cannot finish in time."""
        trial = self._once(choice, changes)
        if trial.outcome == "ran" and any(step.filled_cache for step in trial.timed):
            return self._once(choice, changes)  # the trials after it will find the frames cached, so it must too
        return trial

    def _once(self, choice: Choice, changes: list[Change]) -> Trial:
        if replayed := self.journal.replay(choice):
            return replayed
        earlier, left_s = self.journal.trials, self.deadline - time.monotonic() - _CLOSING_S
        if left_s < min((trial.seconds for trial in earlier if trial.outcome == "ran"), default=0):
            raise OutOfTimeError
        trial = Trial(choice, number=len(earlier) + 1)
        console.say(f"Trial {trial.number}, with {console.seconds(max(left_s, 0))} left: {describe(choice)}")
        folder = self.journal.folder_of(trial)
        shutil.rmtree(folder, ignore_errors=True)  # of a trial that was interrupted
        changes = [*changes, *self.adapter.for_a_trial(folder / "output", is_first=not earlier)]
        silences = [other.longest_silence_s for other in earlier if other.facts]
        patience_s = max(_PATIENCE * silences[0], _LEAST_PATIENCE_S) if silences else left_s
        config, orders = self.config.changed(changes), self._orders(choice)
        run_config(self.launch, trial, config, self.launcher, folder, orders, left_s, patience_s)
        if trial.outcome == "out of time":
            raise OutOfTimeError(f"Trial {trial.number} was ended. {trial.detail}")
        self._require_same_data(trial)
        self.journal.add(trial)
        return trial

    def _orders(self, choice: Choice) -> Orders:
        """Return a trial's orders. It times at least as many steps as the first that ran, to compare on those rows."""
        orders = Orders(machine.free_memory(), self.cap_bytes, _LEAST_STEPS, self.seconds * _TIMED_SHARE)
        orders.measuring_s = self.seconds * _MEASURING_SHARE
        earlier = self.journal.trials
        if first := next((trial for trial in earlier if trial.outcome == "ran"), None):
            orders.least_steps, orders.least_s = len(first.timed), self.seconds * _LATER_TIMED_SHARE
        if earlier and earlier[0].facts:
            orders.heavy = None if OFFER in choice else earlier[0].facts.heavy
            orders.yardstick_s = earlier[0].facts.yardstick_s
            orders.measuring_s /= 5  # an offer's heaviest batch only has to be approximate
        return orders

    def _require_same_data(self, trial: Trial) -> None:
        first = self.journal.trials[0].facts if self.journal.trials else None
        if first and trial.facts and OFFER not in trial.choice and trial.facts.samples != first.samples:
            self.journal.save(is_finished=True)
            raise TrainfeedError(
                f"The data had {first.samples:,} samples in the first trial, and now has {trial.facts.samples:,}. "
                "Run tune again, and it will start over."
            )
