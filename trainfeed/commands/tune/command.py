"""`trainfeed tune`, from its arguments to its last lines."""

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
from trainfeed.commands.tune import journal, launch
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.launcher import Launcher
from trainfeed.commands.tune.records import Choice, Trial
from trainfeed.commands.tune.results import HEADER_START, Results
from trainfeed.commands.tune.runner import Launch, OutOfTimeError, Runner, failure_of
from trainfeed.commands.tune.search import Search
from trainfeed.commands.tune.space import Space
from trainfeed.commands.tune.standings import Standings
from trainfeed.errors import TrainfeedError
from trainfeed.monitor import facts
from trainfeed.runtime import console, machine

NOTHING_RUNS, INTERRUPTED = 1, 130
_SHAPING_VARIABLES = re.compile(r"TRAINFEED_\w+|\w+_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|OMP_NUM_THREADS")
_AGAIN = "Run the same command again to go on from there."


@dataclass(frozen=True)
class TuneRequest:
    """The command line.

    Attributes:
        config: The user's config, which is only read.
        out: The folder to write to.
        minutes: The most that it may take.
        overrides: The rest of the command line, in the framework's own syntax.
        launcher: A command that trains the config in its `{config}`, or at its end. None is the framework's own.
        memory_gib: A cap on each rank's GPU memory, or on a CPU its process's.
        margin: The share of the memory that the safe config leaves free.
        any_batch: Whether to take a batch size that weighs or drops rows differently.
    """

    config: Path
    out: Path
    minutes: float
    overrides: list[str] = field(default_factory=list)
    launcher: str | None = None
    memory_gib: float | None = None
    margin: float = 0.25
    any_batch: bool = False


class Ending(NamedTuple):
    lines: list[str]
    status: int


def read_for_trials(
    path: Path, overrides: list[str], kind: type[TuneAdapter]
) -> tuple[ConfigText, TuneAdapter, list[Change]]:
    """Read a config, apply the overrides and switch trainfeed on. The last result lists those changes."""
    original = ConfigText.read(path).without_header(HEADER_START)
    require_known_extension(path, kind.name)
    given = [dataclasses.replace(change, why="from the command line") for change in kind.overrides(overrides)]
    given += kind(original.changed(given).values).switch_on()
    config = original.changed(given)
    adapter = kind(config.values)
    adapter.refuse_what_cannot_be_tuned()
    return config, adapter, given


def tune(request: TuneRequest, kind: type[TuneAdapter], started: float, launch: Launch = launch.run) -> Ending:
    """`started` is when the command was given, on the monotonic clock."""
    config, adapter, given = read_for_trials(request.config, request.overrides, kind)
    launcher, seconds = Launcher.of(request.launcher, adapter), 60 * request.minutes
    cap = round(request.memory_gib * 2**30) if request.memory_gib else None

    with journal.claimed(request.out, request.config, adapter.config.get("output_dir")), ending_on_signals():
        book = journal.Journal(request.out.absolute(), _key(request, config))
        console.say(f"Tuning this run: {launcher.typed(request.config)}")
        if book.trials:
            console.say(f"Going on after {console.count(len(book.trials), 'trial')}.")
        runner = Runner(adapter, config, book, launcher, seconds, started + seconds, cap, launch)
        try:
            start = _first_trial(runner)
        except KeyboardInterrupt:
            return Ending(["Interrupted during the first trial, so nothing was measured."], INTERRUPTED)
        assert start.facts
        standings = Standings(Space(adapter, start.facts), request.margin, request.any_batch, [start])

        def measure(choice: Choice) -> Trial:
            _tell_progress(results, book)
            results.write("The search was still going on. If it has been ended, run the same command again to go on.")
            return runner.measure(choice, standings.space.changes(choice))

        results = Results(Search(standings, measure), adapter, launcher, request.config, config, given, request.out)
        return _search(results, book)


def _first_trial(runner: Runner) -> Trial:
    """Only running out of memory, once the model is loaded, leaves something to search."""
    try:
        start = runner.measure({}, [])
    except OutOfTimeError as error:
        raise TrainfeedError(
            f"The time ran out before your own config was measured. {error} Raise --minutes."
        ) from None
    if start.outcome == "ran" or (start.outcome == "out of memory" and start.facts):
        return start
    runner.journal.save(is_finished=True)
    raise failure_of("Your own config does not run", start, runner.journal.folder_of(start))


def _tell_progress(results: Results, book: journal.Journal) -> None:
    trial = results.search.standings.trials[-1]
    if trial.number > book.earlier_trials:
        console.say(results.progress(trial))


def _search(results: Results, book: journal.Journal) -> Ending:
    search, ending, status = results.search, None, 0
    try:
        search.run()
        _tell_progress(results, book)
        book.save(is_finished=True)
    except OutOfTimeError:
        ending = f"The time ran out with more to try. {_AGAIN}"
    except KeyboardInterrupt:
        ending, status = f"The search was interrupted. {_AGAIN}", INTERRUPTED
    results.write(ending)
    lines, space = results.describe(ending), search.standings.space
    if search.best is None and not search.standings.any_batch and (why := space.why_batch_matters(1)):
        lines.insert(1, f"A smaller batch would change the result, because {why}. --any-batch accepts that.")
    return Ending(lines, status or (NOTHING_RUNS if search.best is None else 0))


def _key(request: TuneRequest, config: ConfigText) -> str:
    variables = {name: value for name, value in os.environ.items() if _SHAPING_VARIABLES.fullmatch(name)}
    limits = [resource.getrlimit(kind) for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    parts = [config.text, request.launcher, request.memory_gib, os.getcwd(), machine.cores(), limits]
    described = json.dumps([*parts, variables, facts.video_variables(), facts.versions()], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """A scheduler's SIGTERM ends the command as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
