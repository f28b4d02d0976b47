"""Finds the steps in which the loss or the gradient norm jumps, and the rows that explain each.

A step's rise is its value less the median of the steps before it. A spike is a rise that is large beside the noise
around it, and rare: where rises of that size keep coming from other rows, they are how this data trains.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trainfeed.row_losses.columns import RowLosses
from trainfeed.runtime.json_files import Record

Floats = NDArray[np.float64]
_BEFORE = 5  # steps that give the usual value. A spike can last as long before it becomes the usual value
_NEAR, _FAR = 25, 500  # steps on each side, for the noise and for the other rises
_TIMES_NOISE, _TIMES_OTHERS = 5, 3
_LEAST_LOSS, _LEAST_PART = 0.1, 0.05  # a smaller rise in the loss, or a smaller part of it, cannot be seen in a curve
_TIMES_HIGH_NORMS = 6  # a healthy run has norms of several times its 90th percentile
_SHOWN_ROWS, _SHOWN_PART = 5, 0.1  # rows that add less than this part of what the first adds are left out


@dataclass
class _Curve:
    """A value for each step, with each step's rise and its distance from the steps around it."""

    values: Floats

    def __post_init__(self) -> None:
        is_finite = np.isfinite(self.values)
        self.breaks = np.flatnonzero(~is_finite & np.concatenate([[True], is_finite[:-1]]))  # it stops being finite
        known = np.flatnonzero(is_finite)
        filled = np.interp(np.arange(len(is_finite)), known, self.values[known]) if len(known) else 1.0 * is_finite
        medians = _running_median(np.pad(filled, _BEFORE, "edge"))
        self.usual = medians[: len(filled)]
        self.rises = filled - self.usual
        # A spike often lasts a few steps, but counts once among the other rises.
        self.is_peak = self.rises == sliding_window_view(np.pad(self.rises, _BEFORE), 2 * _BEFORE + 1).max(axis=1)
        self.noise = abs(filled - medians[_BEFORE // 2 + 1 :][: len(filled)])

    def spikes(self, least: Floats, first_rows: NDArray[np.int64]) -> dict[int, float]:
        """Return the size of each spike, by its first step. `first_rows` has the row that adds most to each step."""
        found, last = dict.fromkeys(self.breaks.tolist(), np.inf), -np.inf
        for block in range(0, len(least), _FAR):
            around = np.arange(max(block - _FAR // 2, 0), min(block + _FAR * 3 // 2, len(least)))
            noise, rare = np.quantile(self.noise[around], 0.9), max(4, len(around) // 100)
            is_high = self.rises[block:][:_FAR] >= np.maximum(least[block:][:_FAR], _TIMES_NOISE * noise)
            for at in (block + np.flatnonzero(is_high)).tolist():
                near = np.quantile(self.noise[max(at - _NEAR, 0) : at + _NEAR + 1], 0.9)
                is_other = (abs(around - at) > _BEFORE) & (first_rows[around] != first_rows[at])
                others = np.sort(self.rises[around[is_other & self.is_peak[around]]])
                other_rise = others[-rare] if len(others) >= rare else 0 if is_other.any() else np.inf
                if self.rises[at] >= max(_TIMES_NOISE * near, _TIMES_OTHERS * other_rise):
                    if at - last > 1:
                        found[at] = float(self.rises[at] / max(near, least[at], 1e-12))
                    last = at
        return found


def _running_median(values: Floats) -> Floats:
    windows = sliding_window_view(values, _BEFORE)
    return np.concatenate([np.median(part, axis=1) for part in np.array_split(windows, len(windows) // 2**18 + 1)])


def find(losses: RowLosses, most: int) -> list[Record]:
    """Return up to `most` spikes, largest first."""
    starts = np.flatnonzero(np.diff(losses.step, prepend=-1))
    steps, sizes = losses.step[starts], np.diff(starts, append=len(losses))
    weights = losses.weight.astype(np.float32)
    loss = _Curve(np.add.reduceat(losses.value * weights, starts) / np.add.reduceat(weights, starts).astype(float))
    # What each row adds to its step's rise, times the step's weight.
    added = np.nan_to_num((losses.value - np.repeat(loss.usual.astype(np.float32), sizes)) * weights, nan=np.inf)
    firsts = np.flatnonzero(added == np.repeat(np.maximum.reduceat(added, starts), sizes))
    first_rows = losses.keys(firsts[np.searchsorted(firsts, starts)])
    first_rows[first_rows < 0] = -steps[first_rows < 0]  # a row with no number counts as a new row each time

    curves = {"loss": loss}
    by_kind = {"loss": loss.spikes(np.maximum(_LEAST_LOSS, _LEAST_PART * loss.usual), first_rows)}
    # A norm that is not finite is normal under loss scaling, and otherwise gets its own message during the run.
    if norms := sorted((step, norm) for step, norm in losses.norms.items() if np.isfinite(norm)):
        curves["grad_norm"] = norm = _Curve(np.interp(steps, *np.transpose(norms)))
        least = _TIMES_HIGH_NORMS * np.maximum(norm.usual, np.quantile(norm.values, 0.9))
        by_kind["grad_norm"] = norm.spikes(least, first_rows)

    found, largest = [], {at: size for kind in reversed(by_kind.values()) for at, size in kind.items()}
    for at in sorted(largest, key=lambda at: (-largest[at], at))[:most]:
        spike: Record = {"step": int(steps[at]), "kinds": [kind for kind in by_kind if at in by_kind[kind]]}
        for name, curve in curves.items():
            spike.update({name: losses.shown(curve.values[at]), f"usual_{name}": losses.shown(curve.usual[at])})
        has_shares = at in by_kind["loss"] and spike["loss"] is not None
        rows = _explain(losses, starts[at], added[starts[at] :][: sizes[at]], has_shares)
        found.append({**spike, "rows_in_step": int(sizes[at]), "rows": rows})
    return found


def _explain(losses: RowLosses, start: int, added: NDArray[np.float32], has_shares: bool) -> list[Record]:
    """Return the rows of one step that add most to its rise, each with its share of the rise."""
    order = np.argsort(-added, kind="stable")[:_SHOWN_ROWS]
    order = order[: max(np.count_nonzero(added[order] >= _SHOWN_PART * added[order[0]]), 1)]
    return [
        {**row, "share": round(float(part / added.sum()), 3) if has_shares else None}
        for row, part in zip(losses.describe(start + order), added[order], strict=True)
    ]
