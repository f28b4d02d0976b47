"""Starts the two runs of `trainfeed verify`, compares them, and says what it found."""

import math
import shutil
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from humanize import naturalsize

from trainfeed.commands.tune import compare, launch
from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.commands.tune.command import INTERRUPTED, CommandResult, ending_on_signals, read_for_trials
from trainfeed.commands.tune.config_text import Change, ConfigText
from trainfeed.commands.tune.launch import Launch, Launcher, failure_of
from trainfeed.commands.tune.records import EVENTS_FILE, MOST_STEPS, Side, Trial, TrialSpec
from trainfeed.commands.tune.results import run_length, steps_of
from trainfeed.commands.verify import fingerprints
from trainfeed.commands.verify.causes import CAUSES, Cause
from trainfeed.commands.verify.fingerprints import InputDifference
from trainfeed.errors import TrainfeedError
from trainfeed.runtime import console, json_files, machine
from trainfeed.runtime.json_files import Record

# For the loss and the gradient's norm, where resizing has rounded the pixels in another way.
_RESIZED_TOLERANCES = 5e-3, 2e-2
_LATER_STEPS = 2  # times the tolerances: after an update, the weights differ by rounding too
_NAMED_BAD_ROWS = 5
_NO_CAUSE = "No known bug in stock and no setting explains this. Please report it, with the logs."
DIFFERENT = 1
_TITLES = {
    "trainfeed": "with trainfeed",
    "stock": "without trainfeed",
    "plain": "with only trainfeed's reader, and every optimization off",
}
# A run has hung if it sends no event for this many times the first run's longest gap. Stock can be much slower.
_PATIENCE, _LEAST_PATIENCE_S = 20, 600.0


class RunRecord:
    """What one run recorded."""

    def __init__(self, trial: Trial, folder: Path) -> None:
        self.trial, self.folder = trial, folder
        events = defaultdict(list)
        for event in json_files.JsonLinesLog(folder / EVENTS_FILE).new_lines():
            for name, value in event.items():
                events[name].append(value)
        # Each is a `BuiltSample`, as a dict.
        self.samples: dict[int, Record] = {one["index"]: one for some in events["samples"] for one in some}
        self.steps: list[Record] = events["measured"]
        self.facts: Record = {name: value for part in events["chosen"] + events["run"] for name, value in part.items()}

    def fingerprint(self, index: int) -> fingerprints.Fingerprint:
        with np.load(fingerprints.path_of(self.folder, index)) as file:
            return dict(file)


@dataclass(frozen=True)
class RowDifference:
    """A sample that differs between the two runs, and the known causes of that."""

    name: str
    step: int
    text: str
    causes: list[Cause]
    is_failure: bool

    def describe(self, title: str) -> list[str]:
        kinds = {True: "Setting", False: "Known bug in stock"}
        causes = [f"{kinds[cause.is_setting]}: {cause.text}." for cause in self.causes] or [_NO_CAUSE]
        return [f"{title} {self.name}, in step {self.step}: {self.text}.", *(f"  {line}" for line in causes)]


class Comparison:
    """Compares two runs: first each sample's inputs, and then each step's loss and gradient norm."""

    def __init__(self, ours: RunRecord, theirs: RunRecord, framework: str, is_stock: bool) -> None:
        """`theirs` is stock's run, or else that of our reader with every optimization off."""
        self._ours, self._theirs, self._framework, self._is_stock = ours, theirs, framework, is_stock
        self._name = "stock" if is_stock else "plain"
        self._order, self._step_samples = ours.facts["order"], ours.facts["step_samples"]
        self._pixel_gap = 0.0
        built = [index for index in dict.fromkeys(self._order) if index in theirs.samples]
        self.rows = [row for index in built if (row := self._compare_sample(index))]

    def _compare_sample(self, index: int) -> RowDifference | None:
        ours, error = self._ours.samples[index], self._theirs.samples[index]["error"]
        difference: InputDifference | None = InputDifference(f"the {self._name} run cannot use it ({error})")
        if not error:
            both = self._ours.fingerprint(index), self._theirs.fingerprint(index)
            difference, gap = fingerprints.compare(*both, ours["frames"], self._ours.facts["level"])
            self._pixel_gap = max(self._pixel_gap, gap)
        if difference is None:
            return None
        causes = [
            cause
            for key, cause in CAUSES.items()
            if key in ours["causes"]
            and (self._is_stock or cause.is_setting)
            and cause.only_in in (None, self._framework)
            and (cause.can_stop_stock or not error)
            and (key != "time positions" or difference.is_of_positions)
            and (key not in ("colors", "jpeg") or difference.in_every_frame)  # neither explains one wrong frame
        ]
        step = self._order.index(index) // self._step_samples + 1
        return RowDifference(ours["name"], step, difference.text, causes, bool(error))

    def _samples_in(self, step: int) -> list[int]:
        samples: list[int] = self._order[(step - 1) * self._step_samples : step * self._step_samples]
        return samples

    @property
    def _tolerances(self) -> list[float]:
        """Return the relative tolerances for the first step's loss and gradient norm."""
        own = compare.tolerances(self._ours.facts["precision"] is not None)
        return list(map(max, own, _RESIZED_TOLERANCES) if self._pixel_gap else own)

    def _step_difference(self) -> list[str]:
        for step, pair in enumerate(zip(self._ours.steps, self._theirs.steps, strict=False), 1):
            for key, tolerance in zip(("loss", "gradient_norm"), self._tolerances, strict=True):
                own, other = (measured[key] for measured in pair)
                if own is None or other is None or not (math.isfinite(own) or math.isfinite(other)):
                    continue  # it is not logged, or fp16 overflowed in both runs
                if not compare.is_close(own, other, tolerance * (_LATER_STEPS if step > 1 else 1)):
                    first = self._ours.samples[self._samples_in(step)[0]]["name"]
                    return [
                        f"Each row is the same in both runs, but the {key.replace('_', ' ')} of step {step} is "
                        f"{own:.5g} with trainfeed, and {other:.5g} without. That step starts with {first}.",
                        "  These settings act inside a step: share_prefix, label_logits, balance_steps, light_batches "
                        "and linear_patch_embedding. Verify again with each set to false, and please report it.",
                    ]
        return []

    def differences(self) -> list[str]:
        """Return lines that describe how the runs differ. The list is empty if they agree."""
        if not self.rows:
            return self._step_difference()
        unexplained = [row for row in self.rows if not row.causes]
        lines = self.rows[0].describe("The first sample to differ is")
        if unexplained and unexplained[0] is not self.rows[0]:
            lines += unexplained[0].describe("The first sample with no known cause is")
        total = console.count(len(set(self._order)), "sample")
        return [*lines, f"Different: {len(self.rows):,} of {total}. With no known cause: {len(unexplained):,}."]

    def _table(self) -> list[str]:
        def figures(run: RunRecord, step: int) -> list[str]:
            samples = [run.samples.get(index, {"error": True}) for index in self._samples_in(step)]
            tokens = "-" if any(one["error"] for one in samples) else f"{sum(one['tokens'] for one in samples):,}"
            if step > len(run.steps):
                return [tokens, "-", "-", "-"]
            measured = run.steps[step - 1]
            norm = "-" if measured["gradient_norm"] is None else f"{measured['gradient_norm']:.5g}"
            return [tokens, f"{measured['loss']:.5g}", norm, console.seconds(measured["seconds"])]

        titles = ("Tokens", "Loss", "Gradient norm", "Step time")
        lines = [" " * 4 + "".join(f"{title:>22}" for title in titles), "Step" + f"{self._name:>11}  trainfeed" * 4]
        for step in range(1, len(self._ours.steps) + 1):
            pairs = zip(figures(self._theirs, step), figures(self._ours, step), strict=True)
            lines.append(f"{step:>4}" + "".join(f"{other:>11}{own:>11}" for other, own in pairs))
        return lines

    def _costs(self, run_steps: int) -> list[str]:
        both, lines = (self._theirs.steps, self._ours.steps), []
        if (shared := len(both[0])) > 1:  # the first step includes starting the workers
            other, own = (console.seconds(statistics.fmean(s["seconds"] for s in steps[1:shared])) for steps in both)
            lines.append(f"Mean step time after step 1: {self._name} {other}, trainfeed {own}")
        if later := [step["seconds"] for step in both[1][1:]]:
            lines.append(run_length(run_steps, statistics.fmean(later)))
        padded, computed = (sum(step.get(name, 0) for step in both[1]) for name in ("padded_tokens", "computed_tokens"))
        if computed < padded:
            lines.append(f"Tokens computed: {computed:,} of the {padded:,} in trainfeed's batches, by share_prefix")
        for kind, label in (("GPU memory", "device memory"), ("memory", "host memory")):
            if shared and kind in both[0][0]["memory"]:
                other, own = (naturalsize(max(s["memory"][kind] for s in steps), binary=True) for steps in both)
                lines.append(f"Peak {label} of a rank: {self._name} {other}, trainfeed {own}")
        return lines

    def _notes(self) -> list[str]:
        facts, samples = self._ours.facts, self._ours.samples.values()
        bad = facts["dropped"] + [f"{one['name']}: {one['error']}" for one in samples if one["error"]]
        notes = [f"Left out of both runs: {row}" for row in bad[:_NAMED_BAD_ROWS]]
        if len(bad) > _NAMED_BAD_ROWS:
            notes.append(f"{len(bad) - _NAMED_BAD_ROWS:,} more were left out. `trainfeed check` lists them.")
        if (distinct := len(set(self._order))) < len(self._order):
            notes.append(f"The data has only {console.count(distinct, 'usable sample')}, so both runs repeat them.")
        if facts["shares_tokens"]:
            notes.append("Both runs use the same tokenized samples, so tokenizing was not compared.")
        if facts["has_dropout"]:
            notes.append("Dropout was off in both runs, because its masks depend on the shape of each batch.")
        if self._theirs.trial.outcome != "ran":
            notes.append(f"The {self._name} run did not finish. {self._theirs.trial.detail}")
        return notes

    def describe(self, run_steps: int) -> list[str]:
        """Return all the lines to print. `run_steps` is the length of the user's own run."""
        facts = self._ours.facts
        setup = f"{console.count(facts['ranks'], 'rank')} ({facts['device']}), in {facts['precision'] or 'float32'}"
        lines = [*self._table(), *self._costs(run_steps), *self._notes()]
        if differences := self.differences():
            return [*lines, f"The runs differ, on {setup}.", *differences]
        loss, norm = self._tolerances
        pixels = f"within {self._pixel_gap:.2f} levels of 255" if self._pixel_gap else "equal"
        has_videos = any(one["frames"] for one in self._ours.samples.values())
        return [
            *lines,
            f"Every row has the same tokens{f', and its pixels are {pixels}' if has_videos else ''}.",
            f"The losses are within {loss:.1%} and the gradient norms within {norm:.1%} (twice that after step 1).",
            f"The runs agree, on {setup}.",
        ]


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
        lines += comparison.describe(steps_of(self.config.values, ours.facts["epoch_steps"]))
        return CommandResult(lines, DIFFERENT if comparison.differences() else 0)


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
