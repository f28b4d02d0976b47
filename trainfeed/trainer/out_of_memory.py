"""Adds to an out-of-memory error the rows of the batch that met it, and what to change."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from trainfeed.loader import metadata
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.facts import RunInfo
from trainfeed.report import framework_terms
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import console
from trainfeed.runtime.console import count, never_fatal
from trainfeed.runtime.distributed import World

# Only a device's own allocator has a type for it. The CPU's, cuBLAS and cuDNN raise a plain RuntimeError.
_SIGNS = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error))))


class OutOfMemory:
    """Each rank has its own, and tells no other: they may be waiting for it inside a pass."""

    def __init__(self, catalog: RowCatalog, world: World) -> None:
        self.about: RunInfo | None = None  # once training has begun
        self._catalog, self._world = catalog, world
        self._first_step: int | None = None
        self._most_tokens = 0  # of a batch that has trained beside the optimizer's state

    @contextmanager
    def training(self, step: int, tags: Callable[[], Sequence[BatchMetadata]]) -> Iterator[None]:
        """Around the passes of one or more batches. `tags` gives those that have begun."""
        self._first_step = self._first_step or step
        with self._naming(f"step {step:,}", tags, self._training_advice):
            yield
        if step > self._first_step:
            self._most_tokens = max([self._most_tokens, *(tag.padded_tokens for tag in tags())])

    @contextmanager
    def evaluating(self, tags: Callable[[], Sequence[BatchMetadata]]) -> Iterator[None]:
        with self._naming("an evaluation", tags, _evaluation_advice):
            yield

    @contextmanager
    def _naming(
        self, when: str, tags: Callable[[], Sequence[BatchMetadata]], advice: Callable[[BatchMetadata], list[str]]
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and tags():
                self._explain(error, when, tags()[-1], advice)
            raise

    @never_fatal
    def _explain(
        self, error: Exception, when: str, tag: BatchMetadata, advice: Callable[[BatchMetadata], list[str]]
    ) -> None:
        """The error keeps its type and its one argument, by which `auto_find_batch_size` knows it."""
        who = f"Rank {self._world.rank}" if self._world.size > 1 else "The run"
        size = f" of {count(tag.padded_tokens, 'token')}, padding included" if tag.padded_tokens else ""
        rows = metadata.describe(tag.contents, tag.reads, self._catalog) or ["its loader does not say which rows"]
        lines = [f"{who} ran out of memory in {when}, on a batch{size}:", *(f"  {row}" for row in rows), *advice(tag)]
        error.args = ("\n".join([str(error), *(f"[trainfeed] {console.plain(line)}" for line in lines)]),)

    def _training_advice(self, tag: BatchMetadata) -> list[str]:
        assert self.about is not None
        lines = []
        if self._most_tokens:
            lines.append(f"The heaviest batch that it has trained had {count(self._most_tokens, 'token')}.")
        if 0 < tag.padded_tokens <= self._most_tokens:
            lines.append("So look also for memory that grows or is fragmented, and for another job on the device.")
        changes = [*_harmless_changes(self.about), self._shorter_rows(self.about, tag)]
        return [*lines, "What to change:", *(f"  {change}" for change in changes)]

    def _shorter_rows(self, about: RunInfo, tag: BatchMetadata) -> str:
        has_videos = bool(tag.reads or tag.video_grids)
        frames = f"train on {framework_terms.spell(about.framework, 'frames')}"
        if about.framework not in framework_terms.WITH_CONFIG:
            return f"Shorten the longest rows, or {frames}." if has_videos else "Shorten the longest rows."
        length = framework_terms.spell(about.framework, "length")
        lower = f"Lower {length}"
        if 0 < self._most_tokens < tag.padded_tokens and tag.contents:
            # In proportion, since a pair has twice its tokens in the batch.
            longest = max(content.tokens for content in tag.contents)
            lower = f"Set {length}: {longest * self._most_tokens // tag.padded_tokens} to stay within what has trained"
        if has_videos and about.plan.get("can_fit_videos"):
            fit = framework_terms.spell(about.framework, "fit_videos")
            return f"{lower}, with {fit}. Longer rows then get fewer frames, and keep their text."
        return f"{lower}, which cuts or drops longer rows{f', or {frames}' if has_videos else ''}."


def _harmless_changes(about: RunInfo) -> Iterator[str]:
    """Those that leave each step's rows as they are."""
    batch, accumulation = about.plan["batch_size"], about.plan["accumulation"]
    if batch > 1:
        factor = next(factor for factor in range(2, batch + 1) if batch % factor == 0)
        smaller = framework_terms.spell(about.framework, "smaller_batch", batch // factor, accumulation * factor)
        yield f"Set {smaller}. Each step keeps its rows."
    if about.model.recomputation != "full":
        yield f"Set {framework_terms.spell(about.framework, 'full_recomputation')}. That costs only time."
    if about.model.attention == "eager":
        yield f"Set {framework_terms.spell(about.framework, 'attention')}."
    if about.framework in framework_terms.WITH_CONFIG:
        yield "Run `trainfeed tune CONFIG`. It seeks settings that survive the heaviest batch."


def _evaluation_advice(tag: BatchMetadata) -> list[str]:
    change = "Shorten that row, or leave it out" if len(tag.contents) == 1 else "Lower per_device_eval_batch_size"
    return [f"{change}. If a metric needs the logits, also set eval_accumulation_steps: 1."]
