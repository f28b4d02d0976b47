"""Joins the plan, the ledger and the monitor to Megatron-SWIFT's own loop."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swift_ext.megatron_feed import MegatronFeed
from swift_ext.megatron_plan import MegatronPlan
from trainfeed import console, patching, ranks, store
from trainfeed.host import Host
from trainfeed.monitor import facts
from trainfeed.monitor.run import Monitor
from trainfeed.patching import Original
from trainfeed.schedule import checkpoints
from trainfeed.schedule.builder import Builder
from trainfeed.schedule.ledger import Ledger, describe_account
from trainfeed.schedule.notes import Note
from trainfeed.schedule.provenance import Origins
from trainfeed.schedule.window import Window
from trainfeed.settings import Settings

SAMPLER, RUN_END = "Megatron's sampler", "the run ends within this epoch's last global batch"


def install(settings: Settings, host: Host) -> None:
    settings.refuse(["drop_last"] * (settings.drop_last is False), "Megatron's sampler always drops the remainder")
    settings.refuse(["tune_loader"], "Megatron-SWIFT sets its own loader defaults")
    settings.refuse(["linear_patch_embedding"], "Megatron-SWIFT builds the model itself")

    def train(original: Original, trainer: Any, /, train_dataset: Any, val_dataset: Any) -> Any:
        return MegatronRun(trainer, train_dataset, settings, host).watch(
            lambda: original(trainer, train_dataset, val_dataset)
        )

    patching.when_imported(
        "swift.megatron.trainers.base", lambda base: patching.wrap(base.BaseMegatronTrainer, "train", train)
    )


class MegatronRun:
    def __init__(self, trainer: Any, dataset: Any, settings: Settings, host: Host) -> None:
        mpu, args = patching.module("megatron.core.parallel_state"), trainer.args
        self._trainer, self._settings, self._host = trainer, settings, host
        self._device = (
            torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        )
        # The ranks of one model replica all read the same batches.
        self._counts = not (
            mpu.get_tensor_model_parallel_rank()
            or mpu.get_pipeline_model_parallel_rank()
            or mpu.get_context_parallel_rank()
        )
        is_sized = hasattr(dataset, "__len__") and args.rlhf_type not in ("grpo", "gkd")
        each_epoch = is_sized and args.save_strategy == "epoch"
        if each_epoch:  # these are whole steps, rounded down, so they would drift
            args.save_steps = args.eval_steps = None
        geometry = mpu.get_data_parallel_world_size(), args.micro_batch_size, args.global_batch_size, args.train_iters
        self.plan = MegatronPlan(
            len(dataset) if is_sized else None, *geometry, args.save_steps, each_epoch, settings.save_every_epochs
        )
        self.plan.check()

        self._builder, self._account, origins = None, None, Origins(host.provenance.sources, np.empty(0, np.int64))
        if is_sized:
            rows = host.rows(dataset)
            origins = host.provenance.origins(rows.base, True)
            self._builder, self._account = (
                Builder(rows, origins, trainer.data_collator, True),
                host.provenance.account(origins),
            )
        self._masks = is_sized and args.task_type == "causal_lm" and not args.rlhf_type
        folder = Path(args.output_dir) / store.FOLDER
        self._ledger = Ledger(folder, origins, settings.max_bad_rows, ranks.rank() == 0)
        self._monitor = Monitor(folder, settings, self._device)
        self._feeds: list[MegatronFeed] = []  # one for each virtual pipeline stage
        self._resumed_at = self._consumed = trainer.state.consumed_train_samples
        self._times: dict[int, Any] = defaultdict(lambda: np.zeros(len(dataset), np.int32))  # by epoch, then sample

    def watch(self, train: Callable[[], Any]) -> Any:
        trainer, monitor = self._trainer, self._monitor

        def paused(part: str, doing: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
            with monitor.pause(part, doing):
                return original(*args, **kwargs)

        wrappers: dict[str, patching.Wrapper] = {
            "_prepare_dataloader": self._adopt,
            "call_event": self._event,
            "evaluate": functools.partial(paused, "eval_s", "evaluating"),
            "save_checkpoint": functools.partial(paused, "save_s", "saving"),
        }
        with ExitStack() as undo:
            for name, wrapper in wrappers.items():
                undo.enter_context(patching.wrapped(trainer, name, wrapper))
            undo.enter_context(monitor.watching())
            return train()

    def _adopt(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        loader, evaluation = original(*args, **kwargs)
        self._feeds.append(MegatronFeed(loader, self._builder if self._masks else None, self._builder is not None))
        return self._feeds[-1], evaluation

    def _event(self, original: Original, event: str, /, **kwargs: Any) -> None:
        """Before the callbacks, so that their time counts as other and the loggers get our figures."""
        if handle := getattr(self, f"_{event}", None):
            handle(**kwargs)
        original(event, **kwargs)

    def _describe(self) -> list[str]:
        lines = describe_account(self._account, self.plan.samples) if self._account else []
        swaps = [] if self._masks else ["in this stage ms-swift still swaps a row that fails for another"]
        return [*lines, *self.plan.describe(), *swaps]

    def _about(self) -> store.Record:
        args = self._trainer.args
        return {
            "framework": self._host.name,
            "plan": {**self.plan.as_dict(), "text": self._describe()},
            "loader": {"workers": args.dataloader_num_workers, "prefetch": args.dataloader_prefetch_factor},
            "model": {
                "type": args.model_type,
                "device": self._device.type,
                "attention": getattr(args.attention_backend, "name", args.attention_backend),
                "recomputation": args.recompute_granularity,
                "missing_kernels": facts.missing_kernels(args.model_type or ""),
            },
            "options": facts.options(vars(args)),
        }

    def _on_train_begin(self) -> None:
        args, step = self._trainer.args, self._trainer.state.iteration
        resumed = step and (args.mcore_adapter or args.mcore_model)
        earlier = Path(resumed).parent / store.FOLDER if resumed else None
        console.say("Plan", *(f"  {line}" for line in self._describe()))
        self._ledger.open(step, earlier, self._account)
        self._monitor.begin(step, earlier, self._about)

    def _on_step_begin(self) -> None:
        self._monitor.begin_fetch()
        self._monitor.watchdog.doing = "in a step, fetching or computing"

    def _on_step_end(self) -> None:
        state, plan, waited = self._trainer.state, self.plan, sum(feed.waited_s for feed in self._feeds)
        taken = self._feeds[0].taken if self._counts else []
        window = Window.exchange([tag for tag, _ in taken], waited, 1, self._device, self._settings.timing)
        window.totals["build_s"] *= ranks.world() // plan.ranks
        for feed in self._feeds:
            feed.waited_s, feed.taken = 0.0, []
            if feed.sampler is not None:
                feed.sampler.known_bad.update(window.bad)
        before, self._consumed = self._consumed, self._consumed + plan.step_samples
        self._monitor.end_fetch(window, is_interleaved=True)
        self._monitor.end_step(state.iteration, self._epoch)
        self._ledger.add(window.totals, window.notes)
        self._ledger.record(
            window.notes, epoch=before // (plan.epoch_samples or self._consumed) + 1, step=state.iteration
        )
        if plan.samples is None:
            return
        for at, (_, samples) in enumerate(taken):
            np.add.at(self._times[(before + at * plan.ranks * plan.batch_size) // plan.epoch_samples], samples, 1)
        for epoch in range(before // plan.epoch_samples, self._consumed // plan.epoch_samples):
            self._close_epoch(epoch, SAMPLER)
        state.should_save |= plan.saves_at(self._consumed)
        state.should_eval |= (
            plan.saves_each_epoch and plan.crosses(self._consumed, 1) and self._trainer.args.eval_iters > 0
        )

    @property
    def _epoch(self) -> float | None:
        return self._consumed / self.plan.epoch_samples if self.plan.samples else None

    def _close_epoch(self, epoch: int, reason: str) -> None:
        """Name the rows that the ranks, between them, did not draw exactly once."""
        assert self._builder is not None
        times = ranks.summed(self._times[epoch], self._device)
        del self._times[epoch]
        notes = []
        if epoch * self.plan.epoch_samples >= self._resumed_at:  # or else its start was not seen
            for sample in np.flatnonzero(times != 1).tolist():
                notes += [
                    Note(row, "repeated", SAMPLER) if times[sample] else Note(row, "dropped", reason)
                    for row in self._builder.ids(sample)
                ]
        self._ledger.record(notes, epoch=epoch + 1, step=self._trainer.state.iteration)
        dropped = console.count(sum(note.action == "dropped" for note in notes), "row")
        console.say(f"Epoch {epoch + 1} ended in step {self._trainer.state.iteration:,}: {dropped} dropped")

    def _on_log(self, logs: dict[str, Any]) -> None:
        if "grad_norm" in logs:
            logs.update(self._monitor.clock.averages())

    def _on_save(self, output_dir: str) -> None:
        if ranks.rank() == 0:
            record = {"step": self._trainer.state.iteration, "epoch": self._epoch, "megatron_plan": self.plan.as_dict()}
            checkpoints.write(Path(output_dir), record)
        self._monitor.saved()

    def _on_train_end(self) -> None:
        epoch, done = divmod(self._consumed, self.plan.epoch_samples or self._consumed or 1)
        if self.plan.samples and done and epoch + 1 == self._trainer.args.num_train_epochs:
            self._close_epoch(epoch, RUN_END)
