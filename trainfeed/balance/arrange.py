"""Arranges one step's samples among its ranks and passes, so that no rank waits long for another. Pure arithmetic."""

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
    """What may move within a step and leave its gradient as it is, and what a pass costs."""

    moves: Literal["samples", "batches", "nothing"]
    why: str  # completes "because ..."
    crosses_ranks: bool = True
    lockstep: bool = False  # the ranks wait for each other in every pass, and not once a step
    pads: bool = True  # a batch is as long as its longest sample; otherwise its samples are joined


def batch_tokens(lengths: Grid, rules: BalanceRules) -> Numbers:
    """Padding included. The last axis of `lengths` runs through a batch, with 0 in an empty place."""
    tokens: Numbers = lengths.max(axis=-1) * np.count_nonzero(lengths, axis=-1) if rules.pads else lengths.sum(axis=-1)
    return tokens


def cost(lengths: Grid, rules: BalanceRules) -> tuple[int, int]:
    """The tokens that a step waits for, one after another; and those that all its ranks compute."""
    tokens = batch_tokens(lengths, rules)
    waited_for = tokens.max(axis=1).sum() if rules.lockstep else tokens.sum(axis=0).max()
    return int(waited_for), int(tokens.sum())


def arrange(lengths: Grid, rules: BalanceRules, media: Grid | None = None) -> Grid:
    """For each place, the flat index of the place whose sample it takes. What cannot be bettered stays as it is.

    The batches keep their sizes, so a step has as many fillers as before. `media` has a bit for each kind that a place
    holds, where the samples differ in that. Ranks that call a model's towers unequally often can hang, so batches
    with other kinds share a pass only if the step as it was dealt shows that they may.
    """
    given = np.arange(lengths.size).reshape(lengths.shape)
    if rules.moves == "nothing":
        return given
    flat = lengths.ravel()
    places = _arranged(given, flat, rules, [flat > 0])
    if media is not None and _has_a_new_mix(media, places) and rules.moves == "samples":
        places = _arranged(given, flat, rules, [(flat > 0) & (media.ravel() == kind) for kind in np.unique(media)])
    if media is not None and _has_a_new_mix(media, places):
        return given
    return places if cost(flat[places], rules) < cost(lengths, rules) else given


def _has_a_new_mix(media: Grid, places: Grid) -> bool:
    def mixes(by_place: Grid) -> set[frozenset[int]]:
        return set(map(frozenset, np.bitwise_or.reduce(by_place, axis=-1).tolist()))

    # Two kinds of batch that each keep in step with a third keep in step with each other.
    alike: list[frozenset[int]] = []
    for mix in mixes(media):
        joined = mix.union(*(kinds for kinds in alike if kinds & mix))
        alike = [joined, *(kinds for kinds in alike if not kinds & mix)]
    return not all(any(mix <= kinds for kinds in alike) for mix in mixes(media.ravel()[places]))


def _arranged(given: Grid, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Grid:
    """A sample changes batches only with others of its group."""
    shares = [given] if rules.crosses_ranks else np.split(given, given.shape[1], axis=1)
    places = np.concatenate([_heaviest_first(share, lengths, rules, groups) for share in shares], axis=1)
    # A loader's workers take turns, so the heaviest pass must not always come first. The shuffle says where it goes.
    return places[np.argsort(places[:, 0, 0])]


def _heaviest_first(places: Grid, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Grid:
    passes, ranks, batch_size = places.shape
    batches = places.reshape(-1, batch_size)
    if rules.moves == "samples" and batch_size > 1:
        batches = _regrouped(batches, lengths, rules, groups)
    tokens = batch_tokens(lengths[batches], rules)
    falling = np.argsort(-tokens, kind="stable")
    if rules.lockstep or ranks == 1:
        by_pass = falling.reshape(passes, ranks)
        by_pass[1::2] = by_pass[1::2, ::-1]  # so that the ranks' loaders have about the same to do
    else:
        by_pass = falling[np.argsort(_even_shares(tokens[falling], [passes] * ranks), kind="stable")]
        by_pass = by_pass.reshape(ranks, passes).T
    return batches[by_pass]


def _regrouped(batches: Numbers, lengths: Numbers, rules: BalanceRules, groups: list[Mask]) -> Numbers:
    """Padded batches get samples that are alike, and joined ones equal sums. Short batches get the longest samples."""
    batches = batches[np.argsort(np.count_nonzero(lengths[batches], axis=1), kind="stable")]
    for group in groups:
        is_own = group[batches]
        samples = batches[is_own]
        samples = samples[np.argsort(-lengths[samples], kind="stable")]
        if not rules.pads:
            samples = samples[np.argsort(_even_shares(lengths[samples], is_own.sum(axis=1).tolist()), kind="stable")]
        batches[is_own] = samples
    return batches


def _even_shares(falling: Numbers, room: list[int]) -> list[int]:
    """The share that each weight joins: the lightest so far that has room."""
    lightest = [(0, share, places) for share, places in enumerate(room) if places]
    chosen = []
    for weight in falling.tolist():
        total, share, places = lightest[0]
        chosen.append(share)
        if places > 1:
            heapq.heapreplace(lightest, (total + weight, share, places - 1))
        else:
            heapq.heappop(lightest)
    return chosen
