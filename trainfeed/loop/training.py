"""The wraps that last for one training loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from trainfeed import patching, ranks, store
from trainfeed.host import Host
from trainfeed.monitor import facts
from trainfeed.monitor.run import Monitor
from trainfeed.patching import Original
from trainfeed.schedule import legacy, losses
from trainfeed.schedule.batches import Tag
from trainfeed.schedule.feed import base_loader
from trainfeed.schedule.ledger import Ledger
from trainfeed.schedule.run import Schedule
from trainfeed.schedule.window import Window
from trainfeed.settings import Settings


class Training(transformers.TrainerCallback):
    schedule: Schedule
    _window: Window

    def __init__(self, trainer: Any, settings: Settings, host: Host, ledger: Ledger, folder: Path) -> None:
        self._trainer, self._settings, self._host, self._ledger = trainer, settings, host, ledger
        self.monitor = Monitor(folder, settings, trainer.args.device)
        self._resumed: Path | None = None
        self._tags: Iterator[Tag] = iter(())
        self._tag: Tag | None = None  # of the batch being trained

    @contextmanager
    def watching(self, resumed: Path | None) -> Iterator[None]:
        self._resumed, callbacks = resumed, self._trainer.callback_handler.callbacks
        with ExitStack() as undo:
            for name, wrapper in {
                "get_train_dataloader": self._adopt,
                "get_batch_samples": self._fetch,
                "training_step": self._train_batch,
                "compute_loss": self._loss,
                "log": self._log,
                "_save_checkpoint": self._save,
            }.items():
                undo.enter_context(patching.wrapped(self._trainer, name, wrapper))
            undo.enter_context(patching.wrapped(transformers.trainer, "skip_first_batches", legacy.skip_first_batches))
            callbacks.insert(0, self)  # first, so that the others' time counts as other
            undo.callback(callbacks.remove, self)
            with self.monitor.watching():
                yield

    def _adopt(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "schedule"):  # a callback that wants a loader of its own
            return original(*args, **kwargs)
        self.schedule = Schedule(self._trainer, original(*args, **kwargs), self._settings, self._host, self._ledger)
        return self.schedule.feed

    def _fetch(self, original: Original, batches: Any, wanted: int, /, *args: Any, **kwargs: Any) -> Any:
        trainer, schedule = self._trainer, self.schedule
        self.monitor.begin_fetch()
        if schedule.feed.batches is not None:  # 4.51 sizes an epoch's last window from its rows, and can miss batches
            wanted = schedule.plan.accumulation
        samples, tokens = original(batches, wanted, *args, **kwargs)
        if not samples:
            return samples, tokens
        tags, waited = schedule.feed.take()
        self._window = window = Window.exchange(
            tags, waited, schedule.copies, trainer.args.device, self._settings.timing
        )
        self._tags = iter(tags)
        schedule.admit(window, trainer.state.global_step + 1)
        self.monitor.end_fetch(window, None if trainer.args.torch_compile else trainer.model)
        # A window of fillers has no tokens to divide by.
        return samples, tokens.clamp(min=1) if torch.is_tensor(tokens) else tokens

    def _train_batch(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._tag = next(self._tags, Tag())
        try:
            with self.monitor.spans.of("passes"):
                return original(*args, **kwargs)
        finally:
            self._tag = None
            self.monitor.spans.start("optimizer")

    def _loss(self, original: Original, model: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._tag is None:
            return original(model, inputs, *args, **kwargs)
        with self.monitor.spans.of("forward"):
            if self._tag.weightless:
                return losses.zero_loss(original, model, inputs, self.schedule.loss_kind == "tokens", **kwargs)
            loss = original(model, inputs, *args, **kwargs)
        scale = losses.training_scale(self._trainer, self._window, kwargs.get("num_items_in_batch"))
        if scale == 1:
            return loss
        return (loss[0] * scale, *loss[1:]) if isinstance(loss, tuple) else loss * scale

    def _log(self, original: Original, /, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(self.monitor.clock.averages())
        return original(logs, *args, **kwargs)

    def _save(self, original: Original, model: Any, trial: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        checkpoint = Path(trainer._get_output_dir(trial=trial)) / f"checkpoint-{trainer.state.global_step}"
        with self.monitor.pause("save_s", "saving"):
            result = original(model, trial, *args, **kwargs)
            if trainer.args.should_save:
                self.schedule.saved(trainer.state, checkpoint)
        self.monitor.saved()
        return result

    def _about(self) -> store.Record:
        args, loader = self._trainer.args, base_loader(self.schedule.feed.loader)
        return {
            "framework": self._host.name,
            "plan": self.schedule.as_dict(),
            "loader": {
                "workers": getattr(loader, "num_workers", 0),
                "prefetch": getattr(loader, "prefetch_factor", None),
            },
            "model": facts.of_model(self._trainer.model, args.device),
            "options": facts.options(self._host.options, vars(args)),
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.begin(state, control, self._resumed)
        earlier = self._resumed.parent / store.FOLDER if self._resumed and ranks.rank() == 0 else None
        self.monitor.begin(state.global_step, earlier, self._about)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.end_step(state, control)
        self.monitor.end_step(state.global_step, state.epoch)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.end_epoch(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.schedule.end(state, control)
