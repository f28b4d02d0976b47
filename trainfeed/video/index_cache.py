"""Caches the indexes of many videos for counting tokens, since rows that use the same video can be far apart."""

import pickle
import zlib
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from trainfeed.video.index import Index, Packets

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 500  # about what a key and its place in the dictionary take


class CompressedIndexCache:
    """Keeps each index compressed (under 1 kB at a constant frame rate), and drops the oldest when it is full."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, bytes] = OrderedDict()
        self._bytes = 0

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    def put(self, key: Hashable, index: Index) -> None:
        """Store an index without its packet sizes, which only decoding uses."""
        arrays = [index.timestamps.view(np.int64)]
        if packets := index.packets:
            arrays += [packets.pts, packets.keys, packets.key_dts, packets.shown]
        steps = np.diff(np.concatenate(arrays), prepend=0).tobytes()  # these repeat, and so compress well
        rest = index.duration, index.fps, index.picture, index.codec, None, index.lost_frames, index.hdr
        self._entries[key] = entry = zlib.compress(pickle.dumps((rest, list(map(len, arrays)), steps)), 1)
        self._bytes += len(entry) + _ENTRY_BYTES
        while self._bytes > MAX_BYTES and self._entries:
            self._bytes -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, key: Hashable) -> Index | None:
        """Return the index that is stored under `key`, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        rest, lengths, steps = pickle.loads(zlib.decompress(entry))
        values = np.frombuffer(steps, np.int64).cumsum()
        values.flags.writeable = False
        times, *packets = np.split(values, np.cumsum(lengths)[:-1])
        return replace(Index(times.view(np.float64), *rest), packets=Packets(*packets) if packets else None)
