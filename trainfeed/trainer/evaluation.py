"""Gives evaluation and prediction what training has: each row counts once, and bad rows are skipped and named."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from trainfeed.loader.fillers import IGNORED, Batch
from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import FetchedBatches, GenerationLoader, MapStyleLoader, TrackedLoader, base_loader
from trainfeed.loader.passthrough import IndexedLoader, PassthroughLoader
from trainfeed.loader.step_batches import StepBatches
from trainfeed.row_losses.recorder import CapturedBatch, RowLossRecorder
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import Ledger, PredictedRows, SplitLedger, expected_order
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.loader_setup import LoaderWrapper, rows_left_out
from trainfeed.trainer.out_of_memory import OutOfMemory
from trainfeed.trainer.step import losses

Guard = Callable[[], AbstractContextManager[None]]
_LOADER, _SPLIT = "trainfeed_feed", "trainfeed_split"
_EVAL, _PREDICT = "eval", "predict"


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

    def __init__(self, trainer: Trainer, framework: Framework, loader: TrackedLoader, world: World, guard: Guard):
        """`guard` goes around code that raises on every rank or on none."""
        self.events: list[RowEvent] = []  # of all ranks, once the pass has ended
        self.split: SplitLedger = vars(loader)[_SPLIT]
        self.has_fillers = not isinstance(loader, PassthroughLoader)
        self._trainer, self._loader, self._world = trainer, loader, world
        self._on_all_ranks, self._catalog = guard, framework.provenance.catalog
        has_labels = not isinstance(loader, MapStyleLoader) or loader.collator.samples.has_labels
        self._can_mask = framework.loss_kind_of(trainer) == "tokens" and has_labels
        self._loss = losses.EvaluationLoss()
        self._taken = FetchedBatches()
        # Of the ranks that hold the same batches, only one counts them.
        copies = max(world.size // loader.slots.layout.ranks, 1) if isinstance(loader, MapStyleLoader) else 1
        self.counts = world.rank % copies == 0

    def latest_batch(self) -> CapturedBatch:
        """Return the batch that the loop has fetched last, for `row_losses`."""
        batches = self._taken.metadata
        return CapturedBatch(self.split.name, self._trainer.state.global_step, len(batches), batches[-1])

    def run(self, evaluation_loop: Original, *args: object, **kwargs: object) -> EvalLoopOutput:
        """Run the trainer's loop on the loader, and record its rows in the ledger. This is a collective."""
        tracked, world = self._loader, self._world
        out_of_memory = OutOfMemory(self._catalog, world)
        with tracked.fetching() as self._taken, out_of_memory.evaluating(lambda: self._taken.metadata):
            if isinstance(tracked, MapStyleLoader):
                tracked.slots.world = world
                try:
                    output = evaluation_loop(_SynchronizedLoader(tracked, world, self._on_all_ranks), *args, **kwargs)
                finally:
                    tracked.slots.world = World()
            else:
                output = evaluation_loop(tracked, *args, **kwargs)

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

    def predict(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Run one batch, keep its loss, and give each of its slots an output."""
        loader, metadata, world = self._loader, self._taken.metadata[-1], self._world
        may_be_short = isinstance(loader, MapStyleLoader | IndexedLoader) and loader.collator.drops_repeats
        with Patches() as patches:
            if may_be_short and world.size > 1 and any(world.all_gather_floats([metadata.is_short])[0]):
                gather = functools.partial(losses.gather_uneven, world)
                patches.replace(self._trainer.accelerator, "gather_for_metrics", gather)
            loss, *outputs = original(*args, **kwargs)
        self._loss.add(loss, metadata.samples, metadata.fillers + metadata.repeats)
        if metadata.is_short:  # the loop gathers the ranks' outputs, so each slot needs one
            places = (np.cumsum(metadata.real_slots) - 1).clip(min=0).tolist()
            outputs = recursively_apply(torch.atleast_1d, outputs)
            outputs = losses.map_rows(outputs, metadata.samples, lambda rows: rows[places])
        return loss, *outputs

    def learn_averaging(self, token_count: object) -> None:
        """Record whether each rank's loss is its share of a mean over all ranks."""
        by_tokens = losses.divides_by_tokens(self._trainer, token_count)
        is_round = isinstance(self._loader, GenerationLoader)  # its loss is scaled to the real generations of all ranks
        self._loss.is_global = is_round or (by_tokens and self._trainer.args.average_tokens_across_devices)

    def compute_metrics(self, original: Original, prediction: EvalPrediction, /, **kwargs: object) -> object:
        """Compute the metrics without the fillers. They are known by their labels, or else by their positions."""
        if self._can_mask:
            return losses.metrics_without_fillers(original, prediction, **kwargs)
        if not self._trainer.args.batch_eval_metrics and (is_real := self._real_outputs()) is not None:
            parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
            prediction = type(prediction)(*losses.map_rows(parts, len(is_real), lambda rows: rows[is_real]))
        return original(prediction, **kwargs)

    def _record(self) -> None:
        loader, split, world, step = self._loader, self.split, self._world, self._trainer.state.global_step
        map_style = loader if isinstance(loader, MapStyleLoader) else None
        rows = StepBatches.exchange(world, self._taken.metadata, 0.0, self.counts, with_reads=False).row_counts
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


def evaluation_sets(datasets: Dataset | Mapping[str, Dataset] | None) -> dict[str, Dataset]:
    """Return a trainer's evaluation sets by the names that they have in the logs."""
    if isinstance(datasets, dict):
        return {f"{_EVAL}_{name}": dataset for name, dataset in datasets.items()}
    return {} if datasets is None else {_EVAL: datasets}


class Evaluation:
    """Wraps a trainer's evaluation and prediction loaders and loops, for as long as trainfeed is attached."""

    def __init__(self, trainer: Trainer, session: Callable[[], Session], framework: Framework) -> None:
        """`session` returns the open session, with its ranks joined."""
        self._trainer, self._session, self._framework = trainer, session, framework
        self.lifecycle: Lifecycle | None = None  # while the trainer trains
        self._pass: EvaluationPass | None = None  # the one that is running
        self._finished: Lifecycle | None = None  # of the latest training, once it has ended
        self._ledger: Ledger | None = None
        self.row_losses: RowLossRecorder | None = None  # the training's, or else one beside `_ledger`
        self._splits: dict[tuple[str, int], tuple[Dataset, SplitLedger]] = {}  # by name and by the dataset's identity
        self.file = framework.prediction_file(trainer)
        self._unwritten: tuple[PredictedRows, SplitLedger] | None = None  # the pass whose file is not yet complete

    @contextmanager
    def following(self, lifecycle: Lifecycle) -> Iterator[None]:
        """Mark a training loop. Evaluations inside it and after it write to its ledger."""
        self.lifecycle, self._finished = lifecycle, None
        self._ledger, self.row_losses, self._splits = lifecycle.ledger, lifecycle.row_losses, {}
        try:
            yield
        finally:
            self.lifecycle, self._finished = None, lifecycle

    def on_all_ranks(self) -> AbstractContextManager[None]:
        """Mark a block that raises on every rank or on none. Inside a training loop, the run then saves first."""
        return self.lifecycle.on_all_ranks() if self.lifecycle else nullcontext()

    def record_preprocessing(self) -> None:
        """Record the rows that preprocessing dropped from the evaluation sets. Call it when training begins."""
        if self._trainer.args.do_eval:
            for name, dataset in evaluation_sets(self._trainer.eval_dataset).items():
                self._split(name, dataset)

    def _split(self, name: str, dataset: Dataset) -> SplitLedger:
        if self._ledger is None:
            catalog = self._framework.provenance.catalog
            self._ledger = Ledger(self._session(), catalog, self._trainer.args.output_dir, trains=False)
            self._ledger.open()
            self.row_losses = RowLossRecorder(self._session(), catalog, self._ledger.folder)
            self.row_losses.open()
        if (name, id(dataset)) not in self._splits:
            split = SplitLedger(self._ledger, name, self._framework.summarize(dataset, training=False))
            split.record_preprocessing()
            if split.preprocessing is None and hasattr(dataset, "__len__"):
                split.bad_rows.chosen = len(dataset)
            self._splits[name, id(dataset)] = dataset, split
        return self._splits[name, id(dataset)][1]

    def make_evaluation_loader(self, original: Original, /, eval_dataset: Dataset | str | None = None) -> object:
        sets = evaluation_sets(self._trainer.eval_dataset)
        if eval_dataset is None or isinstance(eval_dataset, str):
            name = _EVAL if eval_dataset is None else f"{_EVAL}_{eval_dataset}"
            if name not in sets:
                return original(eval_dataset)  # the trainer says what is wrong
            return self._adopt(original(eval_dataset), name, sets[name])
        name = next((name for name, dataset in sets.items() if dataset is eval_dataset), _EVAL)
        return self._adopt(original(eval_dataset), name, eval_dataset)

    def make_prediction_loader(self, original: Original, /, test_dataset: Dataset) -> object:
        return self._adopt(original(test_dataset), _PREDICT, test_dataset)

    def _adopt(self, loader: DataLoader, name: str, dataset: Dataset) -> DataLoader | TrackedLoader:
        trainer, framework, base = self._trainer, self._framework, base_loader(loader)
        kind, split = framework.loss_kind_of(trainer), self._split(name, dataset)
        keeps_order = name == _PREDICT or getattr(trainer.args, "predict_with_generate", False)
        # A stream's outputs cannot be matched to its rows by position. Metrics by the batch need accelerate's own
        # loader to tell them which batch is the last.
        is_sized = hasattr(dataset, "__len__")
        is_supported = len(loader) if is_sized else not (keeps_order or trainer.args.batch_eval_metrics)
        if not is_supported or (kind == "groups" and not (framework.knows_collator and is_sized)):
            return loader
        tracked: TrackedLoader | None = vars(base).get(_LOADER)  # the trainer reuses loaders with persistent workers
        if tracked is None:
            session = self._session()
            wrapper = LoaderWrapper(session, framework, split.bad_rows, kind == "tokens", training=False)
            wrapper.keeps_order = keeps_order
            # A script's own metrics may not have one output for each row, which a short batch needs.
            knows_outputs = framework.knows_collator or not (trainer.compute_metrics or keeps_order)
            wrapper.drops_repeats = kind == "samples" and knows_outputs and framework.averages_over_samples(trainer)
            if kind == "groups":
                wrapper.groups_of = functools.partial(framework.groups_of, trainer, False)
            tracked = wrapper.adopt(loader, dataset, session.world)
            if isinstance(tracked, MapStyleLoader):
                tracked.slots.world = World()  # a callback may iterate it on one rank alone
            if getattr(base, "persistent_workers", False):
                vars(base)[_LOADER] = tracked
        vars(tracked)[_SPLIT] = split
        return tracked

    def new_pass(self, loader: object) -> EvaluationPass | None:
        """Return a pass over the loader, or None if it is not one of ours."""
        if not isinstance(loader, TrackedLoader):
            return None
        return EvaluationPass(self._trainer, self._framework, loader, self._session().world, self.on_all_ranks)

    def run(self, one_pass: EvaluationPass | None, loop: Original, loader: object, /, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's evaluation loop, and then check the limit on bad rows."""
        with self.lifecycle.monitor.pause("eval_s", "evaluating") if self.lifecycle else nullcontext():
            if one_pass is None:
                return loop(loader, *args, **kwargs)
            self._pass = one_pass
            try:
                output = one_pass.run(loop, *args, **kwargs)
            finally:
                self._pass = None
            assert self.row_losses
            self.row_losses.finish()
        if self._finished:
            self._finished.write_report()

        split, summary = one_pass.split, one_pass.split.preprocessing
        has_file = self.file and (split.name == _PREDICT or self.file.written_by == "evaluation_loop")
        if has_file and summary and isinstance(loader, MapStyleLoader) and (given := one_pass.rows_in_order()).size:
            row_ids = loader.collator.row_ids
            expected = expected_order(row_ids, summary, self._framework.provenance.evaluation_rows)
            self._unwritten = PredictedRows(row_ids.catalog, expected, given, summary.events + one_pass.events), split
        else:
            with self.on_all_ranks():
                split.bad_rows.check()
        return output

    def compute_loss(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Compute the loss. Inside an evaluation, learn how that loss is averaged."""
        if self._pass:
            self._pass.learn_averaging(kwargs.get("num_items_in_batch"))
        return original(*args, **kwargs)

    def record_row_losses(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Run an evaluation batch, and record its rows' losses. This is a collective."""
        if self._pass is None or self.row_losses is None:
            return original(*args, **kwargs)
        with self.row_losses.recording(self._pass.latest_batch()) if self._pass.counts else nullcontext():
            result = original(*args, **kwargs)
        self.row_losses.collect()
        return result

    def record_progress(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Run an evaluation batch, and tell the watchdog that the run has not stalled."""
        result = original(*args, **kwargs)
        if self.lifecycle:
            self.lifecycle.monitor.watchdog.record_progress()
        return result

    def complete_file(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Give the framework's file a line for each row. Only then may bad rows stop the run, so no work is lost."""
        file = self.file
        assert file
        start = file.path.stat().st_size if file.appends and file.path.exists() else 0
        result = original(*args, **kwargs)
        if self._unwritten:
            (rows, split), self._unwritten = self._unwritten, None
            if self._session().world.is_rank0 and file.path.exists():
                rows.complete(file.path, start)
            self._session().world.all_gather_floats([0])  # once one rank has failed, torchrun ends the others
            with self.on_all_ranks():
                split.bad_rows.check()
        return result
