"""Keeps fillers out of the advantages and the loss of ms-swift's GRPO and GKD.

The model generates for a filler as for any other row, because the ranks must hold equal numbers of generations.
"""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from trainfeed.loader.framework import Timed
from trainfeed.loader.loaders import FILLER, GenerationLoader
from trainfeed.reading import recording
from trainfeed.runtime.patching import Original, Patches, replaced
from trainfeed.runtime.session import Session

_Trainer = Any  # ms-swift's GRPOTrainer or GKDTrainer
_Sample = Any  # a dict in version 3, and an OnPolicySample in version 4
# With these, a generation can end up in another batch than its row came in.
_REORDERING = ("dynamic_sample", "async_generate", "multi_turn_scheduler", "enable_server_multi_turn")


class _ScaledBatch(dict[str, Any]):
    """A batch of a round that has fillers. `scale` keeps them from diluting the loss."""

    scale = 1.0


def follow_loader(trainer: _Trainer, loader: GenerationLoader, timed: Timed, patches: Patches) -> None:
    """For one training loop, make the trainer use only rows that our loader has read."""
    loader.keeps_order = not any(getattr(trainer, name, None) for name in _REORDERING)
    # The loader has encoded each row already. This would do it again for each generation, and swap rows silently.
    patches.replace(trainer, "resample_encode_failed_inputs", lambda rows, **_: rows)
    if hasattr(trainer, "dynamic_resample_iterator"):
        patches.replace(trainer, "dynamic_resample_iterator", _resampled_rows(trainer, loader, timed))


def _resampled_rows(trainer: _Trainer, loader: GenerationLoader, timed: Timed) -> Iterator[object]:
    """Yield the rows of `dynamic_sample` in stock's order. A bad row is a filler here; the main loader reports it."""
    assert loader.make_spare
    with replaced(trainer.args, "seed", trainer.args.seed + 1):
        spare = loader.make_spare()
    assert isinstance(spare, GenerationLoader)
    spare.slots.world = loader.slots.world
    spare.groups = dataclasses.replace(spare.groups, passes=1, iterations=1)  # generate for each draw
    batches = itertools.chain.from_iterable(map(spare.items, itertools.repeat(0)))
    while True:
        with timed("reading"):
            rows, metadata = next(batches)
        loader.other_reads += metadata.reads
        yield rows


def prefetch(original: Original, trainer: _Trainer, loader: Any, /) -> object:
    """Let `async_generate` read a batch ahead. Without a spare loader, that would count as evaluation's first."""
    is_counted = hasattr(loader, "make_spare") and loader.make_spare is None
    return original(trainer, (rows for rows, _ in loader.items(0)) if is_counted else loader)


def prepare_batches(original: Original, /, *args: object, **kwargs: object) -> object:
    """Keep a round's pixels in uint8. A group's generations then hold one copy of their video, and move it once."""
    with recording.record(light=Session.current().settings.light_batches):
        return original(*args, **kwargs)


def _is_real(sample: _Sample) -> bool:
    return not (sample if isinstance(sample, dict) else sample.extra).get(FILLER)


def rewards_in_order(trainer: _Trainer) -> bool:
    """Return whether a round's first rewards are for the rows that the loader gave. `dynamic_sample` comes later."""
    return not any(getattr(trainer, name, None) for name in _REORDERING if name != "dynamic_sample")


def generated_tokens(sample: _Sample) -> int:
    """Return the length of a generation. Its tokens are one list, or one for each turn."""
    ids = (sample if isinstance(sample, dict) else vars(sample)).get("response_token_ids") or []
    return sum(len(part) if isinstance(part, list) else 1 for part in ids)


def _real_on_all_ranks(samples: list[_Sample]) -> list[bool]:
    return Session.current().world.all_gather_list([_is_real(sample) for sample in samples])


def compute_std(original: Original, trainer: _Trainer, samples: list[_Sample], rewards: torch.Tensor, /) -> object:
    """Give fillers a deviation of 0. `dynamic_sample` replaces groups whose rewards do not vary, so fillers too."""
    return original(trainer, samples, rewards) * rewards.new_tensor(_real_on_all_ranks(samples))


def compute_advantages(original: Original, trainer: _Trainer, samples: list[_Sample], rewards: Any, *rest: Any) -> Any:
    """Compute the advantages and the reward metrics from real groups alone: some estimators read the whole round."""
    is_real = _real_on_all_ranks(samples)
    if all(is_real):
        return original(trainer, samples, rewards, *rest)
    chosen, advantages = rewards.new_tensor(is_real).bool(), rewards.new_zeros(len(is_real))
    if any(is_real):
        with Patches() as patches:
            module = sys.modules[original.__module__]
            # ms-swift gathers each generation's KL and ids by itself.
            patches.wrap(module, "gather", lambda gather, own: gather(own)[chosen])
            patches.wrap(module, "gather_object", lambda gather, own: list(itertools.compress(gather(own), is_real)))
            patches.register(trainer._logs, "rewards", collections.defaultdict(list))
            advantages[chosen] = original(trainer, samples, rewards[chosen], *rest)
    for name, column in zip(trainer.reward_func_names, rewards.T.tolist(), strict=False):
        trainer._logs["rewards"][name].extend(column)  # the table of completions needs one for each line
    return advantages


def generate_and_score(original: Original, trainer: _Trainer, rows: list[_Sample], /) -> object:
    """Generate and score a round. Then mask its fillers, and give each batch the scale that makes up for them."""
    is_grpo, chunks = hasattr(trainer, "reward_funcs"), list[list[bool]]()

    def split(split_by_mini_batches: Original, samples: list[_Sample]) -> list[list[_Sample]]:
        batches: list[list[_Sample]] = split_by_mini_batches(samples)
        chunks[:] = [list(map(_is_real, batch)) for batch in batches]
        # GRPO gathers values by generation, so only GKD's batches may be short.
        return batches if is_grpo else [list(filter(_is_real, batch)) or batch for batch in batches]

    with Patches() as patches:
        patches.wrap(trainer, "split_by_mini_batches", split)
        batches = original(trainer, rows)
    all_chunks = Session.current().world.all_gather_list(chunks)
    if all(map(all, all_chunks)):
        return batches
    batches = [_ScaledBatch(batch) for batch in batches]
    if not is_grpo or trainer.loss_type == "bnpo":  # a mean over each batch's tokens, and then over batches
        counted = list(map(any, all_chunks))
    elif trainer.loss_type in ("dapo", "cispo", "fipo"):  # these divide by `num_items_in_batch`
        counted = [True]
    else:
        counted = [is_real for chunk in all_chunks for is_real in chunk]
    for batch, chunk in zip(batches, chunks, strict=True):
        batch.scale = len(counted) / sum(counted) if any(chunk) else 0.0
    if is_grpo:
        _mask_fillers([vars(batch["grpo_batch"]) if "grpo_batch" in batch else batch for batch in batches], chunks)
    return batches


def _mask_fillers(batches: list[dict[str, Any]], chunks: list[list[bool]]) -> None:
    for batch, is_real in zip(batches, chunks, strict=True):
        batch["completion_mask"] = batch["completion_mask"] & batch["completion_mask"].new_tensor(is_real)[:, None]
    tokens = sum(Session.current().world.all_gather_list([int(batch["completion_mask"].sum()) for batch in batches]))
    for batch in batches:
        batch["num_items_in_batch"] = torch.full_like(batch["num_items_in_batch"], max(tokens, 1))


def compute_loss(original: Original, trainer: _Trainer, model: object, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the loss, scaled to make up for the round's fillers."""
    batch = inputs[0] if isinstance(inputs, list) else inputs  # GRPO's evaluation gives a list of one
    loss = original(trainer, model, inputs, *args, **kwargs)
    return loss * batch.scale if isinstance(batch, _ScaledBatch) else loss
