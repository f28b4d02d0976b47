"""Adds to an out-of-memory error the rows of the batch that caused it, and what to change."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from trainfeed.loader.metadata import BatchMetadata, describe
from trainfeed.monitor.facts import RunInfo
from trainfeed.report import framework_terms
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import console
from trainfeed.runtime.console import count, never_fatal
from trainfeed.runtime.distributed import World

# Only a device's own allocator has a type for it. The CPU's, cuBLAS and cuDNN raise a plain RuntimeError.
_SIGNS = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")
Batches = Callable[[], Sequence[BatchMetadata]]  # returns the metadata of the batches that have begun
Advice = Callable[[BatchMetadata], list[str]]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a device or the host ran out of memory."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error))))


class OutOfMemory:
    """Explains this rank's out-of-memory errors. It tells no other rank, since they may be inside a micro-batch."""

    def __init__(self, catalog: RowCatalog, world: World) -> None:
        self.about: RunInfo | None = None  # once training has begun
        self._catalog, self._world = catalog, world
        self._first_step: int | None = None
        self._most_tokens = 0  # of a batch that has trained beside the optimizer's state

    @contextmanager
    def training(self, step: int, batches: Batches) -> Iterator[None]:
        """Explain an error in this block of micro-batches."""
        self._first_step = self._first_step or step
        with self._naming(f"step {step:,}", batches, self._training_advice):
            yield
        if step > self._first_step:
            self._most_tokens = max([self._most_tokens, *(metadata.computed_tokens for metadata in batches())])

    def evaluating(self, batches: Batches) -> AbstractContextManager[None]:
        """Explain an error in this block of evaluation batches."""
        return self._naming("an evaluation", batches, _evaluation_advice)

    @contextmanager
    def _naming(self, when: str, batches: Batches, advice: Advice) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and batches():
                self._explain(error, when, batches()[-1], advice)
            raise

    @never_fatal
    def _explain(self, error: Exception, when: str, metadata: BatchMetadata, advice: Advice) -> None:
        """Extend the error's text. It keeps its type and its one argument, by which `auto_find_batch_size` knows it."""
        who = f"Rank {self._world.rank}" if self._world.size > 1 else "The run"
        how = "with what its rows share counted once" if metadata.computed_part < 1 else "padding included"
        size = f" of {count(metadata.computed_tokens, 'token')}, {how}" if metadata.computed_tokens else ""
        rows = describe(metadata.contents, metadata.reads, self._catalog) or ["its loader does not say which rows"]
        first = f"{who} ran out of memory in {when}, on a batch{size}:"
        lines = [first, *(f"  {row}" for row in rows), *advice(metadata)]
        error.args = ("\n".join([str(error), *(f"[trainfeed] {console.plain(line)}" for line in lines)]),)

    def _training_advice(self, metadata: BatchMetadata) -> list[str]:
        assert self.about is not None
        lines = []
        if self._most_tokens:
            lines.append(f"The heaviest batch that it has trained had {count(self._most_tokens, 'token')}.")
        if 0 < metadata.computed_tokens <= self._most_tokens:
            lines.append("So look also for memory that grows or is fragmented, and for another job on the device.")
        changes = [*_harmless_changes(self.about), self._shorter_rows(self.about, metadata)]
        if len(metadata.origins) > self.about.plan["batch_size"]:
            changes.insert(0, "Lower group_by_video, so that fewer rows share a batch.")
        return [*lines, "What to change:", *(f"  {change}" for change in changes)]

    def _shorter_rows(self, run_info: RunInfo, metadata: BatchMetadata) -> str:
        has_videos = bool(metadata.reads or metadata.video_grids)
        frames = f"train on {framework_terms.advice_for(run_info.framework, 'frames')}"
        if run_info.framework not in framework_terms.WITH_CONFIG:
            return f"Shorten the longest rows, or {frames}." if has_videos else "Shorten the longest rows."
        length = framework_terms.advice_for(run_info.framework, "length")
        lower = f"Lower {length}"
        if 0 < self._most_tokens < metadata.computed_tokens and metadata.contents:
            # In proportion, since a pair has twice its tokens in the batch.
            longest = max(content.tokens for content in metadata.contents)
            limit = longest * self._most_tokens // metadata.computed_tokens
            lower = f"Set {length}: {limit} to stay within what has trained"
        if has_videos and run_info.plan.get("can_fit_videos"):
            fit = framework_terms.advice_for(run_info.framework, "fit_videos")
            return f"{lower}, with {fit}. Longer rows then get fewer frames, and keep their text."
        return f"{lower}, which cuts or drops longer rows{f', or {frames}' if has_videos else ''}."


def _harmless_changes(run_info: RunInfo) -> Iterator[str]:
    """Yield the changes that save memory and leave each step's rows as they are."""
    batch, accumulation = run_info.plan["batch_size"], run_info.plan["accumulation"]
    if batch > 1:
        factor = next(factor for factor in range(2, batch + 1) if batch % factor == 0)
        smaller = framework_terms.advice_for(
            run_info.framework, "smaller_batch", batch // factor, accumulation * factor
        )
        yield f"Set {smaller}. Each step keeps its rows."
    if run_info.model.recomputation != "full":
        yield f"Set {framework_terms.advice_for(run_info.framework, 'full_recomputation')}. That costs only time."
    if run_info.model.attention == "eager":
        yield f"Set {framework_terms.advice_for(run_info.framework, 'attention')}."
    if run_info.framework in framework_terms.WITH_CONFIG:
        yield "Run `trainfeed tune CONFIG`. It looks for settings with which the heaviest batch fits."


def _evaluation_advice(metadata: BatchMetadata) -> list[str]:
    change = "Shorten that row, or leave it out" if len(metadata.contents) == 1 else "Lower per_device_eval_batch_size"
    return [f"{change}. If a metric needs the logits, also set eval_accumulation_steps: 1."]
