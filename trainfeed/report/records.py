"""Defines the fields of summary.json."""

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
    rank_wait_share: float | None  # of the time, waiting for other ranks; None with one rank
    vision_share: float | None
    loss: float | None  # the last that was logged
    eval_loss: float | None
    eval_sets: dict[str, float | None]  # the last loss of each, where sets are evaluated apart
    video_reads: int
    cache_hits: int


class RankTimes(TypedDict):
    rank: int
    wait_s: float
    forward_s: float


class Resource(TypedDict):
    mean: float
    peak: float


class Distribution(TypedDict):
    least: float
    mean: float
    most: float


class PerVideo(TypedDict):
    """As the model gets them."""

    frames: Distribution | None
    tokens: Distribution | None


class LeastFree(TypedDict):
    """On the first node, in GiB."""

    memory: float | None
    gpu_memory: float | None


class RunStatus(TypedDict):
    state: str  # the status, but with a running run told from a killed one
    written: float  # the time of this summary
    left_s: float | None
    last_save: int | None  # a step
    free_memory_gib: float | None  # at the last sample


class Marked(TypedDict):
    count: int
    every: int  # `steps` has one in this many
    steps: list[int]


class VideoSummary(TypedDict):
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


class SplitTotals(TypedDict):
    """One pass over a split that is not for training."""

    step: int  # 0 without training
    rows_in_files: int | None
    rows: dict[str, int]  # used, skipped, dropped, cut, fitted and damaged


class RowCount(TypedDict):
    split: str  # train, eval, eval_SET or predict
    action: str
    reason: str
    every_epoch: bool  # `rows` is of each epoch, and not the sum of all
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
    loss: list[dict[str, float]]  # the losses also have each run's "low" and "peak"
    eval_loss: list[dict[str, float]]
    eval_sets: dict[str, list[dict[str, float]]]  # by the name of the set


class Summary(RunFile):
    verdict: Verdict
    findings: list[StoredFinding]
    standing: RunStatus
    totals: Totals
    per_video: PerVideo
    least_free: LeastFree
    marks: dict[str, Marked]  # epoch_ends, saves, and not_finite for the losses
    mean_step: dict[str, float]  # by the names in STEP_PARTS
    ranks: list[RankTimes]
    resources: dict[str, Resource]
    slowest_videos: list[VideoSummary]
    rows: Rows
    epochs: Epochs
    splits: dict[str, SplitTotals]  # the latest of each
    series: Charts
