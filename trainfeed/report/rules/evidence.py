"""Defines what the rules read (`Evidence`) and what they return (`Finding`)."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainfeed.report import framework_terms
from trainfeed.report.digest import Digest
from trainfeed.runtime.json_files import Record

# Below either, a cause is not worth a user's attention.
LEAST_SHARE, LEAST_S = 0.1, 1.0
# Higher for other jobs, because any shared machine has short bursts of them.
_OTHER_JOBS_SHARE, _OTHER_JOBS_S = 0.2, 10.0


@dataclass(frozen=True)
class Finding:
    """A cause of lost time or lost rows, with its evidence and advice."""

    cause: str
    title: str
    cost_s: float  # so far
    share: float  # of the run's time
    evidence: list[str]
    advice: list[str]
    estimated: bool = False  # the cost comes from a rule of thumb, not from a clock


def group_of(run: Record, group: str) -> Mapping[str, object]:
    """Return one of run.json's objects, such as "settings". It is empty if the file has none."""
    values = run.get(group)
    return values if isinstance(values, Mapping) else {}


@dataclass(frozen=True)
class Evidence:
    """The facts and the log totals of a run. Times are of the steady steps: all but the first of each start."""

    run: Record  # run.json. Any field can be missing, since it may be from another release
    digest: Digest

    def total(self, name: str) -> float:
        """Return the sum of a field of steps.jsonl over the steady steps."""
        return float(self.digest.steady.sums[name])

    @property
    def wall_s(self) -> float:
        """Return the wall time of the steady steps."""
        return self.total("wall_s")

    def fact(self, group: str, name: str) -> object:
        """Return a value from run.json, or None if it is missing."""
        return group_of(self.run, group).get(name)

    def number(self, group: str, name: str) -> float:
        """Return a number from run.json, or 0 if it is missing."""
        value = self.fact(group, name)
        return value if isinstance(value, int | float) else 0

    def matters(self, cost_s: float) -> bool:
        """Return whether a cost is large enough to report."""
        return cost_s >= max(LEAST_S, LEAST_SHARE * self.wall_s)

    def share(self, seconds: float) -> float:
        """Return the seconds as a fraction of the steady steps' wall time."""
        return seconds / self.wall_s if self.wall_s else 0.0

    @property
    def left_s(self) -> float | None:
        """Return the seconds until the last step, at the speed since the latest start. None if that is not known."""
        step_s, total = self.digest.pace.mean("wall_s"), self.number("plan", "total_steps")
        if self.run.get("status") == "finished":
            return 0.0
        if step_s is None or not total:
            return None
        return step_s * max(total - self.digest.last["step"], 0)

    def sampled_share(self, name: str) -> float:
        """Return the mean of a percentage in resources.jsonl as a fraction, or 0 if it was not sampled."""
        return (self.digest.resources.mean(name) or 0) / 100

    @property
    def other_jobs_s(self) -> float:
        """Return the time lost in waiting for cores that other jobs held, or 0 if it is too little to report."""
        # A worker's wait for a core costs time only as far as the loop then waits for its data.
        in_workers = min(self.sampled_share("worker_core_wait"), self.share(self.total("data_wait_s")))
        share = max(self.sampled_share("core_wait"), in_workers) * self.sampled_share("cpu_other_jobs")
        return share * self.wall_s if share >= _OTHER_JOBS_SHARE and share * self.wall_s >= _OTHER_JOBS_S else 0.0

    @property
    def uneven_s(self) -> float:
        """Return how long a mean rank waited for ranks with more tokens, if time is proportional to tokens."""
        return self.digest.idle.sums["uneven_passes" if self.fact("model", "in_lockstep") else "uneven_ranks"]

    @property
    def idle_in_compute_s(self) -> float:
        """Return how long a mean rank waited for others to compute. In lockstep it cannot be timed, so use tokens."""
        if self.fact("model", "in_lockstep") or "timed" not in self.digest.idle.peaks:
            return self.uneven_s
        return self.digest.idle.sums["timed"]

    @property
    def can_balance(self) -> bool:
        """Return whether `balance_steps` is off, and would make this run faster."""
        balance = self.fact("plan", "balance")
        return isinstance(balance, Mapping) and bool(balance.get("would_help"))

    @property
    def has_config(self) -> bool:
        """Return whether a framework's command line started the run, and not a script that called `attach`."""
        return self.run.get("framework") in framework_terms.WITH_CONFIG

    def advice_for(self, option: str, *values: object) -> str:
        """Return the advice for `option` in the words of this run's framework."""
        return framework_terms.advice_for(self.run.get("framework", ""), option, *values)

    def finding(
        self, cause: str, title: str, cost_s: float, evidence: list[str], advice: list[str], estimated: bool = False
    ) -> Finding:
        """Return a finding, with its cost also as a share of the run's time."""
        return Finding(cause, title, round(cost_s, 3), round(self.share(cost_s), 4), evidence, advice, estimated)
