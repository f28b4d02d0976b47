"""Runs one trial, and records its events and how it ends."""

import dataclasses
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from trainfeed.commands import progress
from trainfeed.commands.tune import ORDERS_VARIABLE
from trainfeed.commands.tune.records import (
    EVENTS_FILE,
    NO_MEMORY,
    ORDERS_FILE,
    Facts,
    Gauge,
    Orders,
    Step,
    Trial,
)
from trainfeed.commands.tune.trial import supervisor
from trainfeed.runtime import console, json_files
from trainfeed.runtime.json_files import Record

LOG_FILE = "log.txt"
_POLL_S = 0.1
_TAIL_BYTES, _LAST_LINES, _MOST_DETAIL = 200_000, 50, 400
_KILLED = (128 + signal.SIGKILL, 256 - signal.SIGKILL)  # the second is from a launcher that exits with -9
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .*)")
_LAUNCHERS_ERROR = re.compile(r"CalledProcessError|ChildFailedError")
_LOGGERS_OFF = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "COMET_MODE": "DISABLED"}


def environment_for(folder: Path, orders: Orders) -> dict[str, str]:
    """Write a trial's orders, and return the variables that tell the trial where they are."""
    json_files.write(folder / ORDERS_FILE, {"orders": dataclasses.asdict(orders)})
    return {
        ORDERS_VARIABLE: str(folder / ORDERS_FILE),
        "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "1"),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),  # torchrun
        "MAX_RESTARTS": "0",
        **_LOGGERS_OFF,
    }


def run(trial: Trial, command: Sequence[str], folder: Path, orders: Orders, limit_s: float, patience_s: float) -> None:
    """Run the command, and fill in `trial`. Stop it after `limit_s`, or when it has sent no event for `patience_s`."""
    environment, events = (
        {**os.environ, **environment_for(folder, orders)},
        json_files.JsonLinesLog(folder / EVENTS_FILE),
    )
    started = heard = time.monotonic()
    with supervisor.kept(command, environment, folder / LOG_FILE) as process, progress.repeating(lambda: _doing(trial)):
        while True:
            status, now = process.poll(), time.monotonic()
            for event in events.new_lines():
                trial.longest_silence_s, heard = max(trial.longest_silence_s, now - heard), now
                enter(trial, event)
            if trial.outcome != "crashed":  # an event has reported its outcome
                break
            if status is not None:
                explain_end(trial, status, folder / LOG_FILE)
                break
            if now - started > limit_s:
                trial.outcome, trial.detail = "out of time", f"It was {_whereabouts(trial)}."
                break
            if now - heard > patience_s:
                # The reader waits for memory as it does for storage, and says so.
                trial.outcome = "out of memory" if _lacked_memory(_tail(folder / LOG_FILE)) else "hung"
                trial.detail = f"Nothing happened for {console.seconds(patience_s)}, {_whereabouts(trial)}."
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
    return _whereabouts(trial) if trial.facts or trial.doing else "loading the model and the data"


def _whereabouts(trial: Trial) -> str:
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
        trial.outcome, trial.detail = "out of memory", f"It was {_whereabouts(trial)}."
    elif status == 0:
        trial.detail = "It ended without a measurement. Does the launcher train the config that it is given?"
    else:
        trial.detail = errors[-1][:_MOST_DETAIL] if errors else f"Its exit status was {status}, {_whereabouts(trial)}."
