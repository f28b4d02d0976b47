"""Counts each evaluation row once, and skips the unusable ones as training does."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from torch.utils.data import DataLoader, Dataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from trainfeed.feed.adoption import Adopter
from trainfeed.feed.framework import Framework
from trainfeed.feed.loader import DealtFeed, Feed, Taken, base_loader
from trainfeed.feed.streams import StreamFeed
from trainfeed.feed.window import Window
from trainfeed.rows.ledger import Ledger
from trainfeed.runtime import json_files
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer import losses
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.out_of_memory import OutOfMemory

_FEED = "trainfeed_feed"


class Evaluation:
    def __init__(self, trainer: Trainer, session: Callable[[], Session], framework: Framework) -> None:
        """`session` gives the one in force, with its ranks joined."""
        self._trainer, self._session, self._framework = trainer, session, framework
        self._lifecycle: Lifecycle | None = None
        self._own_ledger: Ledger | None = None
        self._is_training = False

    def install(self, patches: Patches) -> None:
        patches.wrap(self._trainer, "get_eval_dataloader", self._adopt)
        patches.wrap(self._trainer, "evaluation_loop", self._run)

    def follow(self, lifecycle: Lifecycle, is_training: bool) -> None:
        """Evaluations write to the ledger of the latest training."""
        self._lifecycle, self._is_training = lifecycle, is_training

    @property
    def _ledger(self) -> Ledger:
        if self._lifecycle:
            return self._lifecycle.ledger
        if self._own_ledger is None:
            session, folder = self._session(), Path(self._trainer.args.output_dir) / json_files.FOLDER
            catalog = self._framework.provenance.catalog
            self._own_ledger = Ledger(folder, catalog, session.settings.max_bad_rows, session.world.is_first)
        return self._own_ledger

    def _adopt(self, original: Original, /, eval_dataset: Dataset | str | None = None) -> DataLoader | Feed:
        trainer, loader = self._trainer, original(eval_dataset)
        source = trainer.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(source, str):
            source = trainer.eval_dataset[source]
        kind = self._framework.loss_kind_of(trainer)
        # Generated text is matched to the dataset's rows by position, so no row can be stood in for.
        generates = kind == "groups" or getattr(trainer.args, "predict_with_generate", False)
        # Metrics by the batch need accelerate's own loader to tell them which batch is the last.
        is_served = len(loader) if hasattr(source, "__len__") else not trainer.args.batch_eval_metrics
        if generates or not is_served:
            return loader
        base = base_loader(loader)
        if _FEED in vars(base):  # the trainer reuses loaders with persistent workers
            return vars(base)[_FEED]
        session = self._session()
        adopter = Adopter(session, self._framework, self._ledger.bad_rows, kind == "tokens", training=False)
        feed = adopter.adopt(loader, source, session.world)
        if getattr(base, "persistent_workers", False):
            vars(base)[_FEED] = feed
        return feed

    def _run(self, original: Original, loader: DataLoader | Feed, /, *args: object, **kwargs: object) -> EvalLoopOutput:
        with ExitStack() as stack:
            patches = stack.enter_context(Patches())
            patches.wrap(self._trainer, "prediction_step", self._session().share_reads)
            if self._lifecycle and self._is_training:
                stack.enter_context(self._lifecycle.monitor.pause("eval_s", "evaluating"))
                patches.wrap(self._trainer, "prediction_step", self._show_progress)
            if not isinstance(loader, DealtFeed | StreamFeed):
                return original(loader, *args, **kwargs)
            taken = stack.enter_context(loader.taking())
            loss = self._leave_fillers_out(patches, taken)
            out_of_memory = OutOfMemory(self._framework.provenance.catalog, self._session().world)
            stack.enter_context(out_of_memory.evaluating(lambda: taken.tags))
            output = original(loader, *args, **kwargs)
        self._record(taken)
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        corrected = loss.corrected(self._session().world)
        if corrected is not None and name in output.metrics:
            output.metrics[name] = corrected
        return output

    def _show_progress(self, original: Original, /, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        if self._lifecycle:
            self._lifecycle.monitor.watchdog.moved()
        return result

    def _leave_fillers_out(self, patches: Patches, taken: Taken) -> losses.EvaluationLoss:
        trainer, loss = self._trainer, losses.EvaluationLoss()

        def predict(original: Original, /, *args: object, **kwargs: object) -> object:
            result, tag = original(*args, **kwargs), taken.tags[-1]
            loss.add(result[0], tag.samples, tag.fillers + tag.repeats)
            return result

        def compute_loss(original: Original, /, *args: object, **kwargs: object) -> object:
            by_tokens = losses.divides_by_tokens(trainer, kwargs.get("num_items_in_batch"))
            loss.is_global = by_tokens and trainer.args.average_tokens_across_devices
            return original(*args, **kwargs)

        patches.wrap(trainer, "prediction_step", predict)
        patches.wrap(trainer, "compute_loss", compute_loss)
        if trainer.compute_metrics and self._framework.loss_kind_of(trainer) == "tokens":
            metrics = functools.partial(losses.metrics_without_fillers, trainer.compute_metrics)
            patches.replace(trainer, "compute_metrics", metrics)
        return loss

    def _record(self, taken: Taken) -> None:
        window = Window.exchange(self._session().world, taken.tags, 0.0, counts=True, with_reads=False)
        self._ledger.record_evaluation(window.notes, window.recovered, self._trainer.state.global_step)
