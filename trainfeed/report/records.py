"""The shape of summary.json."""

from typing import TypedDict

from trainfeed.monitor.facts import RunFile
from trainfeed.runtime.json_files import Record


class Verdict(TypedDict):
    cause: str
    text: str


class StoredFinding(TypedDict):
    """The fields of a Finding."""

    cause: str
    title: str
    cost_s: float
    share: float
    evidence: list[str]
    advice: list[str]
    estimated: bool


class Totals(TypedDict):
    steps: int
    last_step: int | None
    epoch: float | None
    wall_s: float
    data_wait_s: float
    compute_s: float
    other_s: float
    forward_s: float
    backward_s: float
    optimizer_s: float
    save_s: float
    eval_s: float
    samples: int
    tokens: int
    samples_per_s: float | None
    tokens_per_s: float | None
    padding_share: float | None
    vision_share: float | None
    video_reads: int
    cache_hits: int


class RankTimes(TypedDict):
    rank: int
    wait_s: float
    forward_s: float


class Resource(TypedDict):
    mean: float
    peak: float


class Video(TypedDict):
    video: str
    codec: str
    duration_s: float
    width: int
    height: int
    frames: int
    reads: int
    total_s: float
    # Its slowest read, and the parts of that.
    slowest_s: float
    open_s: float
    decode_s: float
    resize_s: float


class RowCount(TypedDict):
    action: str
    reason: str
    rows: int


class Rows(TypedDict):
    counts: list[RowCount]
    first: list[Record]  # lines of rows.jsonl


class Epochs(TypedDict):
    count: int
    totals: dict[str, int]  # over all epochs: trained, skipped, dropped, cut, damaged, repeated and fillers
    last: list[Record]  # each an EpochSummary


class Charts(TypedDict):
    """Each point holds the means of a run of lines, by field."""

    steps: list[dict[str, float]]
    resources: list[dict[str, float]]


class Summary(RunFile):
    verdict: Verdict
    findings: list[StoredFinding]
    totals: Totals
    mean_step: dict[str, float]  # by the names in STEP_PARTS
    ranks: list[RankTimes]
    resources: dict[str, Resource]
    slowest_videos: list[Video]
    rows: Rows
    epochs: Epochs
    series: Charts
