"""Lets a worker read frames straight into the shared memory in which its batch will travel.

Otherwise they are read into new pages and copied into other new pages, and new pages cost more than a cached read.
"""

import numpy as np
import torch

from trainfeed.runtime import machine
from trainfeed.video.convert import Pixels

_RESERVE = 2 << 30  # bytes left to the loader's queue, which the frames that are kept for sharing must not crowd out


def allocate(size: int) -> Pixels:
    """`size` bytes, which are not cleared."""
    if not machine.loader_workers() or machine.free_shared_memory() < size + _RESERVE:
        return np.empty(size, np.uint8)
    try:
        storage = torch.UntypedStorage._new_shared(size)  # as torch's own collator does in a worker
    except RuntimeError:  # others have filled it meanwhile, which is no fault of this row
        return np.empty(size, np.uint8)
    buffer: Pixels = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
    return buffer


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """As `torch.from_numpy`, but on the storage from `allocate`, since torch sends no other without a copy."""
    owner: object = pixels
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, torch.Tensor) and pixels.flags.c_contiguous and owner.numel() == pixels.size:
        return owner.view(pixels.shape)
    return torch.from_numpy(pixels)
