"""Times the first step's batches, and then ends the run. one_step.py makes this the `sitecustomize` of its runs."""

import json
import os
import time
from pathlib import Path

import trainfeed_hook


def clocks():
    """Return the wall time, and the CPU time of this process and its workers: all, the kernel's and the workers'."""
    import psutil

    own = psutil.Process()
    times = [process.cpu_times() for process in (own, *own.children())]
    kernel = sum(one.system + one.children_system for one in times)
    user = sum(one.user + one.children_user for one in times)
    workers = sum(one.user + one.system for one in times[1:])
    return {"seconds": time.perf_counter(), "cpu_s": user + kernel, "kernel_s": kernel, "worker_s": workers}


def watch(module):
    trainer_class, started = module.Trainer, {}
    loop, fetch = trainer_class._inner_training_loop, trainer_class.get_batch_samples

    def timed_loop(trainer, *args, **kwargs):
        make_loader = trainer.get_train_dataloader

        def timed_loader():
            trainer.get_train_dataloader = make_loader
            started.update(clocks())
            return make_loader()

        trainer.get_train_dataloader = timed_loader
        return loop(trainer, *args, **kwargs)

    def timed_fetch(*args, **kwargs):
        batches, _ = fetch(*args, **kwargs)
        found = {name: now - started[name] for name, now in clocks().items()}
        found["frames"] = 2 * int(batches[0]["video_grid_thw"][0, 0])  # a patch is two frames deep
        videos = [batch["pixel_values_videos"] for batch in batches]
        size = sum(getattr(pixels, "held_bytes", None) or pixels.nbytes for pixels in videos)
        before = time.perf_counter()
        shapes = [list((pixels.floats() if hasattr(pixels, "floats") else pixels).shape) for pixels in videos]
        found.update(bytes=size, floats_s=time.perf_counter() - before, shapes=shapes)
        Path(os.environ["STEP_RESULT"]).write_text(json.dumps(found))
        raise SystemExit

    trainer_class._inner_training_loop, trainer_class.get_batch_samples = timed_loop, timed_fetch


trainfeed_hook.when_imported("transformers.trainer", watch)
