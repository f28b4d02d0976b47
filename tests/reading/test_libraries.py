"""Each decode path that the frameworks share, against its stock output."""

import copy
import importlib
from unittest import mock

import numpy as np
import pytest
import torch
from support.clips import read_barcode
from support.lab import TRANSFORMERS

from trainfeed import Settings, SettingsError, VideoError
from trainfeed.reading import recording, uint8
from trainfeed.reading.session import ReadingSession
from trainfeed.runtime.patching import Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer import patch_embedding

pytestmark = pytest.mark.contract


def switch_on(**settings):
    ReadingSession(Settings.load(settings)).open()


def stock_and_ours(work):
    stock = work()
    switch_on()
    with recording.record() as book:
        ours = work()
    assert [read.backend for read in book.reads] == ["pyav"]
    return stock, ours


@pytest.fixture(params=["qwen_vl_utils", "qwen_omni_utils"])
def qwen(request, monkeypatch):
    package = pytest.importorskip(request.param)
    module = importlib.import_module(package.fetch_video.__module__)
    monkeypatch.setattr(module, "FORCE_QWENVL_VIDEO_READER", "decord")
    module.get_video_reader_backend.cache_clear()
    return package


@pytest.mark.parametrize(
    "options", [{}, {"nframes": 6, "max_pixels": 128 * 28 * 28}, {"video_start": 2.5, "video_end": 7}]
)
def test_qwen_utils_give_stock_frames(qwen, clip, options):
    pytest.importorskip("decord")
    flags = {"return_video_sample_fps": True, "return_video_metadata": True}
    stock, ours = stock_and_ours(lambda: qwen.fetch_video({"video": str(clip), **options}, **flags))
    ((theirs, their_facts), their_rate), ((frames, facts), rate) = stock, ours
    assert (frames.shape, frames.dtype, rate) == (theirs.shape, theirs.dtype, their_rate)
    assert {**facts, "video_backend": "decord"} == their_facts
    assert (frames - theirs).abs().mean() <= 0.5


def test_qwen_utils_cut_a_variable_rate_video_by_time(qwen, clips):
    switch_on()
    element = {"video": str(clips / "vfr.mp4"), "video_start": 5, "video_end": 10, "nframes": 2}
    frames, facts = qwen.fetch_video(element, return_video_metadata=True)
    assert [read_barcode(frame.permute(1, 2, 0).numpy()) for frame in frames] == [123, 138]
    assert np.divide(facts["frames_indices"], facts["fps"]) == pytest.approx([5, 10])


def test_qwen_utils_do_not_mask_the_cause(qwen, clips):
    element = {"video": str(clips / "empty.mp4")}
    with pytest.raises(AttributeError, match="read_video"):
        qwen.fetch_video(element)
    switch_on()
    with pytest.raises(VideoError, match=r"empty\.mp4"):
        qwen.fetch_video(element)


@pytest.mark.parametrize(("backend", "library"), [("pyav", "av"), ("decord", "decord"), ("torchcodec", "torchcodec")])
def test_transformers_decoders_give_stock_frames(clip, backend, library):
    pytest.importorskip(library)
    video_utils = pytest.importorskip("transformers.video_utils")
    (theirs, their_facts), (frames, facts) = stock_and_ours(
        lambda: video_utils.load_video(str(clip), num_frames=7, backend=backend)
    )
    assert type(frames) is type(theirs)
    np.testing.assert_array_equal(frames, theirs)
    np.testing.assert_array_equal(facts.frames_indices, their_facts.frames_indices)
    assert (facts.fps, facts.duration, facts.total_num_frames) == (
        their_facts.fps,
        their_facts.duration,
        their_facts.total_num_frames,
    )


@pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="needs video processors")
@pytest.mark.parametrize("kind", ["qwen3vl", "qwen25vl"])
@pytest.mark.parametrize("resize", [False, True])
def test_patches_cut_in_uint8_equal_stock(model, kind, resize):
    from transformers import AutoProcessor

    processor, random = AutoProcessor.from_pretrained(model(kind)).video_processor, torch.Generator().manual_seed(0)
    processor.image_mean, processor.image_std = [0.2, 0.5, 0.7], [0.3, 0.25, 0.9]
    videos = [
        torch.randint(256, (t, 224, 448, 3), generator=random, dtype=torch.uint8).permute(0, 3, 1, 2) for t in (6, 2, 6)
    ]
    options = {"videos": videos, "do_resize": resize, "do_sample_frames": False, "return_tensors": "pt"}
    stock = processor(**options)
    switch_on()
    assert any(type(processor).__name__ in name for name in Session.current().patches.names)
    with mock.patch.object(uint8, "np", wraps=np, uint8=np.uint8) as numpy:
        ours = processor(**options)
    numpy.empty.assert_called_once()  # it did not hand the videos back to stock
    assert ours.keys() == stock.keys()
    assert all(torch.equal(ours[name], stock[name]) and ours[name].dtype == stock[name].dtype for name in stock)


@pytest.mark.parametrize("kind", ["qwen3vl", "qwen25vl"])
def test_the_linear_patch_embedding_equals_the_convolution(model, kind):
    from transformers import AutoModelForImageTextToText

    stock = AutoModelForImageTextToText.from_pretrained(model(kind))
    patch_embedding.apply(Patches(), ours := copy.deepcopy(stock), True)
    assert not any(isinstance(module, torch.nn.Conv3d) for module in ours.modules())
    assert {n: p.shape for n, p in ours.state_dict().items()} == {n: p.shape for n, p in stock.state_dict().items()}
    results = []
    for whole in (stock, ours):
        embedding = next(module for name, module in whole.named_modules() if name.endswith("patch_embed"))
        patches = torch.randn(
            12, embedding.proj.weight[0].numel(), generator=torch.Generator().manual_seed(0), requires_grad=True
        )
        (output := embedding(patches)).square().sum().backward()
        results.append([output, patches.grad, *(parameter.grad for parameter in embedding.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_patch_embedding_follows_the_torch_version_unless_set(monkeypatch):
    def is_changed(version, setting):
        monkeypatch.setattr(torch, "__version__", version)
        patch_embedding.apply(Patches(), layer := torch.nn.Conv3d(3, 4, 2, 2), setting)
        return not isinstance(layer, torch.nn.Conv3d)

    assert [is_changed(*case) for case in (("2.9.1+cu128", None), ("2.9.0", False), ("2.10.0", None))] == [
        True,
        False,
        False,
    ]
    with pytest.raises(SettingsError, match="no Conv3d"):
        patch_embedding.apply(Patches(), torch.nn.Linear(2, 2), True)
