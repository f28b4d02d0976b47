"""Runs one pass over an evaluation set, and keeps fillers out of its loss, its metrics and its predictions."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from numpy.typing import NDArray
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from trainfeed.loader.fillers import IGNORED, Batch
from trainfeed.loader.framework import Framework
from trainfeed.loader.generation import GenerationLoader
from trainfeed.loader.loaders import FetchedBatch, MapStyleLoader, TrackedLoader
from trainfeed.loader.passthrough import IndexedLoader, PassthroughLoader
from trainfeed.loader.step_batches import StepBatches
from trainfeed.rows.accounting.ledger import SplitLedger
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.trainer.loader_setup import rows_left_out
from trainfeed.trainer.out_of_memory import OutOfMemory
from trainfeed.trainer.step import losses

Guard = Callable[[], AbstractContextManager[None]]


class _SynchronizedLoader:
    """Wraps a loader for the trainer's loop: if one rank cannot fetch a batch, every rank raises the error."""

    def __init__(self, loader: MapStyleLoader, world: World, on_all_ranks: Guard) -> None:
        self._loader, self._world, self._on_all_ranks = loader, world, on_all_ranks
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        if self._has_begun:  # a callback, perhaps on one rank alone
            return iter(self._loader)
        self._has_begun = True
        return self._synchronized(iter(self._loader))

    def _synchronized(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            with self._on_all_ranks():
                fetched = self._world.run_and_share_errors(lambda: [next(batches, None)])
            if fetched[0] is None:
                return
            yield fetched.pop()


class EvaluationPass:
    """One run of the trainer's `evaluation_loop` over one of our loaders."""

    def __init__(
        self,
        trainer: Trainer,
        framework: Framework,
        loader: TrackedLoader,
        split: SplitLedger,
        world: World,
        on_all_ranks: Guard,
    ) -> None:
        """`on_all_ranks` goes around code that raises on every rank or on none."""
        self.events: list[RowEvent] = []  # of all ranks, once the pass has ended
        self._trainer, self._loader, self._split, self._world = trainer, loader, split, world
        self._on_all_ranks, self._catalog = on_all_ranks, framework.provenance.catalog
        has_labels = not isinstance(loader, MapStyleLoader) or loader.collator.samples.has_labels
        self._can_mask = framework.loss_kind_of(trainer) == "tokens" and has_labels
        self._loss = losses.EvaluationLoss()
        self._taken = FetchedBatch()

    def run(self, evaluation_loop: Original, *args: object, **kwargs: object) -> EvalLoopOutput:
        """Run the trainer's loop on the loader, and record its rows in the ledger. This is a collective."""
        tracked, world = self._loader, self._world
        out_of_memory = OutOfMemory(self._catalog, world)
        with (
            Patches() as patches,
            tracked.taking() as self._taken,
            out_of_memory.evaluating(lambda: self._taken.metadata),
        ):
            iterated: object = tracked
            if not isinstance(tracked, PassthroughLoader):
                self._leave_fillers_out(patches)
            if isinstance(tracked, MapStyleLoader):
                patches.replace(tracked.slots, "world", world)
                iterated = _SynchronizedLoader(tracked, world, self._on_all_ranks)
            output = evaluation_loop(iterated, *args, **kwargs)

        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        corrected = self._loss.corrected(world)
        if corrected is not None and name in output.metrics:
            output.metrics[name] = corrected
        with self._on_all_ranks():
            self._record()
        if (is_real := self._real_outputs()) is None:
            return output
        blanked = losses.map_rows(output[:2], len(is_real), functools.partial(_blank, is_real))
        return output._replace(predictions=blanked[0], label_ids=blanked[1])

    def rows_in_order(self) -> Ids:
        """Return the row of each gathered output, or nothing where outputs cannot be matched to rows."""
        loader = self._loader
        if not isinstance(loader, MapStyleLoader) or not self._is_in_order(loader):
            return np.empty(0, np.int64)
        row_ids = loader.collator.samples.row_ids_of(loader.collator.row_ids)
        return row_ids.ids[:0] if row_ids.starts is not None else row_ids.ids[loader.slots.order]

    def _is_in_order(self, loader: MapStyleLoader) -> bool:
        """Return whether gathering the ranks' outputs puts them in the order of the sampler."""
        layout = loader.slots.layout
        return layout.ranks == self._world.size and (layout.ranks == 1 or not layout.strided)

    def _real_outputs(self) -> NDArray[np.bool_] | None:
        """Return whether each gathered output is of its own row, or None if all are. This is a collective."""
        loader = self._loader
        if not isinstance(loader, MapStyleLoader) or not self._is_in_order(loader):
            return None
        by_rank = self._world.all_gather_list([[metadata.real_slots for metadata in self._taken.metadata]])
        slots = [is_real for batches in zip(*by_rank, strict=True) for batch in batches for is_real in batch]
        is_real = np.array(slots[: loader.slots.layout.samples], np.bool_)
        return None if is_real.all() else is_real

    def _leave_fillers_out(self, patches: Patches) -> None:
        trainer = self._trainer
        patches.wrap(trainer, "prediction_step", self._predict)
        patches.wrap(trainer, "compute_loss", self._compute_loss)
        if trainer.compute_metrics and self._can_mask:
            metrics = functools.partial(losses.metrics_without_fillers, trainer.compute_metrics)
            patches.replace(trainer, "compute_metrics", metrics)
        elif trainer.compute_metrics and not trainer.args.batch_eval_metrics:
            patches.wrap(trainer, "compute_metrics", self._compute_metrics_by_position)

    def _predict(self, original: Original, /, *args: object, **kwargs: object) -> object:
        metadata, world = self._taken.metadata[-1], self._world
        with Patches() as patches:
            may_be_short = (
                isinstance(self._loader, MapStyleLoader | IndexedLoader) and self._loader.collator.drops_repeats
            )
            if may_be_short and world.size > 1 and any(world.all_gather_floats([metadata.is_short])[0]):
                gather = functools.partial(losses.gather_uneven, world)
                patches.replace(self._trainer.accelerator, "gather_for_metrics", gather)
            loss, *outputs = original(*args, **kwargs)
        self._loss.add(loss, metadata.samples, metadata.fillers + metadata.repeats)
        if metadata.is_short:  # the loop gathers the ranks' outputs, so each slot needs one
            places = (np.cumsum(metadata.real_slots) - 1).clip(min=0).tolist()
            outputs = losses.map_rows(
                recursively_apply(torch.atleast_1d, outputs), metadata.samples, lambda rows: rows[places]
            )
        return loss, *outputs

    def _compute_loss(self, original: Original, /, *args: object, **kwargs: object) -> object:
        by_tokens = losses.divides_by_tokens(self._trainer, kwargs.get("num_items_in_batch"))
        is_round = isinstance(self._loader, GenerationLoader)  # its loss is scaled to the real generations of all ranks
        self._loss.is_global = is_round or (by_tokens and self._trainer.args.average_tokens_across_devices)
        return original(*args, **kwargs)

    def _compute_metrics_by_position(self, original: Original, prediction: EvalPrediction, /) -> object:
        if (is_real := self._real_outputs()) is not None:
            parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
            prediction = type(prediction)(*losses.map_rows(parts, len(is_real), lambda rows: rows[is_real]))
        return original(prediction)

    def _record(self) -> None:
        loader, split, world, step = self._loader, self._split, self._world, self._trainer.state.global_step
        map_style = loader if isinstance(loader, MapStyleLoader) else None
        # The number of ranks that hold the same batches.
        copies = max(world.size // map_style.slots.layout.ranks, 1) if map_style else 1
        rows = StepBatches.exchange(
            world, self._taken.metadata, 0.0, world.rank % copies == 0, with_reads=False
        ).row_counts
        rows.events = [event for event in rows.events if event.action != "repeated"]  # their outputs are left out
        is_complete, expected = loader.batches in (None, loader.position), None
        if map_style and is_complete:
            rows.events += rows_left_out(map_style)
            if map_style.slots.draws_each_once():
                expected = map_style.collator.samples.row_ids_of(map_style.collator.row_ids).ids
        self.events = rows.events
        split.totals.reset()
        split.record(rows, None, step, checks_limit=False)
        split.end_pass(0, step, is_complete, expected)


def _blank(is_real: NDArray[np.bool_], outputs: NDArray[Any]) -> NDArray[Any]:
    """Return the outputs with those of fillers blanked, so that they are not taken for those of the skipped rows."""
    outputs = outputs.copy()
    outputs[~is_real] = {"f": np.nan, "i": IGNORED}.get(outputs.dtype.kind, 0)
    return outputs
