"""Gives our reader to the decord and PyAV helpers of InternVL, CogVLM2, MiniCPM-V, mPLUG-Owl3, Valley and LLaVA.

Each helper runs twice against a fake of its library. The first run only shows which frames it wants; they are
then read in one pass, and the second run gets them. So every sampling rule and return type stays ms-swift's.
"""

import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
import torch

from swift_ext.modules import swift_module
from trainfeed.reading.reader import Reader
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original
from trainfeed.video.convert import Pixels
from trainfeed.video.index import Index

HELPERS = tuple(f"load_video_{name}" for name in ("internvl", "cogvlm2", "llava", "minicpmv_mplug_owl3", "valley"))
_one_at_a_time = threading.Lock()  # the fakes are process-wide, and GRPO encodes in threads


class _Array(np.ndarray):
    def asnumpy(self) -> Pixels:
        return np.asarray(self)


class _FakeVideo:
    """Implements as much of decord's VideoReader and PyAV's container as the helpers use."""

    def __init__(self, index: Index, frames: dict[int, Pixels] | None) -> None:
        self.wanted: set[int] = set()
        self.streams = SimpleNamespace(video=[SimpleNamespace(frames=len(index))])
        self._index, self._frames = index, frames
        self._gives_tensors = False

    def _frame(self, frame: int) -> Pixels:
        self.wanted.add(frame := min(int(frame), len(self) - 1))
        return np.zeros((2, 2, 3), np.uint8) if self._frames is None else self._frames[frame]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, frame: int) -> Any:
        return self.get_batch([frame])[0]

    def get_avg_fps(self) -> float:
        return float(self._index.fps)

    def get_batch(self, frames: Any) -> Any:
        pixels = np.stack([self._frame(frame) for frame in frames])
        return torch.from_numpy(pixels) if self._gives_tensors else pixels.view(_Array)

    def seek(self, offset: int) -> None:
        """Do nothing: the helpers seek only to the start."""

    def decode(self, video: int) -> Iterator[Any]:
        return (SimpleNamespace(to_ndarray=lambda at=at, **_: self._frame(at)) for at in range(len(self)))

    def run(self, helper: Original, *args: object, **kwargs: object) -> Any:
        def ours_or(original: Original, /, file: Any, *args: object, **kwargs: object) -> Any:
            return self if file is self else original(file, *args, **kwargs)

        bridge = SimpleNamespace(set_bridge=lambda name: setattr(self, "_gives_tensors", name == "torch"))
        decord = SimpleNamespace(VideoReader=lambda *_, **__: self, cpu=lambda _: None, bridge=bridge)
        with _one_at_a_time, patching.Patches() as patches:
            patches.register(sys.modules, "decord", decord)
            patches.wrap(av, "open", ours_or)
            patches.wrap(swift_module("vision"), "load_file", ours_or)
            return helper(self, *args, **kwargs)


def run_with_reader(reader: Reader, helper: Original, /, video: Any, *args: object, **kwargs: object) -> Any:
    """Return what the helper returns for this video, with the frames read by our reader."""
    with reader.open(video) as opened:
        dry_run = _FakeVideo(opened.index, None)
        dry_run.run(helper, *args, **kwargs)
        wanted = sorted(dry_run.wanted)
        pixels = opened.frames(opened.sample(wanted))
    if pixels is None:
        pixels = np.zeros((len(wanted), *opened.index.picture.size, 3), np.uint8)
    return _FakeVideo(opened.index, dict(zip(wanted, pixels, strict=True))).run(helper, *args, **kwargs)
