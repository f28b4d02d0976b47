"""Runs the trial for each choice within the time limit, and stores the trials so that a search can resume."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.launch import Launcher
from trainfeed.commands.tune.records import Choice, Trial, TrialSpec
from trainfeed.commands.tune.search import OFFER, describe
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console, json_files, machine

FAST, SAFE, PAGE = "fast.yaml", "safe.yaml", "report.html"
_RECORD, _TRIALS, _LOCK = "trials.json", "trials", ".lock"
_LEAST_STEPS = 3
_TIMED_SHARE, _MEASURING_SHARE = 1 / 60, 1 / 4  # of all the time: for the first trial's timed steps, and for lengths
_LATER_TIMED_SHARE = 1 / 100  # a config that is ten times as fast would otherwise be timed for only a moment
_LEAST_PATIENCE_S, _PATIENCE = 60.0, 4  # times the first trial's longest silence. Kernels can take a minute to compile
_CLOSING_S = 3.0  # to end a trial and write the results


class Journal:
    """The trials of one search, as stored in `trials.json`."""

    def __init__(self, folder: Path, key: str) -> None:
        """Resume an unfinished search with the same `key`, or start anew. `key` covers all that affects a trial."""
        self.folder, self._key = folder, key
        stored = json_files.read(folder / _RECORD)
        self.trials: list[Trial] = []
        if stored and stored.get("key") == key and not stored.get("is_finished"):
            self.trials = [Trial.from_record(record) for record in stored["trials"]]
        else:
            shutil.rmtree(folder / _TRIALS, ignore_errors=True)
        self.earlier_trials = len(self.trials)
        self._to_replay = list(self.trials)
        self.save()

    def replay(self, choice: Choice) -> Trial | None:
        """Return a trial of this choice from before the interrupt, if there is one. Each is returned only once."""
        trial = next((trial for trial in self._to_replay if trial.choice == choice), None)
        if trial:
            self._to_replay.remove(trial)
        return trial

    def folder_of(self, trial: Trial) -> Path:
        return self.folder / _TRIALS / str(trial.number)

    def save(self, is_finished: bool = False) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials]
        json_files.write(self.folder / _RECORD, {"key": self._key, "is_finished": is_finished, "trials": trials})


@contextlib.contextmanager
def claimed(folder: Path, config: Path, output_dir: object) -> Iterator[None]:
    """Lock the output folder. Refuse it if the user's files could be overwritten, or if another `tune` uses it."""
    name, real = repr(str(folder)), folder.resolve()
    if output_dir and real.is_relative_to(Path(str(output_dir)).expanduser().resolve()):
        raise TrainfeedError(f"{name} is inside the config's output_dir, where tune never writes. Give another --out.")
    own = [real / part for part in (FAST, SAFE, PAGE, _TRIALS, _RECORD)]
    if any(config.resolve().is_relative_to(path) for path in own):
        raise TrainfeedError(f"The config would be overwritten in {name}. Give another --out.")
    taken = [path.name for path in own if path.exists()]
    if taken and _RECORD not in taken:
        raise TrainfeedError(f"{name} has a {taken[0]} that tune did not write. Give another --out.")
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise TrainfeedError(f"Another tune is writing to {name}. Wait for it, or give another --out.") from None
        except OSError as error:
            raise TrainfeedError(f"Cannot write to {name}: {error.strerror}.") from None
        yield


class OutOfTimeError(Exception):
    """The time limit leaves no room to finish a trial."""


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
        config, spec = self.config.changed(changes), self._spec(choice)
        self.launcher.train(trial, config, folder, spec, left_s, patience_s)
        if trial.outcome == "out of time":
            raise OutOfTimeError(f"Trial {trial.number} was ended. {trial.detail}")
        self._require_same_data(trial)
        self.journal.trials.append(trial)
        self.journal.save()
        return trial

    def _spec(self, choice: Choice) -> TrialSpec:
        """Return a trial's spec. It times at least as many steps as the first that ran, to compare on those rows."""
        spec = TrialSpec(machine.free_memory(), self.cap_bytes, _LEAST_STEPS, self.seconds * _TIMED_SHARE)
        spec.measuring_s = self.seconds * _MEASURING_SHARE
        earlier = self.journal.trials
        if first := next((trial for trial in earlier if trial.outcome == "ran"), None):
            spec.least_steps, spec.least_s = len(first.timed), self.seconds * _LATER_TIMED_SHARE
        if earlier and earlier[0].facts:
            spec.heavy = None if OFFER in choice else earlier[0].facts.heavy
            spec.yardstick_s = earlier[0].facts.yardstick_s
            spec.measuring_s /= 5  # an offer's heaviest batch only has to be approximate
        return spec

    def _require_same_data(self, trial: Trial) -> None:
        first = self.journal.trials[0].facts if self.journal.trials else None
        if first and trial.facts and OFFER not in trial.choice and trial.facts.samples != first.samples:
            self.journal.save(is_finished=True)
            raise TrainfeedError(
                f"The data had {first.samples:,} samples in the first trial, and now has {trial.facts.samples:,}. "
                "Run tune again, and it will start over."
            )
