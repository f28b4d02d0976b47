"""What the rules look at, and what they return."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainfeed.monitor.facts import RunFile
from trainfeed.report import spelling
from trainfeed.report.digest import Digest

# Below either, a cause is not worth a user's attention.
LEAST_SHARE, LEAST_S = 0.1, 1.0


@dataclass(frozen=True)
class Finding:
    cause: str
    title: str
    cost_s: float  # so far
    share: float  # of the run's time
    evidence: list[str]
    advice: list[str]
    estimated: bool = False  # the cost comes from a rule of thumb, not from a clock


def group_of(run: RunFile, group: str) -> Mapping[str, object]:
    """One of run.json's objects, such as "settings". It is empty if the file has none."""
    values = run.get(group)
    return values if isinstance(values, Mapping) else {}


@dataclass(frozen=True)
class Evidence:
    run: RunFile
    digest: Digest

    def total(self, name: str) -> float:
        return float(self.digest.steady.sums[name])

    @property
    def wall_s(self) -> float:
        return self.total("wall_s")

    def fact(self, group: str, name: str) -> object:
        return group_of(self.run, group).get(name)

    def number(self, group: str, name: str) -> float:
        value = self.fact(group, name)
        return value if isinstance(value, int | float) else 0

    def matters(self, cost_s: float) -> bool:
        return cost_s >= max(LEAST_S, LEAST_SHARE * self.wall_s)

    def share(self, seconds: float) -> float:
        return seconds / self.wall_s if self.wall_s else 0.0

    def spell(self, option: str, *values: object) -> str:
        return spelling.spell(self.run.get("framework", ""), option, *values)

    def finding(
        self, cause: str, title: str, cost_s: float, evidence: list[str], advice: list[str], estimated: bool = False
    ) -> Finding:
        return Finding(cause, title, round(cost_s, 3), round(self.share(cost_s), 4), evidence, advice, estimated)
