"""Runs `trainfeed tune`: measures the user's config, searches, and returns the lines to print."""

import dataclasses
import hashlib
import json
import os
import re
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainfeed.commands.job import require_known_extension
from trainfeed.commands.tune import launch
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.launch import Launch, Launcher, failure_of
from trainfeed.commands.tune.records import Choice, Trial
from trainfeed.commands.tune.results import HEADER_START, Results
from trainfeed.commands.tune.runner import Journal, OutOfTimeError, Runner, claimed
from trainfeed.commands.tune.search import Search, Space, Standings
from trainfeed.errors import TrainfeedError
from trainfeed.monitor import facts
from trainfeed.runtime import console, machine

NOTHING_RUNS, INTERRUPTED = 1, 130
_SHAPING_VARIABLES = re.compile(r"TRAINFEED_\w+|\w+_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|OMP_NUM_THREADS")
_AGAIN = "Run the same command again to continue."


@dataclass(frozen=True)
class TuneRequest:
    """The arguments of `trainfeed tune`.

    Attributes:
        config: The user's config, which is only read.
        out: The folder to write to.
        minutes: The time limit.
        overrides: The rest of the command line, in the framework's own syntax.
        launcher: A training command. The config's path replaces `{config}`, or is appended. None is the framework's.
        memory_gib: A cap on each rank's GPU memory, or on its process's memory if there is no GPU.
        margin: The share of the memory that the safe config leaves free.
        any_batch: Whether to accept a batch size that weighs or drops rows differently.
    """

    config: Path
    out: Path
    minutes: float
    overrides: list[str] = field(default_factory=list)
    launcher: str | None = None
    memory_gib: float | None = None
    margin: float = 0.25
    any_batch: bool = False


class CommandResult(NamedTuple):
    """What a command prints at its end, and its exit status."""

    lines: list[str]
    status: int


def read_for_trials(
    path: Path, overrides: list[str], kind: type[TuneAdapter]
) -> tuple[ConfigText, TuneAdapter, list[Change]]:
    """Read a config, apply the overrides and switch trainfeed on. Return it, its adapter and those changes."""
    original = ConfigText.read(path).without_header(HEADER_START)
    require_known_extension(path, kind.name)
    given = [dataclasses.replace(change, why="from the command line") for change in kind.overrides(overrides)]
    given += kind(original.changed(given).values).switch_on()
    config = original.changed(given)
    adapter = kind(config.values)
    adapter.refuse_what_cannot_be_tuned()
    return config, adapter, given


def tune(request: TuneRequest, kind: type[TuneAdapter], started: float, launch: Launch = launch.run) -> CommandResult:
    """Search for faster settings, and write the results. `started` is the command's start, on the monotonic clock."""
    config, adapter, given = read_for_trials(request.config, request.overrides, kind)
    launcher, seconds = Launcher.of(request.launcher, adapter, launch), 60 * request.minutes
    cap = round(request.memory_gib * 2**30) if request.memory_gib else None

    with claimed(request.out, request.config, adapter.config.get("output_dir")), ending_on_signals():
        journal = Journal(request.out.absolute(), _key(request, config))
        console.say(f"Tuning this run: {launcher.typed(request.config)}")
        if journal.trials:
            console.say(f"Resuming after {console.count(len(journal.trials), 'trial')}.")
        runner = Runner(adapter, config, journal, launcher, seconds, started + seconds, cap)
        try:
            start = _first_trial(runner)
        except KeyboardInterrupt:
            return CommandResult(["Interrupted during the first trial, so nothing was measured."], INTERRUPTED)
        assert start.facts
        standings = Standings(Space(adapter, start.facts), request.margin, request.any_batch, [start])

        def measure(choice: Choice) -> Trial:
            _report_progress(results, journal)
            results.write("The search is not finished. If it was stopped, run the same command again to continue.")
            return runner.measure(choice, standings.space.changes(choice))

        results = Results(Search(standings, measure), adapter, launcher, request.config, config, given, request.out)
        return _search(results, journal)


def _first_trial(runner: Runner) -> Trial:
    """Measure the user's config. Any failure is an error, except running out of memory after the model has loaded."""
    try:
        start = runner.measure({}, [])
    except OutOfTimeError as error:
        message = f"The time ran out before your own config was measured. {error} Raise --minutes."
        raise TrainfeedError(message) from None
    if start.outcome == "ran" or (start.outcome == "out of memory" and start.facts):
        return start
    runner.journal.save(is_finished=True)
    raise failure_of("Your own config does not run", start, runner.journal.folder_of(start))


def _report_progress(results: Results, journal: Journal) -> None:
    trial = results.search.standings.trials[-1]
    if trial.number > journal.earlier_trials:
        console.say(results.progress(trial))


def _search(results: Results, journal: Journal) -> CommandResult:
    search, ending, status = results.search, None, 0
    try:
        search.run()
        _report_progress(results, journal)
        journal.save(is_finished=True)
    except OutOfTimeError:
        ending = f"The time ran out before the search was finished. {_AGAIN}"
    except KeyboardInterrupt:
        ending, status = f"The search was interrupted. {_AGAIN}", INTERRUPTED
    results.write(ending)
    lines, space = results.describe(ending), search.standings.space
    if search.best is None and not search.standings.any_batch and (why := space.why_batch_matters(1)):
        lines.insert(1, f"A smaller batch would change the result, because {why}. --any-batch accepts that.")
    return CommandResult(lines, status or (NOTHING_RUNS if search.best is None else 0))


def _key(request: TuneRequest, config: ConfigText) -> str:
    """Return a hash of all that a measurement depends on."""
    variables = {name: value for name, value in os.environ.items() if _SHAPING_VARIABLES.fullmatch(name)}
    limits = [resource.getrlimit(kind) for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    parts = [config.text, request.launcher, request.memory_gib, os.getcwd(), machine.cores(), limits]
    described = json.dumps([*parts, variables, facts.video_variables(), facts.versions()], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Make SIGTERM, which schedulers send, end the command as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
