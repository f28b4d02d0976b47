"""Sends a loader worker's tensors to the main process without using /dev/shm, and without holding files open.

torch puts each tensor in /dev/shm, which is 64 MB in Docker, and keeps a file open for as long as the tensor lives.
When either runs out, the worker's queue drops the batch and the run hangs. Here a tensor travels in a memory file that
has no name, which the main process maps and closes. If no such file can be made, the bytes go through the queue's pipe.
"""

import os
import resource
import tempfile
from collections.abc import Callable
from multiprocessing.queues import Queue
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import TYPE_CHECKING, Any, BinaryIO

from trainfeed.runtime import machine
from trainfeed.runtime.patching import Original, Patches

if TYPE_CHECKING:
    import torch

SPARE_FILES = 64  # left for reading videos, logs and checkpoints


def install(patches: Patches) -> None:
    """Patch how workers pickle tensors, and how their queues handle a batch that cannot be pickled."""
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    patches.when_imported("torch", lambda torch: patches.register(reducers, torch.Tensor, _reduce))
    patches.wrap(Queue, "_start_thread", _report_dropped_batches)  # torch gives no other way to a worker's queue


def memory_file() -> BinaryIO:
    """Return an empty in-memory file that is freed with its last user. Raise OSError if few more files can be open."""
    if _few_files_are_left():
        raise OSError("too few open files are left")
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("trainfeed"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm")  # some builds of Python lack memfd_create


def _few_files_are_left() -> bool:
    """Return whether this process is close to its limit of open files.

    A new file gets the lowest free descriptor, so all lower ones are in use. Two files are needed to check: a memory
    file is closed at once and its descriptor is free again, but its duplicate stays open.
    """
    with open(os.devnull, "rb"), open(os.devnull, "rb") as second:
        return second.fileno() + SPARE_FILES > resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _reduce(tensor: "torch.Tensor") -> tuple[Callable[..., object], tuple[object, ...]]:
    import torch

    is_special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    if not machine.loader_workers() or is_special or not tensor.is_cpu or not tensor.numel():
        return torch.multiprocessing.reductions.reduce_tensor(tensor)
    if tensor.untyped_storage().nbytes() > tensor.nbytes:  # a view, perhaps of a whole dataset
        tensor = tensor.clone()
    storage = tensor.untyped_storage()
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    try:
        with memory_file() as file:
            if not storage.is_shared():  # frames that were read straight into shared memory need no copy
                file.write(data.data)
                file.flush()
            handle = DupFd(storage._get_shared_fd() if storage.is_shared() else file.fileno())
        return _from_file, (handle, data.size, *layout)
    except (OSError, RuntimeError, ValueError):  # torch raises RuntimeError when a system call fails
        return _from_bytes, (data, *layout)


def _from_file(handle: Any, size: int, *layout: Any) -> "torch.Tensor":
    import torch

    with open(handle.detach(), "rb") as file:
        # Unlike Python's mmap, this keeps no file open.
        mapped = torch.from_file(f"/proc/self/fd/{file.fileno()}", True, size, dtype=torch.uint8, device="cpu")
    return _from_bytes(mapped.numpy(), *layout)  # through NumPy, or torch would try to pass the closed file on


def _from_bytes(data: object, dtype: "torch.dtype", *layout: Any) -> "torch.Tensor":
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").set_(torch.from_numpy(data).untyped_storage(), *layout)


def _report_dropped_batches(original: Original, queue: "Queue[object]") -> None:
    """Make a worker's queue send an error in place of a batch that cannot be pickled, so that the run does not hang."""

    def send_error(error: Exception, item: Any) -> None:
        from torch._utils import ExceptionWrapper

        if isinstance(item, tuple) and not isinstance(item[1], ExceptionWrapper):
            where = "while a loader worker sent a batch. Set dataloader_num_workers: 0 to build batches without workers"
            queue.put((item[0], ExceptionWrapper(where=where)))
        else:
            Queue._on_queue_feeder_error(error, item)  # type: ignore[attr-defined]

    if machine.loader_workers():
        queue._on_queue_feeder_error = send_error  # type: ignore[attr-defined]
    original(queue)
