"""Computes attention over a shared sequence, so that each token sees only the earlier tokens of its own sequences.

Every call goes to the run's own kernel. A first segment is plain causal attention. A later one attends to the keys of
its parents and to its own, exactly as new tokens attend to a key-value cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trainfeed.prefix.shared_batch import SharedBatch
from trainfeed.runtime.patching import Original

KEY = "trainfeed_attention"  # the argument that carries a `SharedAttention` to each layer, and into its recomputation
# Short segments go into one call, which saves copies of their parents' keys, but wastes work on each other's.
_JOINED_TOKENS, _JOINED_PART = 256, 0.25


@dataclass
class _Call:
    """One call of the kernel: the segments that ask, and the segments that they may see."""

    queries: list[int]
    keys: list[int]
    masks: dict[tuple[torch.device, torch.dtype], torch.Tensor] = field(default_factory=dict)


class SharedAttention:
    """The attention of one shared batch, for all layers."""

    def __init__(self, batch: SharedBatch, implementation: str) -> None:
        self.batch = batch
        self._is_flash, self._is_eager = is_flash(implementation), implementation == "eager"
        self._calls = list(self._plan_calls())

    def _plan_calls(self) -> Iterator[_Call]:
        segments, groups, room = self.batch.segments, list[list[int]](), 0.0
        for number, segment in enumerate(segments):
            if segment.parents and len(segment) <= room:
                groups[-1].append(number)
                room -= len(segment)
            else:
                groups.append([number])
                can_join = segment.parents and not self._is_flash  # flash attention takes no mask
                room = max(_JOINED_TOKENS, _JOINED_PART * segment.start) - len(segment) if can_join else 0
        for group in groups:
            yield _Call(group, sorted({*group, *(parent for number in group for parent in segments[number].parents)}))

    def __call__(
        self, kernel: Original, module: torch.nn.Module, *states: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Return the attention's output. `states` are the queries, keys and values, as (1, heads, tokens, size)."""
        queries, keys, values = (one.split([len(segment) for segment in self.batch.segments], dim=2) for one in states)
        outputs = []
        for call in self._calls:
            asked = _joined(queries, call.queries), _joined(keys, call.keys), _joined(values, call.keys)
            outputs.append(kernel(module, *asked, self._mask(call, states[0]), **options)[0])
        return torch.cat(outputs, dim=1)

    def _mask(self, call: _Call, like: torch.Tensor) -> torch.Tensor | None:
        # Without a mask, flash attention aligns the last query with the last key, and SDPA the first with the first.
        if self._is_flash or (len(call.keys) == 1 and not self._is_eager):
            return None
        if (like.device, like.dtype) not in call.masks:
            segments, starts = self.batch.segments, self.batch.starts

            def by_token(numbers: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
                """Return each token's place in the shared sequence, and its segment's place in `numbers`."""
                places = torch.cat([torch.arange(starts[number], starts[number + 1]) for number in numbers])
                owners = torch.repeat_interleave(torch.tensor([len(segments[number]) for number in numbers]))
                return places.to(like.device, non_blocking=True), owners.to(like.device, non_blocking=True)

            sees = [[key == query or key in segments[query].parents for key in call.keys] for query in call.queries]
            (query_places, query_owners), (key_places, key_owners) = by_token(call.queries), by_token(call.keys)
            is_own = torch.tensor(sees).to(like.device, non_blocking=True)[query_owners][:, key_owners]
            is_seen = (is_own & (key_places <= query_places[:, None]))[None, None]
            call.masks[like.device, like.dtype] = as_bias(is_seen, like.dtype) if self._is_eager else is_seen
        return call.masks[like.device, like.dtype]


def is_flash(implementation: str) -> bool:
    """Return whether an `attn_implementation` is a version of flash attention."""
    return "flash" in implementation


def as_bias(is_seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a mask in the form that eager attention adds to its scores."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)


def _joined(parts: tuple[torch.Tensor, ...], numbers: list[int]) -> torch.Tensor:
    return parts[numbers[0]] if len(numbers) == 1 else torch.cat([parts[number] for number in numbers], dim=2)


def attend(kernel: Original, /, module: torch.nn.Module, *args: Any, **options: Any) -> object:
    """Wrap one of transformers' attention functions. A call that is not for a shared batch goes straight through."""
    if (shared := options.pop(KEY, None)) is None:
        return kernel(module, *args, **options)
    for name in ("attention_mask", "position_ids"):  # flash attention would look for packs in the positions
        options.pop(name, None)
    return shared(kernel, module, *args[:3], **options), None
