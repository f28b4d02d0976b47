"""Lets a worker read frames straight into the shared memory in which its batch will travel.

Otherwise they are read into new pages and copied into other new pages, and new pages cost more than a cached read.
The memory is a file without a name, so it is freed when its last user ends in any way, and takes no room in /dev/shm.
"""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import torch

from trainfeed.reading.cache.frame_cache import gather_private
from trainfeed.runtime import machine
from trainfeed.runtime.batch_transfer import memory_file
from trainfeed.video.convert import Pixels


def is_available() -> bool:
    """Return whether this process is a loader worker that can create memory files, as on Linux."""
    return hasattr(os, "memfd_create") and machine.loader_workers() > 0


def allocate(size: int) -> Pixels:
    """Return an array of `size` bytes in shared memory, or in private memory if that fails."""
    try:
        with memory_file() as file:
            file.truncate(size)
            return _mapped(file, size)
    except OSError:  # such as a limit on files or their size, which is no fault of this row
        return np.empty(size, np.uint8)


def gather(pieces: Iterable[memoryview], size: int) -> memoryview:
    """Join the pieces in shared memory, or in private memory if no memory file can be made."""
    try:
        file = memory_file()
    except OSError:
        return gather_private(pieces, size)
    with file:
        file.writelines(pieces)  # not assigned: the kernel then neither clears the pages nor takes a fault for each
        file.flush()
        return _mapped(file, size).data


def _mapped(file: BinaryIO, size: int) -> Pixels:
    try:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # as torch receives a worker's tensor
    except RuntimeError as error:  # torch raises this when a system call fails
        raise OSError(str(error)) from error
    buffer: Pixels = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return buffer


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """Return a tensor like `torch.from_numpy`, but on our shared storage, which torch can send without a copy."""
    owner: object = pixels
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, torch.Tensor) and pixels.flags.c_contiguous and owner.numel() == pixels.size:
        return owner.view(pixels.shape)
    return torch.from_numpy(pixels)
