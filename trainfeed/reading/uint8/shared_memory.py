"""Lets a worker read frames straight into the shared memory in which its batch will travel.

Otherwise they are read into new pages and copied into other new pages, and new pages cost more than a cached read.
The memory is a file without a name, so it ends with its last user, however that ends, and takes no room in /dev/shm.
"""

import os
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import torch

from trainfeed.reading.cache.frame_cache import gather_here
from trainfeed.runtime import machine
from trainfeed.runtime.batch_transfer import memory_file
from trainfeed.video.convert import Pixels


def is_of_use() -> bool:
    """In a loader's worker, on Linux."""
    return hasattr(os, "memfd_create") and machine.loader_workers() > 0


def allocate(size: int) -> Pixels:
    try:
        with memory_file() as file:
            file.truncate(size)
            return _mapped(file, size)
    except OSError:  # such as a limit on files or their size, which is no fault of this row
        return np.empty(size, np.uint8)


def gather(pieces: Iterable[memoryview], size: int) -> memoryview:
    try:
        file = memory_file()
    except OSError:
        return gather_here(pieces, size)
    with file:
        file.writelines(pieces)  # not assigned: the kernel then neither clears the pages nor takes a fault for each
        file.flush()
        return _mapped(file, size).data


def _mapped(file: BinaryIO, size: int) -> Pixels:
    try:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # as torch takes in a worker's tensor
    except RuntimeError as error:  # torch's word for a system call that failed
        raise OSError(str(error)) from error
    buffer: Pixels = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return buffer


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """As `torch.from_numpy`, but on the storage that was made here, since torch sends no other without a copy."""
    owner: object = pixels
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, torch.Tensor) and pixels.flags.c_contiguous and owner.numel() == pixels.size:
        return owner.view(pixels.shape)
    return torch.from_numpy(pixels)
