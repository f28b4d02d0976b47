"""Turns the events of Megatron-SWIFT's loop into calls on the lifecycle."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from swift_ext.megatron.steps import SAMPLER, Draws, MegatronPlan
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balance
from trainfeed.checkpoint.resume import Resumption
from trainfeed.errors import DataError
from trainfeed.inference.record import VideoRecord
from trainfeed.loader.collator import FaultTolerantCollator, SlotDataset
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import FetchedBatches
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, Failures
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor import facts
from trainfeed.row_losses.capture import Capture
from trainfeed.row_losses.recorder import CapturedBatch
from trainfeed.rows.ledger import BadRows, SplitLedger
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import console, packages
from trainfeed.runtime.patching import Original, Patches
from trainfeed.settings import Settings
from trainfeed.streaming.stream_loader import StreamLoader, sharding_of
from trainfeed.trainer.attachment import FrameworkSession
from trainfeed.trainer.lifecycle import Lifecycle
from trainfeed.trainer.loader_setup import LoaderWrapper, failures_of

MegatronTrainer = Any  # its module cannot be imported without CUDA
IN_MEGATRON = BalanceRules("nothing", "Megatron-SWIFT's own sampler shares out the rows")
RUN_END = "the run ends within this epoch's last global batch"


def current_device() -> torch.device:
    """Return the device that this rank trains on."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def refuse_settings(settings: Settings) -> None:
    """Refuse the settings that Megatron-SWIFT cannot support."""
    if settings.drop_last is False:
        settings.refuse(["drop_last"], "Megatron's sampler always drops the remainder")
    settings.refuse(["save_on_signal"], "Megatron-SWIFT has its own save code, which can run in the background")
    settings.refuse(["balance_steps"], IN_MEGATRON.why)
    settings.refuse(["group_by_video"], "Megatron's pipeline needs micro-batches of one size")
    settings.refuse(["tune_loader"], "Megatron-SWIFT sets its own loader defaults")
    settings.refuse(["linear_patch_embedding"], "Megatron-SWIFT builds the model itself")


def train(session: FrameworkSession, original: Original, trainer: Any, /, train_dataset: Any, val_dataset: Any) -> Any:
    """Run the trainer's `train`, with the lifecycle following it."""
    session.hooks.before_training(trainer)
    run = MegatronRun(trainer, train_dataset, val_dataset, session)
    return run.watch(functools.partial(original, trainer, train_dataset, val_dataset))


class MegatronRun:
    """Follows one call of the trainer's `train`: its loaders, steps, epochs, evaluations and saves."""

    def __init__(
        self, trainer: MegatronTrainer, dataset: Dataset, validation: Dataset | None, session: FrameworkSession
    ) -> None:
        mpu, args = packages.module("megatron.core.parallel_state"), trainer.args
        self._trainer, self._session, self._world = trainer, session, session.join(args.ddp_timeout)
        self._device = current_device()
        # The ranks of one model replica all read the same batches.
        self._counts = not (
            mpu.get_tensor_model_parallel_rank()
            or mpu.get_pipeline_model_parallel_rank()
            or mpu.get_context_parallel_rank()
        )
        is_sized = hasattr(dataset, "__len__") and args.rlhf_type not in ("grpo", "gkd")
        self._masks = is_sized and args.task_type == "causal_lm" and not args.rlhf_type
        is_plain = args.task_type == "causal_lm" and not args.rlhf_type and args.context_parallel_size == 1
        self._why_no_row_losses = None if is_plain else "Megatron-SWIFT has it only for SFT without context parallelism"
        if self._why_no_row_losses:
            session.settings.refuse(["row_losses"], self._why_no_row_losses)
        self._sees_losses = is_plain and session.settings.row_losses and not mpu.get_tensor_model_parallel_rank()
        self._captures: list[Capture] = []  # of the step or evaluation under way, on the pipeline's last stage
        each_epoch = is_sized and args.save_strategy == "epoch"
        if each_epoch:  # these are whole steps, rounded down, so they would drift
            args.save_steps = args.eval_steps = None
        geometry = mpu.get_data_parallel_world_size(), args.micro_batch_size, args.global_batch_size, args.train_iters
        every = session.settings.save_every_epochs
        self.plan = MegatronPlan(len(dataset) if is_sized else None, *geometry, args.save_steps, each_epoch, every)
        self.plan.check()

        provenance = session.framework.provenance
        self._lifecycle = Lifecycle(session, provenance.catalog, args.output_dir, self._device)
        self._consumed = trainer.state.consumed_train_samples
        self._collator = self._new_collator(dataset, training=True) if is_sized else None
        self._draws: Draws | None = None
        if self._collator:
            self._draws = Draws(self.plan, self._collator, provenance.hashes, self._world, self._consumed)
            self._lifecycle.track(self._draws, self._collator, provenance.summarize(self._collator.row_ids))
        summary = session.framework.summarize(validation, training=False)
        self._validation = SplitLedger(self._lifecycle.ledger, "eval", summary)
        self._error: DataError | None = None  # raised once the run has saved
        self._pass = 1  # through a stream
        self._loaders: list[MegatronLoader] = []  # one for each virtual pipeline stage
        self._eval_loaders: list[MegatronLoader] = []

    def _new_collator(self, dataset: Dataset, training: bool) -> FaultTolerantCollator:
        framework = self._session.framework
        samples = framework.samples(dataset)
        row_ids = framework.provenance.row_ids_of(samples.base, training)
        return FaultTolerantCollator(self._session, samples, row_ids, self._trainer.data_collator, True, training)

    def watch(self, train: Callable[[], object]) -> object:
        """Call `train` with the trainer patched. If too many rows were bad, raise that error after the save."""

        def paused(part: str, doing: str, original: Original, /, *args: object, **kwargs: object) -> object:
            with self._lifecycle.monitor.pause(part, doing):
                return original(*args, **kwargs)

        hooks = self._session.hooks
        with Patches() as patches, self._lifecycle.running():
            patches.wrap(
                self._trainer, "_prepare_dataloader", self._wrap_loaders, getattr(hooks, "prepare_loaders", None)
            )
            patches.wrap(self._trainer, "call_event", self._event, getattr(hooks, "call_event", None))
            patches.wrap(self._trainer, "train_step", self._train_step)
            patches.wrap(self._trainer, "loss_func", self._sees_losses and self._keep_losses)
            patches.wrap(self._trainer, "evaluate", functools.partial(paused, "eval_s", "evaluating"))
            patches.wrap(self._trainer, "save_checkpoint", functools.partial(paused, "save_s", "saving"))
            result = train()
            if self._error:
                raise self._error
            return result

    def _wrap_loaders(self, original: Original, /, *args: object, **kwargs: object) -> tuple[object, object]:
        loader, evaluation = original(*args, **kwargs)
        bad_rows = self._validation.bad_rows
        loader, evaluation = self._streamed(loader, training=True), self._streamed(evaluation, training=False)
        self._loaders.append(MegatronLoader(loader, self._collator, self._lifecycle.training.bad_rows, self._masks))
        if isinstance(evaluation, StreamLoader):
            evaluation = MegatronLoader(evaluation, None, bad_rows, False)
            self._eval_loaders.append(evaluation)
        elif evaluation is not None and self._masks:
            evaluation = MegatronLoader(
                evaluation, self._new_collator(evaluation.dataset, training=False), bad_rows, True
            )
            self._eval_loaders.append(evaluation)
        return self._loaders[-1], evaluation

    def _streamed(self, loader: DataLoader | None, training: bool) -> DataLoader | StreamLoader | None:
        args, session = self._trainer.args, self._session
        if loader is None or args.rlhf_type in ("grpo", "gkd") or not sharding_of(loader, self._world):
            return loader
        masks = args.task_type == "causal_lm" and not args.rlhf_type
        split = self._lifecycle.training if training else self._validation
        wrapper = LoaderWrapper(session, session.framework, split.bad_rows, masks, training)
        wrapper.drop_last = training and bool(session.settings.drop_last)
        stream = wrapper.adopt(loader, None, self._world)
        assert isinstance(stream, StreamLoader)
        stream.can_fill = masks
        return stream

    def _train_step(self, original: Original, /, *args: object, **kwargs: object) -> object:
        step = self._trainer.state.iteration + 1
        with self._lifecycle.out_of_memory.training(step, self._loaders[0].metadata):
            result = original(*args, **kwargs)
        if result[1] is not None:
            self._lifecycle.row_losses.add_norm(step, result[1])
        return result

    def _keep_losses(self, original: Original, token_losses: torch.Tensor, /, **kwargs: Any) -> object:
        self._captures.append(capture := Capture())
        capture.keep(token_losses=token_losses, targets=kwargs["labels"])
        return original(token_losses, **kwargs)

    def _record_row_losses(self, split: str, batches: list[BatchMetadata]) -> None:
        """Record the micro-batches since the last call, which reach the loss in their loader's order."""
        row_losses, captures, self._captures = self._lifecycle.row_losses, self._captures, []
        for number, (metadata, capture) in enumerate(zip(batches, captures, strict=False), 1):
            row_losses.add(CapturedBatch(split, self._trainer.state.iteration, number, metadata, capture.values))
        row_losses.collect()

    def _event(self, original: Original, event: str, /, **kwargs: object) -> None:
        """Handle an event before the callbacks do, so that their time counts as other and loggers get our figures."""
        if handle := getattr(self, f"_{event}", None):
            handle(**kwargs)
        original(event, **kwargs)

    def _run_info(self) -> facts.RunInfo:
        args, summary = self._trainer.args, self._lifecycle.training.preprocessing
        lines = summary.describe(self.plan.samples) if summary else []
        if self._collator:
            lines += self._collator.samples.describe_media(self._collator.row_ids)
        balance = Balance(IN_MEGATRON, is_shown=bool(self._collator and self._collator.samples.has_media))
        lines += self.plan.describe() + balance.describe()
        if not self._masks and not args.streaming:
            lines.append("in this stage ms-swift still swaps a row that fails for another")
        if self._why_no_row_losses and self._session.settings.row_losses:
            lines.append(f"row_losses is off, because {self._why_no_row_losses}")
        model = facts.ModelFacts(
            type=args.model_type,
            device=self._device.type,
            attention=getattr(args.attention_backend, "name", args.attention_backend),
            recomputation=args.recompute_granularity,
            missing_kernels=facts.missing_kernels(args.model_type or ""),
        )
        loader = facts.LoaderFacts(args.dataloader_num_workers, args.dataloader_prefetch_factor)
        plan = {**self.plan.as_dict(), "balance": balance.as_dict(), "text": lines}
        plan["can_fit_videos"] = self._session.framework.can_fit_videos(self._session.settings)
        return facts.RunInfo(self._session.framework.name, plan, loader, model, facts.options(vars(args)))

    def _on_train_begin(self) -> None:
        args, step = self._trainer.args, self._trainer.state.iteration
        folder = args.mcore_adapter or args.mcore_model
        checkpoint = Path(folder) if step and folder else None
        if checkpoint:
            self._lifecycle.resume(checkpoint)
        resumption = self._draws.resumption if self._draws else Resumption([])
        self._lifecycle.begin(step, checkpoint, resumption if step else None, self._run_info())
        self._validation.record_preprocessing()

    def _on_step_begin(self) -> None:
        self._lifecycle.begin_step()
        self._lifecycle.monitor.watchdog.activity = "in a step, fetching or computing"

    def _on_step_end(self) -> None:
        state, plan, lifecycle = self._trainer.state, self.plan, self._lifecycle
        taken = [loader.take() for loader in self._loaders]
        step_batches = lifecycle.exchange(taken[0].metadata, sum(part.waited_s for part in taken), self._counts)
        build_s = step_batches.totals.build_s * (self._world.size // plan.ranks)
        step_batches.totals = step_batches.totals._replace(build_s=build_s)
        before, self._consumed = self._consumed, self._consumed + plan.step_samples
        lifecycle.monitor.end_fetch(step_batches, is_interleaved=True)
        lifecycle.end_step(state.iteration, self._epoch)
        self._record_row_losses(TRAINING, taken[0].metadata)
        if self._draws is None:
            self._admit_by_pass(step_batches)
        else:
            self._admit_by_epoch(self._draws, step_batches, before)
        self._check_limit(lifecycle.training)
        if self._draws is None:
            return
        state.should_save |= plan.saves_at(self._consumed)
        if plan.saves_each_epoch and plan.crosses(self._consumed, 1) and self._trainer.args.eval_iters > 0:
            state.should_eval = True

    def _admit_by_pass(self, step_batches: StepBatches) -> None:
        """Record a step's rows under their pass through the stream. A step can span the end of a stream."""
        lifecycle, step = self._lifecycle, self._trainer.state.iteration
        ends = [number for number, metadata in enumerate(step_batches.metadata, 1) if metadata.ends_pass]
        for start, stop in itertools.pairwise([0, *ends, len(step_batches.metadata)]):
            part = lifecycle.exchange(step_batches.metadata[start:stop], 0.0, self._counts) if ends else step_batches
            lifecycle.admit(part, self._pass, step, checks_limit=False)
            if start < stop and stop in ends:
                lifecycle.end_epoch(self._pass, step, True, None)
                lifecycle.begin_epoch()
                self._pass += 1

    def _admit_by_epoch(self, draws: Draws, step_batches: StepBatches, consumed: int) -> None:
        """Record a step's rows under their epoch. A step can span the end of an epoch."""
        plan, remaining = self.plan, step_batches.metadata
        while consumed < self._consumed:
            epoch, done = divmod(consumed, plan.epoch_samples)
            samples = min(plan.epoch_samples - done, self._consumed - consumed)
            batches = samples // (plan.ranks * plan.batch_size)
            own: list[BatchMetadata] = remaining[:batches]
            part = step_batches if samples == plan.step_samples else self._lifecycle.exchange(own, 0.0, self._counts)
            self._lifecycle.admit(part, epoch + 1, self._trainer.state.iteration, checks_limit=False)
            draws.add(own if self._counts else [])
            consumed, remaining = consumed + samples, remaining[batches:]
            if done + samples == plan.epoch_samples:
                self._close_epoch(draws, epoch + 1, SAMPLER)

    @property
    def _epoch(self) -> float | None:
        return self._consumed / self.plan.epoch_samples if self.plan.samples else None

    def _close_epoch(self, draws: Draws, epoch: int, reason: str) -> None:
        step = self._trainer.state.iteration
        events, expected = draws.close_epoch(reason)
        self._lifecycle.note(events, epoch, step)
        self._lifecycle.end_epoch(epoch, step, True, expected)
        self._lifecycle.begin_epoch()

    def _on_eval_end(self) -> None:
        taken = [loader.take() for loader in self._eval_loaders]
        self._record_row_losses(self._validation.name, taken[0].metadata if taken else [])
        if not taken:
            return
        step_batches = self._lifecycle.exchange(taken[0].metadata, 0.0, self._counts)
        step, split = self._trainer.state.iteration, self._validation
        split.totals.reset()
        split.record(step_batches.row_counts, None, step, checks_limit=False)
        split.end_pass(0, step, True, None)
        self._check_limit(split)

    def _check_limit(self, split: SplitLedger) -> None:
        """If too many rows are bad, make the loop save this step and then end."""
        try:
            split.bad_rows.check()
        except DataError as error:
            console.say(f"The run has to stop. Saving step {self._trainer.state.iteration:,}.")
            self._error = self._error or error
            self._trainer.state.should_save = self._lifecycle.is_stopping = True

    def _on_log(self, logs: dict[str, float]) -> None:
        if "grad_norm" in logs:
            logs.update(self._lifecycle.monitor.clock.averages())

    def _on_save(self, output_dir: str) -> None:
        self._lifecycle.save(Path(output_dir), self._trainer.state.iteration, self._epoch)
        if self._world.is_rank0:
            framework = self._session.framework
            record = VideoRecord.of_run(self._session.settings, framework.name, framework.options)
            for folder in filter(Path.is_dir, map(Path, (output_dir, f"{output_dir}-merged"))):
                record.write(folder)
        if self._error:  # the loop's own end waits for a save in the background
            self._trainer.args.train_iters = self._trainer.state.iteration

    def _on_train_end(self) -> None:
        if self._draws and not self._error:
            epoch, done = divmod(self._consumed, self.plan.epoch_samples)
            if done and epoch + 1 == self._trainer.args.num_train_epochs:
                self._close_epoch(self._draws, epoch + 1, RUN_END)


class _Sampler:
    """Passes the stock sampler's batches on, and remembers them until they come back."""

    def __init__(self, stock: Sampler, failures: Failures | None) -> None:
        """Wrap the stock sampler. With `failures`, batches are passed on as slots for our collator."""
        self.pending: deque[list[int]] = deque()
        self._stock, self._failures = stock, failures

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[list[int] | list[BatchSlot]]:
        for batch in self._stock:
            if self._failures:
                yield [BatchSlot(index, "own", self._failures(index)) for index in batch]
            else:
                self.pending.append(list(batch))
                yield batch


class MegatronLoader:
    """Wraps a Megatron-SWIFT loader, and keeps the metadata and the waiting time of the batches that it yields."""

    def __init__(
        self,
        loader: DataLoader | StreamLoader,
        collator: FaultTolerantCollator | None,
        bad_rows: BadRows,
        builds: bool,
    ) -> None:
        """Wrap `loader`. Without `builds`, the collator is used only to count rows. A stream has no collator."""
        self._loader, self._collator, self._builds = loader, collator, builds
        self._taken = FetchedBatches()
        if collator is None:
            return
        self._sampler = _Sampler(loader.batch_sampler, failures_of(collator, bad_rows) if builds else None)
        # DataLoader refuses plain assignment once it is built.
        vars(loader).update(batch_sampler=self._sampler)
        if builds:
            vars(loader).update(dataset=SlotDataset(len(loader.dataset)), collate_fn=collator)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def metadata(self) -> list[BatchMetadata]:
        """Return the metadata of the batches that were yielded since the last `take`."""
        return self._taken.metadata

    def take(self) -> FetchedBatches:
        """Return the metadata and the waiting time since the last call, and reset them."""
        taken, self._taken = self._taken, FetchedBatches()
        return taken

    def __iter__(self) -> Iterator[Batch]:
        started = time.perf_counter()
        for batch, metadata in self._items():
            self._taken.metadata.append(metadata)
            self._taken.waited_s += time.perf_counter() - started
            yield batch
            started = time.perf_counter()
        self._taken.waited_s += time.perf_counter() - started

    def _items(self) -> Iterable[tuple[Batch, BatchMetadata]]:
        if isinstance(self._loader, StreamLoader):
            return self._loader.items(0)
        return (item if self._builds else (item, self._metadata_of(item)) for item in self._loader)

    def _metadata_of(self, batch: Batch) -> BatchMetadata:
        metadata = BatchMetadata.of_foreign(batch)
        if self._collator:
            metadata.indices = self._sampler.pending.popleft()
            metadata.samples = len(metadata.indices)
            metadata.rows = [row for index in metadata.indices for row in self._collator.ids(index)]
        return metadata
