"""Starts one trial, and records its events and how it ends. `verify` starts its runs in the same way."""

import dataclasses
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainfeed.commands import progress
from trainfeed.commands.tune import TRIAL_VARIABLE
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import ConfigText
from trainfeed.commands.tune.records import EVENTS_FILE, NO_MEMORY, SPEC_FILE, Facts, Gauge, Step, Trial, TrialSpec
from trainfeed.commands.tune.trial import supervisor
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Record

LOG_FILE = "log.txt"
_POLL_S = 0.1
_TAIL_BYTES, _LAST_LINES, _MOST_DETAIL = 200_000, 50, 400
_KILLED = (128 + signal.SIGKILL, 256 - signal.SIGKILL)  # the second is from a launcher that exits with -9
# A trial that crashes leaves only its exit status and its log, so its error must be read from the text.
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .*)")
_LAUNCHERS_ERROR = re.compile(r"CalledProcessError|ChildFailedError")
_LOGGERS_OFF = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "COMET_MODE": "DISABLED"}
_PLACE = "{config}"

Launch = Callable[[Trial, Sequence[str], Path, TrialSpec, float, float], None]  # as `run`


def environment_for(folder: Path, spec: TrialSpec) -> dict[str, str]:
    """Write a trial's spec, and return the variables that tell the trial where it is."""
    json_files.write(folder / SPEC_FILE, {"orders": dataclasses.asdict(spec)})
    return {
        TRIAL_VARIABLE: str(folder / SPEC_FILE),
        "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "1"),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),  # torchrun
        "MAX_RESTARTS": "0",
        **_LOGGERS_OFF,
    }


def run(trial: Trial, command: Sequence[str], folder: Path, spec: TrialSpec, limit_s: float, patience_s: float) -> None:
    """Run the command, and fill in `trial`. Stop it after `limit_s`, or when it has sent no event for `patience_s`."""
    environment = {**os.environ, **environment_for(folder, spec)}
    environment.pop("TRAINFEED_ENABLE", None)  # or the stock run of `verify` would use our reader
    events, log = json_files.JsonLinesLog(folder / EVENTS_FILE), folder / LOG_FILE
    started = heard = time.monotonic()
    with supervisor.supervised(command, environment, log) as process, progress.repeating(lambda: _doing(trial)):
        while True:
            status, now = process.poll(), time.monotonic()
            for event in events.new_lines():
                trial.longest_silence_s, heard = max(trial.longest_silence_s, now - heard), now
                enter(trial, event)
            if trial.outcome != "crashed":  # an event has reported its outcome
                break
            if status is not None:
                explain_end(trial, status, log)
                break
            if now - started > limit_s:
                trial.outcome, trial.detail = "out of time", f"It was {_stage(trial)}."
                break
            if now - heard > patience_s:
                # The reader waits for memory as it does for storage, and says so.
                trial.outcome = "out of memory" if _lacked_memory(_tail(log)) else "hung"
                trial.detail = f"Nothing happened for {console.seconds(patience_s)}, {_stage(trial)}."
                break
            time.sleep(_POLL_S)
    trial.seconds = time.monotonic() - started


def enter(trial: Trial, event: Record) -> None:
    """Add one line of a trial's events to its record."""
    if "facts" in event:
        trial.facts = Facts(**event["facts"])
    if "step" in event:
        trial.steps.append(Step(**event["step"]))
    if "memory" in event:
        trial.memory = Gauge(**event["memory"])
    if "loss" in event:
        trial.loss, trial.gradient_norm = event["loss"], event["gradient_norm"]
    if "doing" in event:
        trial.doing = event["doing"]
    if "refused" in event:
        trial.outcome, trial.detail = "refused", event["refused"]
    if "starved" in event:
        trial.outcome, trial.detail = "out of memory", f"The loader had to skip a row: {event['starved']}"
    if "done" in event:
        trial.outcome = "ran"


def _doing(trial: Trial) -> str:
    return _stage(trial) if trial.facts or trial.doing else "loading the model and the data"


def _stage(trial: Trial) -> str:
    if trial.doing:
        return trial.doing
    if trial.facts is None:
        return "before the first step"
    roles = [step.role for step in trial.steps]
    if roles and "mixed" not in roles:
        return "on the heaviest batches"
    return f"in step {len(roles) + 1}"


def _tail(log: Path) -> list[str]:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").splitlines()


def _errors(lines: list[str]) -> list[str]:
    return [found[1] for line in lines if (found := _ERROR.match(line)) and not _LAUNCHERS_ERROR.search(line)]


def _lacked_memory(lines: list[str]) -> bool:
    return any(map(NO_MEMORY.search, _errors(lines) + lines[-_LAST_LINES:]))


def explain_end(trial: Trial, status: int, log: Path) -> None:
    """Work out from the exit status and the log why a trial ended early, and record that in `trial`."""
    lines = _tail(log)
    errors = _errors(lines)
    if status in _KILLED or _lacked_memory(lines):
        trial.outcome, trial.detail = "out of memory", f"It was {_stage(trial)}."
    elif status == 0:
        trial.detail = "It ended without a measurement. Does the launcher train the config that it is given?"
    else:
        trial.detail = errors[-1][:_MOST_DETAIL] if errors else f"Its exit status was {status}, {_stage(trial)}."


@dataclass(frozen=True)
class Launcher:
    """A training command, with a placeholder for the config's path."""

    words: list[str]
    typed_words: list[str]  # as the user would write them
    flags: str  # that switch trainfeed on, quoted for a shell. A trial's config switches it on instead
    launch: Launch

    @classmethod
    def of(cls, named: str | None, adapter: TuneAdapter, launch: Launch = run) -> "Launcher":
        """Return the launcher that `--launcher` names, or else the framework's own."""
        if "LOCAL_RANK" in os.environ:
            raise TrainfeedError("Do not run this under a launcher: it starts the ranks itself. Use --launcher.")
        if named is not None:
            words = _words_of(named)
            return cls(words, words, adapter.flags_to_switch_on(), launch)
        if adapter.variable("NNODES") not in (None, "1"):
            raise TrainfeedError("NNODES is not 1. Unset it to use one node, or start all nodes with --launcher.")
        words, flags = [*adapter.arguments(), _PLACE], adapter.flags_to_switch_on()
        return cls([sys.executable, "-m", adapter.module, *words], [adapter.program, *words], flags, launch)

    def train(
        self, trial: Trial, config: ConfigText, folder: Path, spec: TrialSpec, limit_s: float, patience_s: float
    ) -> None:
        """Write a trial's config into its folder, run it, and delete what the framework saved."""
        json_files.write_text(file := folder / "config.yaml", [config.text])
        with tempfile.TemporaryDirectory(prefix="trainfeed-") as plain_folder:
            if len(str(file).split()) > 1:  # LLaMA-Factory splits its torchrun command at each space
                file = Path(shutil.copy(file, plain_folder))
            self.launch(trial, _filled(self.words, file), folder, spec, limit_s, patience_s)
        shutil.rmtree(folder / "output", ignore_errors=True)

    def typed(self, config: Path) -> str:
        """Return the command to show to the user."""
        return f"{shlex.join(_filled(self.typed_words, config))} {self.flags}".rstrip()


def _words_of(named: str) -> list[str]:
    try:
        words = shlex.split(named)
    except ValueError as error:
        raise TrainfeedError(f"--launcher {named!r} is not a command: {error}.") from None
    if not words:
        raise TrainfeedError("--launcher is empty.")
    return words if _PLACE in named else [*words, _PLACE]


def _filled(words: list[str], config: Path) -> list[str]:
    return [word.replace(_PLACE, str(config)) for word in words]


def failure_of(headline: str, trial: Trial, folder: Path) -> TrainfeedError:
    """Return the error to raise when a required trial has failed."""
    if trial.outcome == "refused":
        return TrainfeedError(trial.detail)
    log = folder / LOG_FILE
    offline = "" if trial.facts or trial.doing else " Trials run with HF_HUB_OFFLINE=1, unless you set it to 0."
    return TrainfeedError(f"{headline} ({trial.outcome}). {trial.detail}\nSee {str(log)!r}.{offline}")
