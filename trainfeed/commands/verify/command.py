"""Starts the runs of `trainfeed verify`, and returns the result of comparing them."""

import math
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from trainfeed.commands.tune import launch
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.command import INTERRUPTED, CommandResult, ending_on_signals, read_for_trials
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.launch import Launch, Launcher, failure_of
from trainfeed.commands.tune.records import MOST_STEPS, Side, Trial, TrialSpec
from trainfeed.commands.verify.verdict import Comparison, RunRecord
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console, machine

DIFFERENT = 1
_TITLES = {
    "trainfeed": "with trainfeed",
    "stock": "without trainfeed",
    "plain": "with only trainfeed's reader, and every optimization off",
}
# A run has hung if it sends no event for this many times the first run's longest gap. Stock can be much slower.
_PATIENCE, _LEAST_PATIENCE_S = 20, 600.0


@dataclass(frozen=True)
class VerifyRequest:
    """The arguments of `trainfeed verify`.

    Attributes:
        config: The user's config, which is only read.
        steps: How many optimizer steps each run takes.
        overrides: The rest of the command line, in the framework's own syntax.
        launcher: A training command. The config's path replaces `{config}`, or is appended. None is the framework's.
        out: Where to make the folder for the runs' logs. None is the system's temporary folder.
    """

    config: Path
    steps: int
    overrides: list[str] = field(default_factory=list)
    launcher: str | None = None
    out: Path | None = None


@dataclass
class _Runs:
    steps: int
    config: ConfigText
    adapter: TuneAdapter
    launcher: Launcher
    folder: Path

    def run(self, side: Side, patience_s: float) -> RunRecord:
        console.say(f"Running {console.count(self.steps, 'step')} {_TITLES[side]}")
        trial, folder = Trial({}), self.folder / side
        changes = self.adapter.for_a_trial(folder / "output", is_first=True)
        config = self.config.changed([*changes, Change("max_steps", self.steps + MOST_STEPS)])
        spec = TrialSpec(machine.free_memory(), None, self.steps, 0.0, side=side)
        self.launcher.train(trial, config, folder, spec, math.inf, patience_s)
        return RunRecord(trial, folder)

    def compare(self) -> CommandResult:
        ours = self.run("trainfeed", math.inf)
        if ours.trial.outcome != "ran":
            raise failure_of("The run with trainfeed failed", ours.trial, ours.folder)
        patience_s = max(_PATIENCE * ours.trial.longest_silence_s, _LEAST_PATIENCE_S)
        samples = (ours.samples[index] for index in ours.facts["order"])
        forms = (f"{one['name']} has {form}" for one in samples if (form := one["form_that_stock_lacks"]))
        if not (why_not_stock := next(forms, None)):
            theirs = self.run("stock", patience_s)
            comparison = Comparison(ours, theirs, self.adapter.name, is_stock=True)
            failures = (f"{row.name}: {row.text}" for row in comparison.rows if row.is_failure and not row.causes)
            why_not_stock = next(failures, None)
        lines = []
        if why_not_stock:
            lines.append(f"Stock cannot read this data: {why_not_stock}.")
            lines.append("A 'plain' run is used instead: the stock loop with trainfeed's reader, and no optimization.")
            theirs = self.run("plain", patience_s)
            comparison = Comparison(ours, theirs, self.adapter.name, is_stock=False)
        if theirs.trial.outcome != "ran" and not comparison.differences():
            raise failure_of("The run without trainfeed failed", theirs.trial, theirs.folder)
        return CommandResult(lines + comparison.describe(), DIFFERENT if comparison.differences() else 0)


def verify(request: VerifyRequest, kind: type[TuneAdapter], launch: Launch = launch.run) -> CommandResult:
    """Train a few steps with and without trainfeed, and return the lines to print and the exit status."""
    config, adapter, _ = read_for_trials(request.config, request.overrides, kind)
    if not adapter.has_a_trainer:
        raise TrainfeedError(f"verify needs a transformers Trainer, and {adapter.name} has a training loop of its own.")
    launcher = Launcher.of(request.launcher, adapter, launch)
    try:
        if request.out:
            request.out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="trainfeed-verify-", dir=request.out)).absolute()
    except OSError as error:
        raise TrainfeedError(f"Cannot write to {error.filename!r}: {error.strerror}.") from None
    console.say(f"Verifying this run: {launcher.typed(request.config)}")
    try:
        with ending_on_signals():
            ending = _Runs(request.steps, config, adapter, launcher, folder).compare()
    except KeyboardInterrupt:
        ending = CommandResult(["Interrupted, so nothing was compared."], INTERRUPTED)
    finally:
        for bulky in [path for path in folder.glob("*/*") if path.is_dir()]:  # only the logs and configs stay
            shutil.rmtree(bulky, ignore_errors=True)
        for rows in folder.glob("*.pickle"):
            rows.unlink()
    if request.out or ending.status == DIFFERENT:
        return CommandResult([*ending.lines, f"Logs: {str(folder)!r}"], ending.status)
    shutil.rmtree(folder, ignore_errors=True)
    return ending
