"""Counts the CPU time and the memory of a training loop. sharing.py makes this the `sitecustomize` of its runs."""

import json
import os
import resource
import time
from collections import Counter
from pathlib import Path

import trainfeed_hook

found = Counter()


def time_calls(owner, method, name):
    original = getattr(owner, method)

    def timed(*args, **kwargs):
        part, started = name() if callable(name) else name, time.process_time()
        try:
            return original(*args, **kwargs)
        finally:
            found[part] += time.process_time() - started

    setattr(owner, method, timed)


def watch(module):
    import torch

    run_epoch = module.Trainer._run_epoch

    def timed_epoch(trainer, *args, **kwargs):
        """Wrap the trainer here, outside trainfeed's own wrappers, so that their time counts too."""
        time_calls(trainer, "training_step", "compute")
        time_calls(trainer, "compute_loss", "update")
        time_calls(trainer.accelerator, "backward", "update")
        if hasattr(trainer, "reward_funcs"):
            scoring = "_get_per_token_logps_and_entropies"
            time_calls(trainer, scoring, lambda: "in_update" if torch.is_grad_enabled() else "scoring")
        trainer.model.register_forward_pre_hook(count_tokens, with_kwargs=True, prepend=True)
        # Or the kernel would kill a run that does not fit, and perhaps other programs.
        resource.setrlimit(resource.RLIMIT_DATA, (int(os.environ["MEMORY_LIMIT"]), resource.RLIM_INFINITY))
        started, fits = time.process_time(), True
        try:
            run_epoch(trainer, *args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            fits = False
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        result = {**found, "loop": time.process_time() - started, "peak": peak, "fits": fits}
        Path(os.environ["SHARING_FOLDER"], "result.json").write_text(json.dumps(result))
        raise SystemExit

    module.Trainer._run_epoch = timed_epoch


def count_tokens(_, args, inputs):
    found["tokens"] = max(found["tokens"], inputs["input_ids"].shape[1])


def use_small_vocabulary(module):
    """ms-swift holds Qwen's token ids as constants. With that vocabulary, a small model's time goes to its head."""
    module.Qwen2VLTemplate.image_token_id, module.Qwen2VLTemplate.video_token_id = 268, 269


trainfeed_hook.when_imported("transformers.trainer", watch)
trainfeed_hook.when_imported("swift.template.templates.qwen", use_small_vocabulary)
