"""ms-swift's datasets and samplers, as the core needs to see them."""

import copy
from collections.abc import Sequence
from typing import Any

from swift_ext.encoding import note_of
from swift_ext.homes import home
from trainfeed import ranks
from trainfeed.host import Host, LossKind
from trainfeed.schedule.dealer import Dealing
from trainfeed.schedule.layout import Layout
from trainfeed.schedule.notes import Note
from trainfeed.schedule.rows import Rows


class SwiftRows(Rows):
    """Encodes each row itself: the lazy dataset would hand over another row in place of one that fails."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.packed = hasattr(dataset, "packed_idx")
        self._rows = dataset.dataset if self.packed else dataset
        self._is_lazy = isinstance(self._rows, home("dataset_utils").LazyLLMDataset)

    @property
    def base(self) -> Any:
        return self._rows.dataset if self._is_lazy else self._rows

    def members(self, index: int) -> Sequence[int]:
        return self.dataset.packed_idx[index] if self.packed else (index,)

    def fetch(self, position: int) -> Any:
        row = self.base[position]
        return self._rows.encode_func(row, return_length=True) if self._is_lazy else row

    def excuse(self, row: int | None, error: Exception) -> Note | None:
        return note_of(row, "skipped", error) if self._is_lazy and not self._rows.strict else None


class SwiftHost(Host):
    def rows(self, dataset: Any) -> Rows:
        return SwiftRows(dataset)

    def loss_kind_of(self, trainer: Any) -> LossKind:
        if self.options.get("rlhf_type") == "grpo":
            return "groups"
        return (
            "tokens"
            if self.options.get("task_type") == "causal_lm" and not self.options.get("rlhf_type")
            else "samples"
        )

    def dealing(self, loader: Any) -> Dealing | None:
        shard = home("shard")
        if not isinstance(loader, shard.DataLoaderShard):
            return super().dealing(loader)
        if type(loader.batch_sampler) is shard.BatchSamplerShard:
            return shard_dealing(loader.batch_sampler, len(loader.dataset))
        if type(loader.sampler).__name__ == "SequenceParallelSampler":
            return _sequence_parallel_dealing(loader.sampler, loader.batch_size, loader.drop_last)
        return None


def shard_dealing(sampler: Any, size: int) -> Dealing:
    def order() -> list[int]:
        whole = copy.copy(sampler)
        whole.tp_size, whole.drop_last = ranks.world(), False  # so that it sees one rank
        whole.total_samples, whole.batch_size = (
            n * sampler.world_size for n in (sampler.total_samples, sampler.batch_size)
        )
        indices = [index for batch in whole for index in batch]
        # It leaves out the last rows before it shuffles. With them at the end, the others keep stock's order.
        return indices + list(range(len(indices), size))

    return Dealing(
        Layout(size, sampler.world_size, sampler.batch_size, sampler.drop_last, True), sampler.rank, sampler, order
    )


def _sequence_parallel_dealing(sampler: Any, batch_size: int, drop_last: bool) -> Dealing:
    size = len(sampler.dataset)

    def order() -> list[int]:
        whole = copy.copy(sampler)
        whole.rank, whole.world_size, whole.total_size = 0, 1, size
        return list(whole)

    return Dealing(Layout(size, sampler.world_size, batch_size, drop_last, True), sampler.rank, sampler, order)
