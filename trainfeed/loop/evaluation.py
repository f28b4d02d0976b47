"""Counts each evaluation row once, and skips the unusable ones as training does."""

import functools
from contextlib import ExitStack
from typing import Any

from trainfeed import patching, ranks
from trainfeed.host import Host
from trainfeed.monitor.run import Monitor
from trainfeed.patching import Original
from trainfeed.schedule import losses
from trainfeed.schedule.feed import Feed
from trainfeed.schedule.ledger import Ledger
from trainfeed.schedule.notes import Note


class Evaluation:
    host: Host
    ledger: Ledger

    def __init__(self, trainer: Any) -> None:
        self.monitor: Monitor | None = None
        self._trainer = trainer
        self._recorded: set[Note] = set()
        self._known_bad: dict[int, dict[int, tuple[Note, ...]]] = {}  # by dataset, then by sample
        patching.wrap_instance(trainer, "get_eval_dataloader", self._adopt)
        patching.wrap_instance(trainer, "evaluation_loop", self._run)

    def _adopt(self, original: Original, /, eval_dataset: Any = None) -> Any:
        trainer, loader = self._trainer, original(eval_dataset)
        kind, source = self.host.loss_kind_of(trainer), trainer.eval_dataset if eval_dataset is None else eval_dataset
        source = trainer.eval_dataset[source] if isinstance(source, str) else source
        # Generated text is matched to the dataset's rows by position, so no row can be stood in for.
        generates = kind == "groups" or getattr(trainer.args, "predict_with_generate", False)
        if generates or not hasattr(source, "__len__") or not len(loader):
            return loader
        feed = Feed.adopt(loader, self.host, source, kind == "tokens", training=False)
        if feed.dealer:
            feed.dealer.known_bad = self._known_bad.setdefault(id(source), {})
        return feed

    def _run(self, original: Original, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer, loss = self._trainer, losses.EvaluationLoss()
        feed = loader if isinstance(loader, Feed) and loader.dealer else None

        def predict(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if feed:
                loss.add(result[0], feed.tags[-1].samples, feed.tags[-1].fillers + feed.tags[-1].repeats)
            if self.monitor:
                self.monitor.watchdog.moved()
            return result

        def compute_loss(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            by_tokens = losses.divides_by_tokens(trainer, kwargs.get("num_items_in_batch"))
            loss.is_global = by_tokens and trainer.args.average_tokens_across_devices
            return original(*args, **kwargs)

        with ExitStack() as undo:
            undo.enter_context(patching.wrapped(trainer, "prediction_step", predict))
            if self.monitor:
                undo.enter_context(self.monitor.pause("eval_s", "evaluating"))
            if feed:
                feed.take()
                undo.enter_context(patching.wrapped(trainer, "compute_loss", compute_loss))
                if trainer.compute_metrics and self.host.loss_kind_of(trainer) == "tokens":
                    metrics = functools.partial(losses.metrics_without_fillers, trainer.compute_metrics)
                    undo.enter_context(patching.replaced(trainer, "compute_metrics", metrics))
            output = original(loader, *args, **kwargs)
        if feed:
            self._record(feed)
            name, corrected = f"{kwargs.get('metric_key_prefix', 'eval')}_loss", loss.corrected()
            if corrected is not None and name in output.metrics:
                output.metrics[name] = corrected
        return output

    def _record(self, feed: Feed) -> None:
        assert feed.dealer is not None
        tags, _ = feed.take()
        feed.dealer.known_bad.update(ranks.joined([item for tag in tags for item in tag.bad.items()]))
        notes = ranks.joined([note for tag in tags for note in tag.notes if note.action != "repeated"])
        new = [note for note in dict.fromkeys(notes) if note not in self._recorded]
        self._recorded.update(new)
        self.ledger.record(new, epoch=None, step=self._trainer.state.global_step, evaluation=True)
