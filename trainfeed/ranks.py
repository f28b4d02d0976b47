"""The few collectives that trainfeed needs. With one process they cost nothing."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

T = TypeVar("T")


def world() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return int(dist.get_rank()) if world() > 1 else 0


def numbers(own: Sequence[float], device: Any) -> list[list[float]]:
    """Each number's value on every rank: one list per number."""
    if world() == 1:
        return [[value] for value in own]
    # Integers, because not every accelerator has float64, and float32 cannot count tokens.
    sent = torch.tensor([round(value * 1e6) for value in own], device=_place(device))
    received = sent.new_empty(world(), len(own))
    dist.all_gather(list(received), sent)
    return [[value / 1e6 for value in column] for column in received.T.tolist()]


def summed(own: NDArray[np.int32], device: Any) -> NDArray[np.int32]:
    if world() == 1:
        return own
    total = torch.from_numpy(own).to(_place(device), copy=True)
    dist.all_reduce(total)
    return np.asarray(total.cpu())


def _place(device: Any) -> Any:
    return "cpu" if dist.get_backend() == "gloo" else device


def joined(own: list[T]) -> list[T]:
    """Every rank's items, on every rank."""
    if world() == 1:
        return own
    parts: list[Any] = [None] * world()
    dist.all_gather_object(parts, own)
    return [item for part in parts for item in part]


def joined_on_first(own: list[T]) -> list[T]:
    """Every rank's items on rank 0, and none elsewhere."""
    if world() == 1:
        return own
    if dist.get_backend() not in ("gloo", "nccl"):  # other backends may lack gather
        return joined(own)[: None if rank() == 0 else 0]
    parts: list[Any] = [[] for _ in range(world())]
    dist.gather_object(own, parts if rank() == 0 else None)
    return [item for part in parts for item in part]


def from_first(own: T) -> T:
    box = [own]
    if world() > 1:
        dist.broadcast_object_list(box)
    return box[0]
