"""The table of what we patch on a `transformers.Trainer`: while attached, during training, and during an evaluation.

Each method is wrapped once. A call enters its steps from left to right, and returns through them in reverse. A comment
names the versions where a patch is not for all of them. These short ones are made where they are needed:

    accelerator.gather_for_metrics           step.micro_batches, evaluation  Gather batches of different sizes
    trainer.data_collator                    step.micro_batches              Leave fillers out of a batch
    model.loss_function                      step.losses                     Weigh the rows of a merged pass
    DeepSpeed's engine.step                  callback                        Time it (for the rest of the loop)
    optimizer.state_dict                     old_versions                    Load all of an FSDP2 optimizer's state
    Clipping, optimizer.step, backward       step.empty_steps                Do nothing in a step of fillers
    args.gradient_accumulation_steps         old_versions                    Weigh a short last step (before 4.55)
    TrainerState.load_from_json              checkpoint.resume               Shift the step for another global batch
    Pushing, linking and rotating a save     checkpoint.saving               Wait until the checkpoint is complete
    ms-swift's template.data_collator        video_guard                     Follow the video into generation
    Hooks on the model; attention functions  prefix.model_hooks              Compute a shared start once
    torch's cross_entropy, logsigmoid        row_losses.capture              See each row's loss (for one batch)
    dpo_loss and its relatives               row_losses.capture              See each pair's loss (for one batch)
    concatenated_forward, or KTO's forward   prefix_setup                    Compute logits only where there is a label
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer

from trainfeed.checkpoint import atomic
from trainfeed.checkpoint.saving import AtomicSaver
from trainfeed.inference.record import VideoRecord
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime import console
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings
from trainfeed.trainer import old_versions, patch_embedding, stopping
from trainfeed.trainer.callback import TrainfeedCallback
from trainfeed.trainer.evaluation import Evaluation
from trainfeed.trainer.prefix_setup import PrefixSetup
from trainfeed.trainer.row_loss_hooks import RowLossHooks
from trainfeed.trainer.video_guard import VideoGuard

KEY = "_trainfeed"  # the attribute through which a trainer keeps its `TrainerPatches` alive


class AttachSession(ReadingSession):
    """The session of `attach`. At most one is open: that of the trainer which was last attached or used."""

    @classmethod
    def open_alone(cls, settings: Settings) -> Session:
        """Close the earlier session of this kind, and open a new one."""
        if earlier := cls.find():
            earlier.close()
        return cls(settings).open()


class TrainerPatches:
    """Applies and holds trainfeed's patches on one trainer."""

    def __init__(self, trainer: Trainer, session: Session, framework: Framework, late_writers: tuple[type, ...]):
        """`late_writers` are the classes of the callbacks that add files to a checkpoint in `on_save`."""
        self._trainer, self._session, self._framework, self._late_writers = trainer, session, framework, late_writers
        self._evaluation = Evaluation(trainer, self._joined_session, framework)
        self._guard = VideoGuard(trainer, self._joined_session, framework, self._evaluation.on_all_ranks)
        self._row_losses = RowLossHooks(trainer, framework, lambda: self._evaluation.row_losses)
        self._prefix: PrefixSetup | None = None  # while a training loop or an evaluation runs
        self.patches = Patches()
        try:
            self._while_attached(session.settings)
        except BaseException:
            self.undo()
            raise

    def _while_attached(self, settings: Settings) -> None:
        trainer, patches, evaluation = self._trainer, self.patches, self._evaluation
        if settings.save_on_signal:
            stopping.refuse_conflicts(trainer.args)
        old_versions.refuse_if_too_old()
        wrap, file_writer = partial(patches.wrap, trainer), evaluation.file and evaluation.file.written_by
        patches.set(trainer, KEY, self)
        wrap("train", self._resume_from_complete)
        wrap("_inner_training_loop", self._train)  # applies `_during_training`
        wrap("save_model", self._save_video_record)  # in each checkpoint, and with the final model
        # Count each evaluated row once, and skip the bad ones.
        wrap("get_eval_dataloader", evaluation.make_evaluation_loader)
        wrap("get_test_dataloader", evaluation.make_prediction_loader)
        # Give the file of predictions a line for each row. ms-swift writes it in the loop, and LLaMA-Factory after it.
        wrap("evaluation_loop", file_writer == "evaluation_loop" and evaluation.complete_file, self._during_evaluation)
        if file_writer and file_writer != "evaluation_loop":
            wrap(file_writer, evaluation.complete_file)
        if settings.drop_last is not None and self._framework.loss_kind_of(trainer) != "groups":
            patches.replace(trainer.args, "dataloader_drop_last", settings.drop_last)
        elif settings.drop_last is False:
            console.say(
                "drop_last: false does not apply to GRPO or GKD, which need full rounds. The plan says what is dropped."
            )
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:  # run the Conv3d as a matrix product (torch 2.9, or if it is set)
                patch_embedding.apply(patches, model, settings.linear_patch_embedding)

    @contextmanager
    def _during_training(self, callback: TrainfeedCallback) -> Iterator[None]:
        trainer, guard, lifecycle, row_losses = self._trainer, self._guard, callback.lifecycle, self._row_losses
        batches, empty_steps, gradients = callback.micro_batches, callback.empty_steps, callback.gradient_guard
        listening = stopping.listening(lifecycle.world) if self._session.settings.save_on_signal else nullcontext()
        with listening as listener, callback.patches as patches:
            saver, wrap = AtomicSaver(trainer, lifecycle.world, self._late_writers), partial(patches.wrap, trainer)
            stop = stopping.SaveBeforeStop(trainer, lifecycle, listener, saver)
            prefix = self._hook_models(patches, callback.prefix)
            # Leave fillers out of the batches; wrap the loader, make the plan and resume.
            wrap("get_train_dataloader", batches.make_loader, callback.adopt_loader)
            # Fit the step count to a resume; count each epoch's short last step (before 4.52).
            wrap("set_initial_training_values", callback.count_steps, old_versions.count_the_short_step)
            wrap("get_batch_samples", callback.fetch)  # fetch a step's batches, and record their rows
            wrap(
                "training_step",
                batches.skip_placeholder,  # of a micro-batch that `group_by_video` has saved
                partial(old_versions.tell_deepspeed_where_steps_end, trainer),  # accelerate before 1.8
                self._session.share_reads,  # decode each video once
                empty_steps.train_batch,  # skip a step of fillers
                batches.train_batch,  # time it, turn pixels into floats, explain an out-of-memory error
                # Check that the video reaches the model.
                partial(batches.if_on_all_ranks, partial(guard.train_batch, batches)),
            )
            wrap(
                "compute_loss",
                guard.compute_loss,  # check that the video reaches the model
                self._evaluation.compute_loss,  # learn how an evaluation's loss is averaged
                batches.compute_loss,  # time it, and keep fillers out of the loss
                prefix.compute_loss,  # compute logits only where there is a label
                row_losses.step_for("compute_loss"),  # see each row's loss
            )
            wrap("get_batch_loss_metrics", row_losses.step_for("get_batch_loss_metrics"))  # or each pair's
            for method, span in self._framework.rollout_methods(trainer).items():  # time generation; see the rewards
                wrap(method, hasattr(trainer, method) and partial(batches.timed, span), row_losses.step_for(method))
            wrap("log", empty_steps.log, callback.log)  # correct `train_loss`; exchange values with our logs
            wrap(
                "_maybe_log_save_evaluate",
                stop.stop_after,  # if a signal has come
                saver.expect_callbacks,  # learn that `on_save` callbacks will follow
                callback.collect_row_losses,
                gradients.end_step,  # keep the step's gradient norm
            )
            # Mark the folder until it is complete; never save ruined weights; time it, and add trainfeed_plan.json.
            wrap("_save_checkpoint", saver.is_on and saver.save, gradients.before_save, callback.save)
            if saver.is_on:
                patches.wrap(saver.last_writer, "on_save", bool(saver.last_writer) and saver.finish_after)
                # Mark a checkpoint before its removal. From transformers 5, `trainer_utils` rotates them.
                rotating = getattr(transformers.trainer, "rotate_checkpoints", transformers.Trainer).__module__
                for module in (transformers.trainer, transformers.trainer_utils):
                    if module.__name__ == rotating or hasattr(module, "shutil"):
                        patches.wrap_inside(module, "shutil", "rmtree", saver.remove)
            patches.wrap(transformers.trainer, "skip_first_batches", old_versions.skip_first_batches)
            patches.wrap(transformers.trainer, "load_fsdp_optimizer", old_versions.load_fsdp_optimizer)
            # Ours come first, so that the others' time counts as other, and no ruined model is saved. A stop is last.
            callbacks = trainer.callback_handler.callbacks
            callbacks[:] = [callback, gradients, *callbacks, stop]
            for ours in (callback, gradients, stop):
                patches.on_undo(partial(trainer.remove_callback, ours))
            with lifecycle.running(), stop.saving_before_an_error(callback.rewind):
                yield

    def _during_evaluation(self, original: Original, loader: Any, /, *args: object, **kwargs: object) -> object:
        trainer, guard, evaluation, session = self._trainer, self._guard, self._evaluation, self._joined_session()
        one_pass = evaluation.new_pass(loader)
        with_fillers = one_pass if one_pass and one_pass.has_fillers else None
        with Patches() as patches:
            wrap = partial(patches.wrap, trainer)
            prefix = self._prefix or self._hook_models(patches, PrefixSetup(trainer, session, self._framework))
            wrap(
                "prediction_step",
                prefix.predict,  # check `share_prefix`; learn whether the logits are wanted
                guard.prediction_check(loader),  # check that the video reaches the model
                with_fillers.predict if with_fillers else None,  # keep fillers out of the loss; gather short batches
                evaluation.record_row_losses,
                evaluation.record_progress,  # for the watchdog
                session.share_reads,  # decode each video once
            )
            if not evaluation.lifecycle:  # a training loop has wrapped these already
                see_losses = self._row_losses.step_for("compute_loss")
                wrap("compute_loss", guard.compute_loss, evaluation.compute_loss, prefix.compute_loss, see_losses)
                if not see_losses and (method := self._row_losses.method):
                    wrap(method, self._row_losses.step_for(method))
            if with_fillers and trainer.compute_metrics:
                wrap("compute_metrics", with_fillers.compute_metrics)  # keep fillers out of the metrics
            return evaluation.run(one_pass, partial(guard.evaluate, original), loader, *args, **kwargs)

    def _hook_models(self, patches: Patches, prefix: PrefixSetup) -> PrefixSetup:
        self._prefix = prefix
        patches.on_undo(partial(setattr, self, "_prefix", None))
        prefix.install(patches)
        return prefix

    def undo(self) -> None:
        """Leave the trainer, its model and the libraries as `attach` found them."""
        self.patches.undo()
        if isinstance(self._session, AttachSession):
            self._session.close()

    def _joined_session(self) -> Session:
        """Return the open session, with its ranks joined. The first call is a collective."""
        if not self._session.is_open:  # another trainer has been attached since, perhaps with other settings
            self._session = AttachSession.open_alone(self._session.settings)
        self._session.join(self._trainer.args.ddp_timeout)
        return self._session

    @cached_property
    def _video_record(self) -> VideoRecord:
        return VideoRecord.of_run(self._session.settings, self._framework.name, self._framework.options)

    def _save_video_record(self, original: Original, /, output_dir: Any = None, *args: Any, **kwargs: Any) -> object:
        """Write the record first: the save may end by pushing its folder to a hub."""
        if self._trainer.args.should_save:
            self._video_record.write(output_dir or self._trainer.args.output_dir)
        return original(output_dir, *args, **kwargs)

    def _resume_from_complete(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        def resolve(asked: str | bool) -> str | bool | None:
            return atomic.resolve(asked, self._trainer.args.output_dir, self._joined_session().world)

        if args and args[0]:
            args = (resolve(args[0]), *args[1:])
        elif kwargs.get("resume_from_checkpoint"):
            kwargs["resume_from_checkpoint"] = resolve(kwargs["resume_from_checkpoint"])
        return original(*args, **kwargs)

    def _train(self, original: Original, /, batch_size: int | None = None, **kwargs: object) -> object:
        trainer, resumed = self._trainer, kwargs.get("resume_from_checkpoint")
        if resumed and not trainer.args.auto_find_batch_size:
            # Before version 5, the trainer keeps the checkpoint's batch size, whatever its arguments say.
            batch_size = trainer._train_batch_size = trainer.args.train_batch_size
        checkpoint = Path(str(resumed)) if resumed else None
        callback = TrainfeedCallback(trainer, self._joined_session(), self._framework, checkpoint, self._evaluation)
        with self._evaluation.following(callback.lifecycle), self._during_training(callback):
            return original(batch_size, **kwargs)
