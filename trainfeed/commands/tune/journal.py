"""Manages the output folder of `tune`, and stores the trials there so that an interrupted search can resume."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from trainfeed.commands.tune.records import Choice, Trial
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import json_files

FAST, SAFE, PAGE = "fast.yaml", "safe.yaml", "report.html"
_RECORD, _TRIALS, _LOCK = "trials.json", "trials", ".lock"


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

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.save()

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
