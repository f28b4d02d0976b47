"""Gives evaluation and prediction what training has: each row counts once, and bad rows are skipped and named."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext

from torch.utils.data import DataLoader, Dataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import MapStyleLoader, TrackedLoader, base_loader
from trainfeed.rows.accounting.ledger import Ledger, SplitLedger
from trainfeed.rows.accounting.predictions import PredictedRows, PredictionFile, expected_order
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer.evaluation_pass import EvaluationPass
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.loader_setup import LoaderWrapper

_LOADER, _SPLIT = "trainfeed_feed", "trainfeed_split"
_EVAL, _PREDICT = "eval", "predict"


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
        self._lifecycle: Lifecycle | None = None  # while the trainer trains
        self._finished: Lifecycle | None = None  # of the latest training, once it has ended
        self._ledger: Ledger | None = None
        self._splits: dict[tuple[str, int], tuple[Dataset, SplitLedger]] = {}  # by name and by the dataset's identity
        self._file = framework.prediction_file(trainer)
        self._unwritten: tuple[PredictedRows, SplitLedger] | None = None  # the pass whose file is not yet complete

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "get_eval_dataloader", self._make_evaluation_loader)
        patches.wrap(self._trainer, "get_test_dataloader", self._make_prediction_loader)
        patches.wrap(self._trainer, "evaluation_loop", self._run)
        if self._file:
            patches.wrap(self._trainer, self._file.written_by, functools.partial(self._complete_file, self._file))

    def follow(self, lifecycle: Lifecycle, is_training: bool) -> None:
        """Make evaluations write to the ledger of this training run, which is the latest."""
        self._lifecycle, self._finished = (lifecycle, None) if is_training else (None, lifecycle)
        if self._ledger is not lifecycle.ledger:
            self._ledger, self._splits = lifecycle.ledger, {}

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
        if (name, id(dataset)) not in self._splits:
            split = SplitLedger(self._ledger, name, self._framework.summarize(dataset, training=False))
            split.record_preprocessing()
            if split.preprocessing is None and hasattr(dataset, "__len__"):
                split.bad_rows.chosen = len(dataset)
            self._splits[name, id(dataset)] = dataset, split
        return self._splits[name, id(dataset)][1]

    def _make_evaluation_loader(self, original: Original, /, eval_dataset: Dataset | str | None = None) -> object:
        sets = evaluation_sets(self._trainer.eval_dataset)
        if eval_dataset is None or isinstance(eval_dataset, str):
            name = _EVAL if eval_dataset is None else f"{_EVAL}_{eval_dataset}"
            if name not in sets:
                return original(eval_dataset)  # the trainer says what is wrong
            return self._adopt(original(eval_dataset), name, sets[name])
        name = next((name for name, dataset in sets.items() if dataset is eval_dataset), _EVAL)
        return self._adopt(original(eval_dataset), name, eval_dataset)

    def _make_prediction_loader(self, original: Original, /, test_dataset: Dataset) -> object:
        return self._adopt(original(test_dataset), _PREDICT, test_dataset)

    def _adopt(self, loader: DataLoader, name: str, dataset: Dataset) -> DataLoader | TrackedLoader:
        trainer, framework, base = self._trainer, self._framework, base_loader(loader)
        kind, split = framework.loss_kind_of(trainer), self._split(name, dataset)
        keeps_order = name == _PREDICT or getattr(trainer.args, "predict_with_generate", False)
        # A stream's outputs cannot be matched to its rows by position. Metrics by the batch need accelerate's own
        # loader to tell them which batch is the last.
        is_supported = (
            len(loader) if hasattr(dataset, "__len__") else not (keeps_order or trainer.args.batch_eval_metrics)
        )
        if not is_supported or (kind == "groups" and not (framework.knows_collator and hasattr(dataset, "__len__"))):
            return loader
        tracked: TrackedLoader | None = vars(base).get(_LOADER)  # the trainer reuses loaders with persistent workers
        if tracked is None:
            session = self._session()
            wrapper = LoaderWrapper(
                session, framework, split.bad_rows, kind == "tokens", False, keeps_order=keeps_order
            )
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

    def _run(
        self, original: Original, loader: DataLoader | TrackedLoader, /, *args: object, **kwargs: object
    ) -> EvalLoopOutput:
        trainer, session, lifecycle = self._trainer, self._session(), self._lifecycle
        with ExitStack() as stack:
            patches = stack.enter_context(Patches())
            patches.wrap(trainer, "prediction_step", session.share_reads)
            if lifecycle:
                stack.enter_context(lifecycle.monitor.pause("eval_s", "evaluating"))
                patches.wrap(trainer, "prediction_step", functools.partial(_show_progress, lifecycle))
            if not isinstance(loader, TrackedLoader):
                return original(loader, *args, **kwargs)
            split: SplitLedger = vars(loader)[_SPLIT]
            on_all_ranks = lifecycle.on_all_ranks if lifecycle else nullcontext
            one_pass = EvaluationPass(trainer, self._framework, loader, split, session.world, on_all_ranks)
            output = one_pass.run(original, *args, **kwargs)
        if self._finished:
            self._finished.write_report()

        has_file = self._file and (split.name == _PREDICT or self._file.written_by == "evaluation_loop")
        if (
            has_file
            and split.preprocessing
            and isinstance(loader, MapStyleLoader)
            and (given := one_pass.rows_in_order()).size
        ):
            row_ids = loader.collator.row_ids
            expected = expected_order(row_ids, split.preprocessing, self._framework.provenance.evaluation_rows)
            events = split.preprocessing.events + one_pass.events
            self._unwritten = PredictedRows(row_ids.catalog, expected, given, events), split
        else:
            self._check_limit(split)
        return output

    def _complete_file(self, file: PredictionFile, original: Original, /, *args: object, **kwargs: object) -> object:
        """Give the framework's file a line for each row. Only then may bad rows stop the run, so no work is lost."""
        start = file.path.stat().st_size if file.appends and file.path.exists() else 0
        result = original(*args, **kwargs)
        if self._unwritten:
            (rows, split), self._unwritten = self._unwritten, None
            if self._session().world.is_rank0 and file.path.exists():
                rows.complete(file.path, start)
            self._session().world.all_gather_floats([0])  # once one rank has failed, torchrun ends the others
            self._check_limit(split)
        return result

    def _check_limit(self, split: SplitLedger) -> None:
        with self._lifecycle.on_all_ranks() if self._lifecycle else nullcontext():
            split.bad_rows.check()


def _show_progress(lifecycle: Lifecycle, original: Original, /, *args: object, **kwargs: object) -> object:
    result = original(*args, **kwargs)
    lifecycle.monitor.watchdog.moved()
    return result
