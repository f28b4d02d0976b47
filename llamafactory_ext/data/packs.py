"""Removes rows from LLaMA-Factory's packs, so that one row's bad video does not lose the other rows."""

import itertools
from collections.abc import Sequence

from llamafactory_ext.video.media_hooks import PACK
from trainfeed.loader.fillers import IGNORED
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.rows.samples import Samples
from trainfeed.runtime import packages

_MEDIA = ("image", "video", "audio")


class LlamaFactorySamples(Samples):
    """The samples of a LLaMA-Factory dataset. A pack can be rebuilt without its bad rows."""

    @property
    def can_split_packs(self) -> bool:
        return PACK in self.base.column_names

    @staticmethod
    def keep_rows(sample: Row, places: Sequence[int]) -> Row | None:
        """Return the pack as LLaMA-Factory would have made it from only the rows at `places`."""
        if PACK not in sample:  # pre-training, or a tokenized_path of an earlier release
            return None
        shares = [sample[PACK][at] for at in places]
        lengths = [share[0] for share in shares]
        padding = len(sample["input_ids"]) - sum(lengths)

        def kept(name: str, column: int) -> list[object]:
            starts = [0, *itertools.accumulate(share[column] for share in sample[PACK])]
            return [value for at in places for value in (sample[name] or [])[starts[at] : starts[at + 1]]]

        pack = {**sample, PACK: shares}
        for name, pad in (("input_ids", sample["input_ids"][-1]), ("labels", IGNORED), ("position_ids", 0)):
            pack[name] = kept(name, 0) + [pad] * padding
        if sample["attention_mask"][-1] == 0:  # `neat_packing` numbers the rows in the mask
            pack["attention_mask"] = _numbered(lengths, first=1) + [0] * padding
        for column, kind in enumerate(_MEDIA, 1):
            pack[f"{kind}s"] = kept(f"{kind}s", column) or None
        if sample.get("packing_params"):
            no_media = [packages.module("llamafactory.data.processor.supervised").MAX_SU_SEQ_IDX]
            pack["packing_params"] = {
                "sequence_boundaries": [0, *itertools.accumulate([*lengths, padding])],
                "right_padding_length": padding,
            }
            for column, kind in enumerate(_MEDIA, 1):
                counts = [share[column] for share in shares]
                pack["packing_params"][f"{kind}_subseq_ids"] = _numbered(counts, first=0) or no_media
        return pack


def _numbered(counts: list[int], first: int) -> list[int]:
    """Repeat each row's number as often as its count says."""
    return [number for number, count in enumerate(counts, first) for _ in range(count)]
