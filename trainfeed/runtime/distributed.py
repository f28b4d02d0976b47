"""Identifies this process among the ranks, and communicates between them. With one process, this costs nothing."""

import functools
import operator
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn, TypeVar

from trainfeed.errors import TrainfeedError

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

T = TypeVar("T")
_CONNECT_S = 10.0


def own_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@dataclass(frozen=True)
class World:
    """This process's rank, and the collectives between ranks.

    All ranks must call each method, in the same order. The exceptions are `of_launcher` and `without_group`.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks on this machine
    # A gloo group of our own, so that our collectives never wait for the device. None until the ranks have joined.
    group: "torch.distributed.ProcessGroup | None" = field(default=None, compare=False, repr=False)
    no_gloo: str | None = None  # why gloo failed, if the default group is used instead
    ranks_on_own_cores: int | None = None  # ranks that may run on any of this rank's cores. None until they have joined

    @classmethod
    def of_launcher(cls) -> "World":
        """Return the rank and size from torchrun's variables. It needs no torch, and the result cannot communicate."""

        def number(name: str, least: int) -> int:
            return max(int(os.environ.get(name) or least), least)

        return cls(number("RANK", 0), number("WORLD_SIZE", 1), number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1))

    @classmethod
    def join(cls, timeout_s: float) -> "World":
        """Join the ranks of torch's default process group. As there, a rank waits `timeout_s` for the others."""
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return cls(local_size=cls.of_launcher().local_size)
        default = cls(dist.get_rank(), dist.get_world_size(), group=dist.group.WORLD)
        # The ranks may arrive minutes apart. Once they have met here, gloo needs only a short time to connect.
        world = default._with_neighbors()
        if problem := default._try_gloo(min(_CONNECT_S + default.size / 10, timeout_s / 10)):
            return replace(world, no_gloo=problem)
        return replace(world, group=dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s)))

    def _with_neighbors(self) -> "World":
        """Return a copy that knows which ranks share this rank's machine and cores."""
        host, cores = (socket.gethostname(), os.environ.get("GROUP_RANK")), own_cores()
        places = self.all_gather_list([(host, cores)])
        local = [rank for rank, (other_host, _) in enumerate(places) if other_host == host]
        world = replace(self, ranks_on_own_cores=sum(not cores.isdisjoint(places[rank][1]) for rank in local))
        if "LOCAL_WORLD_SIZE" in os.environ:
            launcher = self.of_launcher()
            return replace(world, local_rank=launcher.local_rank, local_size=launcher.local_size)
        return replace(world, local_rank=local.index(self.rank), local_size=len(local))  # as under Ray or srun

    def _try_gloo(self, timeout_s: float) -> str | None:
        """Return why some rank cannot connect over gloo, or None. All ranks get the same answer.

        gloo picks its interface by the host's name, which may not reach the others. Only one side of such a pair gets
        an error. The other waits for five times the timeout, which a group also keeps for all its later work.
        """
        import torch.distributed as dist

        trial, problems, started = replace(self, group=None), [], time.monotonic()
        try:
            trial = replace(self, group=dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s)))
            trial.all_gather_floats([0])  # it may connect only when it is first used
        except RuntimeError as error:
            problems = [(time.monotonic() - started, f"rank {self.rank}: {error}")]
        problems = self.all_gather_list(problems)
        trial.leave()
        return min(problems)[1] if problems else None  # the first error is the cause, and the others are timeouts

    def leave(self) -> None:
        """Destroy our gloo group, if there is one."""
        if self.group is not None and not self.no_gloo:
            import torch.distributed as dist

            if dist.is_initialized() and self.group in dist.distributed_c10d._world.pg_map:
                dist.destroy_process_group(self.group)

    def without_group(self) -> "World":
        """Return a copy for a worker process, which must not communicate with the ranks."""
        return replace(self, group=None, no_gloo=None)

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather_floats(self, own: Sequence[float]) -> list[list[float]]:
        """Gather numbers from all ranks. Return one list for each number, with its value on every rank."""
        if self.size == 1:
            return [[value] for value in own]
        if self.no_gloo:  # the default group may take no tensor from the host
            return [list(column) for column in zip(*self.all_gather_list([own]), strict=True)]
        import torch

        sent = torch.tensor(own, dtype=torch.float64, device="cpu")
        received = sent.new_empty(self.size, len(own))
        torch.distributed.all_gather(list(received), sent, group=self._joined_group())
        columns: list[list[float]] = received.T.tolist()
        return columns

    def all_reduce_sum(self, own: "NDArray[np.int32]") -> "NDArray[np.int32]":
        """Return the element-wise sum of an array over all ranks."""
        if self.no_gloo:
            return functools.reduce(operator.add, self.all_gather_list([own]))
        total = own.copy()
        if self.size > 1:
            import torch

            torch.distributed.all_reduce(torch.from_numpy(total), group=self._joined_group())
        return total

    def all_gather_list(self, own: list[T]) -> list[T]:
        """Return the items of all ranks, in rank order, on every rank."""
        if self.size == 1:
            return own
        import torch.distributed as dist

        parts: list[list[T]] = [[] for _ in range(self.size)]
        dist.all_gather_object(parts, own, group=self._joined_group())
        return [item for part in parts for item in part]

    def gather_list_on_rank0(self, own: list[T]) -> list[T]:
        """Return the items of all ranks on rank 0, and an empty list on the others."""
        if self.size == 1 or self.no_gloo:  # not every backend has gather
            everything = self.all_gather_list(own)
            return everything if self.is_rank0 else []
        import torch.distributed as dist

        parts: list[list[T]] = [[] for _ in range(self.size)]
        dist.gather_object(own, parts if self.is_rank0 else None, group=self._joined_group())
        return [item for part in parts for item in part]

    def broadcast_from_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank returns its result, or raises its error."""
        if self.size == 1:
            return work()
        import torch.distributed as dist

        box: list[tuple[T | None, Exception | None]] = [_attempt(work) if self.is_rank0 else (None, None)]
        own_error = box[0][1]
        box[0] = box[0][0], _picklable(own_error, self.rank)
        dist.broadcast_object_list(box, group=self._joined_group())
        result, error = box[0]
        if error is not None:
            raise own_error or error
        return result  # type: ignore[return-value]

    def run_and_share_errors(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it fails on any of them, raise on all."""
        if self.size == 1:
            return work()
        result, own_error = _attempt(work)
        errors = [error for error in self.all_gather_list([_picklable(own_error, self.rank)]) if error is not None]
        if errors:
            raise own_error or errors[0]
        return result  # type: ignore[return-value]

    def raise_on_all(self, error: Exception | None) -> NoReturn:
        """Raise this rank's error, or else the first of another rank. All ranks call this when any rank has one."""
        first, *_ = self.all_gather_list([error] if error else [])
        raise error or first

    def _joined_group(self) -> "torch.distributed.ProcessGroup":
        assert self.group is not None, "the ranks have not joined"
        return self.group


def _attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _picklable(error: Exception | None, rank: int) -> Exception | None:
    """Return an error that can be sent to other ranks. Ours can be pickled, but those of other libraries may not."""
    if error is None or isinstance(error, TrainfeedError):
        return error
    return TrainfeedError(f"Rank {rank} failed: {error!r}")
