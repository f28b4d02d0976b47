"""Runs Megatron-SWIFT's own arguments, pipeline, loop, callbacks and sampler on a CPU.

mcore-bridge needs CUDA even to be imported, so it is a stand-in, and so is everything that touches the model:
its set-up, one step, an evaluation, and saving and loading its weights.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import torch
import yaml
from megatron.core import parallel_state

from support import spy


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("mcore_bridge") else None

    def create_module(self, spec):
        return MagicMock(__version__="1.6.5")

    def exec_module(self, module):
        pass


class LossOfLabels(torch.nn.Module):
    """Gives each token a hundredth of its label as its loss, so that a test knows the loss of each row."""

    vp_stage = None

    def forward(self, labels, **_):
        return labels / 100


def main():
    sys.meta_path.insert(0, Absent())
    from swift.megatron.callbacks import megatron_callbacks_map
    from swift.megatron.pipelines.train.sft import MegatronSft
    from swift.megatron.trainers.trainer import MegatronTrainer
    from swift.megatron.trainers.utils import TrainerState

    class Recorder(megatron_callbacks_map["default_flow"].__base__):
        def on_log(self, logs):
            spy.record(kind="log", logs=dict(logs))

    class OnCpu(MegatronTrainer):
        def __init__(self, args, template):
            self.args, self.template, self.state = args, template, TrainerState(max_steps=args.train_iters)
            args.is_multimodal = False  # set with the rest of what needs CUDA; only the model's set-up reads it
            self.unwrapped_models = self.wrapped_models = [torch.nn.Identity()]
            if checkpoint := os.environ.get("RESUME_FROM"):  # the real loading needs the model
                args.mcore_model, self.state.iteration = checkpoint, int(checkpoint.rpartition("-")[2])
                self.state.consumed_train_samples = self.state.iteration * args.global_batch_size
            self.config, self.optimizer = MagicMock(num_moe_experts=None), MagicMock(param_groups=[])
            self.data_collator = self._get_data_collator()
            self.callbacks = [Recorder(self), megatron_callbacks_map["default_flow"](self)]

        def run_batch(self, batch, kind, step):
            spy.record(kind=kind, step=step, epoch=0, batch=spy.tensors(batch))
            token_losses, loss_func = self.forward_step(iter([batch]), LossOfLabels())
            loss_func(token_losses)

        def train_step(self, batches):
            for _ in range(
                self.args.global_batch_size // self.args.micro_batch_size // torch.distributed.get_world_size()
            ):
                self.run_batch(next(batches), "train", self.state.iteration + 1)
            time.sleep(0.01)
            return [], 1.0, True

        def evaluate(self, batches):
            self.unwrapped_models[0].eval()
            for _ in range(self.args.eval_iters * self.args.global_batch_size // torch.distributed.get_world_size()):
                self.run_batch(next(batches), "eval", self.state.iteration)
            self.call_event("on_eval_end")
            return {}

        def save_checkpoint(self):
            self.state.last_model_checkpoint = str(Path(self.args.output_dir) / f"checkpoint-{self.state.iteration}")
            os.makedirs(self.state.last_model_checkpoint, exist_ok=True)

        def _determine_best_metric(self, metrics):
            return False

    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    pipeline = MegatronSft(MegatronSft.args_class(**yaml.safe_load(Path(sys.argv[1]).read_text())))
    pipeline.prepare_trainer = lambda: OnCpu(pipeline.args, pipeline.template)
    pipeline.main()


main()
