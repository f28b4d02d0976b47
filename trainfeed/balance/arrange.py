"""Arranges the samples of one step among its ranks and micro-batches, so that no rank waits long for another."""

import heapq
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainfeed.schedule.layout import Grid

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class BalanceRules:
    """Says what may move within a step without changing its gradient, and what a micro-batch costs."""

    moves: Literal["samples", "batches", "nothing"]
    why: str  # completes "because ..."
    crosses_ranks: bool = True
    lockstep: bool = False  # the ranks wait for each other in every micro-batch, and not once a step
    pads: bool = True  # a batch is as long as its longest sample; otherwise its samples are joined
    term: Literal["mean", "model"] | None = None  # a batch adds just its mean, or whatever the model's own loss gives


def batch_tokens(lengths: Grid, rules: BalanceRules) -> Numbers:
    """Return each batch's tokens, with padding. The last axis of `lengths` is a batch, with 0 in an empty slot."""
    tokens: Numbers = lengths.max(axis=-1) * np.count_nonzero(lengths, axis=-1) if rules.pads else lengths.sum(axis=-1)
    return tokens


def cost(lengths: Grid, rules: BalanceRules) -> tuple[int, int]:
    """Return the tokens that decide how long a step takes (its critical path), and the tokens of all ranks together."""
    tokens = batch_tokens(lengths, rules)
    waited_for = tokens.max(axis=1).sum() if rules.lockstep else tokens.sum(axis=0).max()
    return int(waited_for), int(tokens.sum())


def arrange(lengths: Grid, rules: BalanceRules, media: Grid | None = None) -> Grid:
    """Return, for each slot, the flat index of the slot whose sample it takes. A step changes only if it gains.

    The batches keep their sizes, so a step has as many fillers as before. If the samples differ in their kinds of
    media, `media` has a bit for each kind that a slot holds. Ranks that call a model's towers unequally often can
    hang, so batches of different kinds share a micro-batch only if the original step shows that they may.
    """
    given = np.arange(lengths.size).reshape(lengths.shape)
    if rules.moves == "nothing":
        return given
    flat = lengths.ravel()
    slots = _arranged(given, flat, rules, [flat > 0])
    if media is not None and _has_a_new_mix(media, slots) and rules.moves == "samples":
        slots = _arranged(given, flat, rules, [(flat > 0) & (media.ravel() == kind) for kind in np.unique(media)])
    if media is not None and _has_a_new_mix(media, slots):
        return given
    return slots if cost(flat[slots], rules) < cost(lengths, rules) else given


def _has_a_new_mix(media: Grid, slots: Grid) -> bool:
    def mixes(by_slot: Grid) -> set[frozenset[int]]:
        return set(map(frozenset, np.bitwise_or.reduce(by_slot, axis=-1).tolist()))

    # Two kinds of batch that each keep in step with a third keep in step with each other.
    alike: list[frozenset[int]] = []
    for mix in mixes(media):
        joined = mix.union(*(kinds for kinds in alike if kinds & mix))
        alike = [joined, *(kinds for kinds in alike if not kinds & mix)]
    return not all(any(mix <= kinds for kinds in alike) for mix in mixes(media.ravel()[slots]))


def _arranged(given: Grid, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Grid:
    """Return a new arrangement, in which a sample changes batches only with other samples of its group."""
    shares = [given] if rules.crosses_ranks else np.split(given, given.shape[1], axis=1)
    slots = np.concatenate([_heaviest_first(share, lengths, rules, groups) for share in shares], axis=1)
    # Loader workers take turns, so the heaviest micro-batch must not always be first. The shuffle decides its position.
    return slots[np.argsort(slots[:, 0, 0])]


def _heaviest_first(slots: Grid, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Grid:
    micro_batches, ranks, batch_size = slots.shape
    batches = slots.reshape(-1, batch_size)
    if rules.moves == "samples" and batch_size > 1:
        batches = _regrouped(batches, lengths, rules, groups)
    tokens = batch_tokens(lengths[batches], rules)
    descending = np.argsort(-tokens, kind="stable")
    if rules.lockstep or ranks == 1:
        by_micro_batch = descending.reshape(micro_batches, ranks)
        by_micro_batch[1::2] = by_micro_batch[1::2, ::-1]  # so that the ranks' loaders have about the same to do
    else:
        rank_of = _even_shares(tokens[descending], [micro_batches] * ranks)
        by_micro_batch = descending[np.argsort(rank_of, kind="stable")].reshape(ranks, micro_batches).T
    return batches[by_micro_batch]


def _regrouped(batches: Numbers, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Numbers:
    """Give padded batches samples of similar length, and unpadded ones equal sums. Short batches get the longest."""
    batches = batches[np.argsort(np.count_nonzero(lengths[batches], axis=1), kind="stable")]
    for group in groups:
        is_own = group[batches]
        samples = batches[is_own]
        samples = samples[np.argsort(-lengths[samples], kind="stable")]
        if not rules.pads:
            samples = samples[np.argsort(_even_shares(lengths[samples], is_own.sum(axis=1).tolist()), kind="stable")]
        batches[is_own] = samples
    return batches


def _even_shares(descending: Numbers, room: list[int]) -> list[int]:
    """Return the share that each weight joins, which is the lightest one so far that has room."""
    lightest = [(0, share, slots) for share, slots in enumerate(room) if slots]
    chosen = []
    for weight in descending.tolist():
        total, share, slots = lightest[0]
        chosen.append(share)
        if slots > 1:
            heapq.heapreplace(lightest, (total + weight, share, slots - 1))
        else:
            heapq.heappop(lightest)
    return chosen
