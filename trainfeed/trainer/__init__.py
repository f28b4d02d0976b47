"""Connects trainfeed to a `transformers.Trainer`.

Read `attachment` (the entry point), `callback`, `plan_enforcer` with `loader_setup`, and `lifecycle`, which needs no
Trainer. Then read `step`, and `evaluation` with `evaluation_pass`. Each other module is one guard, option or fix.

The table lists what we patch. A name without an owner is on the trainer object. Versions are those of transformers.
Where a method has several wraps, they are numbered from the outermost: a call enters 1 first, and leaves it last.
The wrap that is installed last is the outermost, so `Attachment._bound` and `TrainfeedCallback.bound` set this order.

| Patched | By | Why | Versions |
|---|---|---|---|
| **While attached** | | | |
| `Trainer.train`, `evaluate`, `predict` | `FrameworkSession` | Attach to a framework's trainer at first use | all |
| `train` | `Attachment` | Resume only from a complete checkpoint | all |
| `_inner_training_loop` | `Attachment` | Install the loop's patches; use this run's batch size | all |
| `get_eval_dataloader`, `get_test_dataloader` | `Evaluation` | Wrap the loader | all |
| `PredictionFile.written_by` (a method's name) | `Evaluation` | Give the file a line for each row | all |
| `evaluation_loop` | 1 `Evaluation`, 2 `VideoGuard` | Install the evaluation's patches | all |
| `set_initial_training_values` | `old_versions` | Count each epoch's short last step | < 4.52 |
| `args.dataloader_drop_last` | `Attachment` | Apply `drop_last` | all |
| The class of a model's `Conv3d` | `patch_embedding` | Run it as a matrix product | torch 2.9, or if set |
| **During the training loop** | | | |
| `get_train_dataloader` | 1 `MicroBatchRunner` | Swap `data_collator` for one that leaves fillers out | all |
| | 2 `TrainfeedCallback` | Wrap the loader, make the plan, resume | all |
| `get_batch_samples` | `TrainfeedCallback` | Fetch a step's batches, and record their rows | all |
| `training_step` | 1 `deepspeed_engine` | Tell the engine where a step ends | accelerate < 1.8 |
| | 2 `Session.share_reads` | Decode each video once | all |
| | 3 `EmptySteps` | Skip a step of fillers: 4 and 5 then run only in GRPO and GKD | all |
| | 4 `MicroBatchRunner` | Time it, make pixels floats, explain an out-of-memory error | all |
| | 5 `VideoGuard` | Check that the video reaches the model | all |
| `compute_loss` | 1 `VideoGuard` | The same, only in a batch that it checks | all |
| | 2 `MicroBatchRunner` | Time it, and keep fillers out of the loss | all |
| `Framework.rollout_methods` (their names) | `MicroBatchRunner` | Time generation and rewards | all |
| `args.gradient_accumulation_steps` | `old_versions` | Give a short last step its full weight | < 4.55 |
| `accelerator.gather_for_metrics` | `MicroBatchRunner` | Gather batches of different sizes | all |
| Clipping, `optimizer.step`, `backward` | `EmptySteps` | Do nothing in a step of fillers | all |
| `Accelerator.optimizer_step_was_skipped` | `EmptySteps` | Let the schedule go on in such a step | all |
| DeepSpeed's `engine.step` | `deepspeed_engine` | Time the optimizer | all |
| `log` | 1 `EmptySteps`, 2 `TrainfeedCallback` | Correct `train_loss`; copy the values to our logs | all |
| `_maybe_log_save_evaluate` | 1 `SaveBeforeStop` | Afterwards, save and stop if a signal has come | all |
| | 2 `AtomicSaver` | Learn that `on_save` callbacks will follow a save | all |
| | 3 `GradientGuard` | Keep the step's norm; check all steps if a save is due | all |
| `_save_checkpoint` | 1 `AtomicSaver` | Mark the folder. Afterwards flush, unmark, push and rotate | all |
| | 2 `GradientGuard` | Check all steps, so that ruined weights are not saved | all |
| | 3 `TrainfeedCallback` | Time the stock save, flush it, and add trainfeed_plan.json | all |
| The last late writer's `on_save` | `AtomicSaver` | Do the "afterwards" of 1 only once it has written | all |
| `_push_from_checkpoint` | `AtomicSaver` | Wait until the checkpoint is complete | all |
| `_update_last_checkpoint_symlink` | `AtomicSaver` | The same | ms-swift 4 |
| `_rotate_checkpoints`, `_sorted_checkpoints` | `AtomicSaver` | The same, and count only complete ones | 4 |
| transformers' `rotate_checkpoints`, `sort_checkpoints` | `AtomicSaver` | The same | 5 |
| `shutil.rmtree` | `AtomicSaver` | Mark a checkpoint before it is removed | all |
| `set_initial_training_values` | `StepOffset` | Read the step count; fit it to a resume | all |
| `TrainerState.load_from_json` | `StepOffset` | Shift the step after a change of global batch | all |
| transformers' `skip_first_batches` | `old_versions` | Our loader skips by itself | all |
| transformers' `load_fsdp_optimizer` | `old_versions` | Load FSDP2's sharded moments | accelerate 1.11 |
| **During an evaluation** | | | |
| `prediction_step` | 1 `VideoGuard` | Check the video, also in ms-swift's `template.data_collator` | all |
| | 2 `EvaluationPass` | Keep fillers out of the loss, and gather short batches | all |
| | 3 `Evaluation`, 4 `Session.share_reads` | Show the watchdog progress; decode each video once | all |
| `compute_loss` | 1 `VideoGuard`, 2 `EvaluationPass` | Check the video; learn how the loss is averaged | all |
| `compute_metrics` | `EvaluationPass` | Keep fillers out of the metrics | all |

The callbacks run in this order: `TrainfeedCallback`, `GradientGuard`, the trainer's own, and `SaveBeforeStop`.
"""
