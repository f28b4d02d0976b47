"""Makes one loop of a `transformers.Trainer` drive the lifecycle. `patches` connects its methods to the loop."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from trainfeed.checkpoint import atomic
from trainfeed.checkpoint.resume import StepOffset
from trainfeed.errors import TrainfeedError
from trainfeed.loader.fillers import Batch
from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import GenerationLoader, MapStyleLoader, TrackedLoader, base_loader
from trainfeed.loader.passthrough import PassthroughLoader
from trainfeed.monitor import facts
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer import balance_setup, patch_embedding
from trainfeed.trainer.evaluation import Evaluation
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.plan_enforcer import PlanEnforcer
from trainfeed.trainer.prefix_setup import PrefixSetup
from trainfeed.trainer.step.empty_steps import EmptySteps
from trainfeed.trainer.step.gradient_guard import GradientGuard
from trainfeed.trainer.step.micro_batches import MicroBatchRunner


class TrainfeedCallback(transformers.TrainerCallback):
    """Connects one training loop to the lifecycle, the plan enforcer and the code around each micro-batch."""

    # These exist once the loop has asked for its loader.
    _plan_enforcer: PlanEnforcer
    _step_offset: StepOffset

    def __init__(
        self, trainer: Trainer, session: Session, framework: Framework, checkpoint: Path | None, evaluation: Evaluation
    ) -> None:
        self._evaluation = evaluation
        self._trainer, self._session, self._framework, self._checkpoint = trainer, session, framework, checkpoint
        self.lifecycle = Lifecycle(session, framework.provenance.catalog, trainer.args.output_dir, trainer.args.device)
        self.gradient_guard = GradientGuard(trainer, self.lifecycle)
        self.micro_batches = MicroBatchRunner(trainer, self.lifecycle, framework, self.gradient_guard)
        self.prefix = PrefixSetup(trainer, session, framework)
        self.prefix.in_training = lambda: self.micro_batches.metadata
        self._why_no_row_losses: str | None = None
        self._is_logging = False  # the loop is about to log a step
        self.patches = Patches()  # those that last as long as the loop
        self.empty_steps = EmptySteps(trainer, framework.loss_kind_of(trainer), self.patches)

    def adopt_loader(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Wrap the training loader, make the plan, and resume."""
        if hasattr(self, "_plan_enforcer"):  # a callback that wants a loader of its own
            return original(*args, **kwargs)
        make_loader = functools.partial(original, *args, **kwargs)
        self._plan_enforcer = plan_enforcer = PlanEnforcer(
            self._trainer, make_loader, self._framework, self.lifecycle, lambda: self.prefix.why_not_shared
        )
        if self._checkpoint:
            plan_enforcer.resume(self._checkpoint)
        loader = plan_enforcer.loader
        # `MicroBatchRunner` turns the pixels into floats.
        loader.keeps_uint8 = isinstance(loader, MapStyleLoader) and loader.collator.uint8
        if not loader.keeps_uint8:
            because = "this run has a stream, or a loader or collator of its own"
            self._session.settings.refuse(["light_batches"], because)
        if isinstance(loader, GenerationLoader):
            self._framework.follow_loader(self._trainer, loader, self.lifecycle.monitor.spans.of, self.patches)
        self._check_row_losses(loader)
        plan_enforcer.size_loader()
        plan_enforcer.balance_steps()
        self._step_offset = StepOffset(self._trainer, plan_enforcer.progress, loader, self.patches)
        return loader

    def _check_row_losses(self, loader: TrackedLoader) -> None:
        generates, why = self._framework.rollout_methods(self._trainer), None
        if isinstance(loader, PassthroughLoader) or (generates and not isinstance(loader, GenerationLoader)):
            why = "this run's loader does not say which rows a batch has"
        if generates and not self._framework.reward_method(self._trainer):
            why = "this trainer gives no loss or reward that can be matched to a row"
        if why and self._session.settings.row_losses:
            self._session.settings.refuse(["row_losses"], why)
            self._why_no_row_losses = why

    def count_steps(self, original: Original, /, *args: object, **kwargs: object) -> object:
        """Read the trainer's count of steps and epochs, and fit it to a resume."""
        return self._step_offset.count(*original(*args, **kwargs))

    def fetch(self, original: Original, batches: Iterator[Batch], wanted: int, /, *args: Any, **kwargs: Any) -> object:
        """Fetch all batches of a step, and record their rows on all ranks, before the trainer sees them."""
        trainer, plan_enforcer, loader = self._trainer, self._plan_enforcer, self._plan_enforcer.loader
        self.lifecycle.begin_step()
        if loader.batches is not None:  # 4.51 sizes an epoch's last step from its rows, and can miss batches
            wanted = plan_enforcer.plan.accumulation
        fetched, error = [], None
        # A step can have several rounds, whose frames must all last until the trainer generates from them.
        holding = self._session.sharing_reads(hold_all=True) if isinstance(loader, GenerationLoader) else nullcontext()
        with loader.fetching() as taken, holding:
            try:
                for batch in itertools.islice(batches, wanted):
                    fetched.append(batch)
                    if loader.latest_metadata.saved_batches:  # the step has fewer passes, and this is its last
                        break
            except TrainfeedError as own:
                if isinstance(loader, PassthroughLoader) and self.lifecycle.world.size > 1:
                    raise  # the other ranks may be waiting inside the loader, for a batch from this one
                error = own
        with self.lifecycle.on_all_ranks():  # before the trainer counts the step's tokens over all ranks
            step_batches = plan_enforcer.admit(taken, trainer.state.global_step + 1, error)
        samples, tokens = original(iter(fetched), wanted, *args, **kwargs)
        if not samples:
            return samples, tokens
        self.micro_batches.begin_step(step_batches)
        self.gradient_guard.begin_step(step_batches)
        self.empty_steps.begin_step(step_batches)
        self.lifecycle.monitor.end_fetch(step_batches, None if trainer.args.torch_compile else trainer.model)
        # A step of fillers has no tokens to divide by.
        return self.micro_batches.placeholders() + samples, tokens.clamp(min=1) if torch.is_tensor(tokens) else tokens

    def rewind(self) -> None:
        """Put the loader's position back to the end of the last finished step."""
        self._plan_enforcer.rewind()

    def log(self, original: Original, /, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        """Copy the trainer's logged values to our logs, and add ours to the trainer's."""
        lifecycle, bad_rows = self.lifecycle, self.lifecycle.training.bad_rows
        lifecycle.monitor.log(self._trainer.state.global_step, logs, is_training="loss" in logs)
        # The loop's own entry is made on all ranks, and it has just waited for the device.
        if "loss" in logs and self._is_logging and lifecycle.row_losses.is_on:
            self._is_logging = False
            lifecycle.row_losses.collect()
            logs["bad_rows"] = len(bad_rows)
            lifecycle.row_losses.add_to_logs(logs, bad_rows.ids)
        return original(logs, *args, **kwargs)

    def collect_row_losses(self, original: Original, loss: object, norm: Any, /, *args: Any, **kwargs: Any) -> object:
        """Record the step's gradient norm, and bring its rows to rank 0 unless `log` is about to."""
        row_losses = self.lifecycle.row_losses
        if norm is not None and row_losses.is_on:  # under FSDP2, each rank holds a part of it
            row_losses.add_norm(self._trainer.state.global_step, getattr(norm, "full_tensor", lambda: norm)())
        self._is_logging = self._trainer.control.should_log  # ms-swift clears this flag before it logs
        if not self._is_logging:
            row_losses.collect()
        try:
            return original(loss, norm, *args, **kwargs)
        finally:
            self._is_logging = False

    def save(self, original: Original, model: object, trial: object, /, *args: object, **kwargs: object) -> object:
        """Time the trainer's save, and add our state to the checkpoint."""
        trainer, state, world = self._trainer, self._trainer.state, self.lifecycle.world
        checkpoint = Path(trainer._get_output_dir(trial=trial)) / f"checkpoint-{state.global_step}"
        with self.lifecycle.monitor.pause("save_s", "saving"):
            result = original(model, trial, *args, **kwargs)
            # `AtomicSaver` flushes again before it removes the mark. Most is flushed here, to count as saving time.
            world.run_and_share_errors(lambda: atomic.flush(checkpoint) if world.local_rank == 0 else None)
        self.lifecycle.save(checkpoint, state.global_step, state.epoch)
        return result

    def _run_info(self) -> facts.RunInfo:
        args, model, loader = self._trainer.args, self._trainer.model, base_loader(self._plan_enforcer.loader.loader)
        workers = 0 if isinstance(self._plan_enforcer.loader, GenerationLoader) else getattr(loader, "num_workers", 0)
        in_lockstep = balance_setup.in_lockstep(self._trainer, self._framework)
        plan = {**self._plan_enforcer.as_dict(), **self.prefix.as_dict()}
        plan["text"] += self.prefix.describe()
        if self._why_no_row_losses:
            plan["text"].append(f"row_losses is off, because {self._why_no_row_losses}")
        return facts.RunInfo(
            self._framework.name,
            plan,
            facts.LoaderFacts(workers, getattr(loader, "prefetch_factor", None)),
            facts.of_model(model, args.device.type, patch_embedding.has_slow_convolution(model), in_lockstep),
            facts.options(self._framework.options, vars(args)),
        )

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._trainer.is_deepspeed_enabled:  # its engine takes the optimizer's step inside the backward pass
            self.patches.wrap(
                self._trainer.deepspeed, "step", functools.partial(self.micro_batches.timed, "engine_step")
            )
        self.prefix.check(self._trainer.model_wrapped)
        self.micro_batches.keeps_repeats = not self.prefix.why_not_shared
        self._step_offset.begin(state)
        self._plan_enforcer.begin(state, control, self._step_offset.counted_by_trainer)
        resumption = self._plan_enforcer.progress.resumption
        self.lifecycle.begin(state.global_step, self._checkpoint, resumption, self._run_info())
        self._evaluation.record_preprocessing()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.empty_steps.end_step()
        self._step_offset.end_step()
        self._plan_enforcer.end_step(state, control)
        self.micro_batches.end_step(self.lifecycle.world.rank % self._plan_enforcer.copies == 0)
        self.lifecycle.end_step(state.global_step, state.epoch)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with self.lifecycle.on_all_ranks():
            self._plan_enforcer.end_epoch(state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # The best model has been loaded by now, and must not be saved as the last step's.
        with nullcontext() if args.load_best_model_at_end else self.lifecycle.on_all_ranks():
            self._plan_enforcer.end(state, control)
