"""Light pixels equal the stock floats for any code that reads them, and stay in uint8 on their way to the model."""

import copy
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support.lab import TRANSFORMERS

from trainfeed import Settings
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8 import find_repeats, is_light, select, with_floats

pytestmark = [pytest.mark.contract, pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="needs video processors")]
VIDEOS = "pixel_values_videos"
SCALING = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.25, 0.9]}


def video_processor(name="Qwen3VLVideoProcessor"):
    import transformers

    return getattr(transformers, name)(size={"shortest_edge": 56 * 56, "longest_edge": 224 * 224 * 4}, **SCALING)


def frames(count, height=224, width=224):
    generator = torch.Generator().manual_seed(count + width)
    return torch.randint(256, (count, height, width, 3), generator=generator, dtype=torch.uint8).permute(0, 3, 1, 2)


def pixels_of(processor, videos, resize=False):
    return processor(videos=videos, do_resize=resize, do_sample_frames=False, return_tensors="pt")[VIDEOS]


def stock_and_light(make):
    stock = make()
    with ReadingSession(Settings()), recording.record(light=True), torch.inference_mode():  # as ms-swift encodes
        return stock, make()


def assert_same(pixels, stock):
    assert type(pixels) is torch.Tensor
    assert pixels.dtype == stock.dtype
    assert torch.equal(pixels, stock)


@pytest.mark.parametrize("name", ["Qwen3VLVideoProcessor", "Qwen2VLVideoProcessor"])
@pytest.mark.parametrize("resize", [False, True])
def test_a_quarter_of_the_bytes_give_stock_floats(name, resize):
    processor, videos = video_processor(name), [frames(6), frames(2, width=448), frames(4)]
    stock, light = stock_and_light(lambda: pixels_of(processor, videos, resize))
    assert (light.shape, light.dtype, len(light), 4 * light.held_bytes) == (*_facts(stock), stock.nbytes)
    batch = {VIDEOS: light, "other": 1}
    assert_same(with_floats(batch)[VIDEOS], stock)
    assert not with_floats(batch)[VIDEOS].is_inference()
    assert is_light(batch[VIDEOS])


@pytest.mark.parametrize("name", ["Qwen3VLVideoProcessor", "Qwen2VLVideoProcessor"])
@pytest.mark.parametrize("count", [4, 5])
def test_the_patches_that_a_device_cuts_are_the_processor_s(name, count):
    processor, video = video_processor(name), frames(count, width=448)
    stock, light = stock_and_light(lambda: pixels_of(processor, [video]))
    (part,) = light._parts
    assert_same(part.conversion.scale(part.conversion.cut_on_device(part.data)), stock)


@pytest.mark.parametrize("how", ["one call", "one call that resizes", "joined"])
def test_a_repeated_video_is_held_sent_and_converted_once(how):
    processor, videos = video_processor(), [frames(4), frames(2), frames(4), frames(4).flip(0)]

    def make():
        if how == "joined":
            return torch.cat([pixels_of(processor, [video]) for video in videos])
        return pixels_of(processor, videos, "resizes" in how)

    stock, light = stock_and_light(make)
    sent = pickle.loads(ForkingPickler.dumps(light.to(torch.float32, copy=True).detach().clone()))
    assert 4 * sent.held_bytes == stock.nbytes * 10 // 14
    assert_same(with_floats({VIDEOS: sent})[VIDEOS], stock)

    kept, grids = with_floats({VIDEOS: sent}, keeps_repeats=True)[VIDEOS], [[len(one) // 2, 14, 14] for one in videos]
    assert find_repeats(kept, grids) == find_repeats(stock, grids) == [0, 1, 0, 3]
    assert_same(select(kept, grids, [3, 0]), torch.cat([stock[-392:], stock[:392]]))
    assert is_light(kept)


def _facts(tensor):
    return tensor.shape, tensor.dtype, len(tensor)


@pytest.mark.skipif(TRANSFORMERS < (5, 0), reason="its image processor works in NumPy")
def test_images_are_light_too():
    from transformers import Qwen2VLImageProcessor

    processor, images = Qwen2VLImageProcessor(**SCALING), [frames(1, 90, 130)[0], frames(1)[0]]
    stock, light = stock_and_light(lambda: processor(images=images, return_tensors="pt")["pixel_values"])
    assert 4 * light.held_bytes == stock.nbytes
    assert_same(light.floats(), stock)


def test_any_chain_of_joins_casts_and_transfers_stays_light():
    from accelerate.utils import send_to_device

    processor, rng = video_processor(), random.Random(0)
    stock, light = stock_and_light(lambda: pixels_of(processor, [frames(2, 32, 64)]))
    steps = [
        lambda pixels: torch.concat([pixels, pixels]),
        lambda pixels: torch.cat((pixels,), dim=0),
        lambda pixels: pixels.to(torch.bfloat16),
        lambda pixels: pixels.to("cpu", torch.float16),
        lambda pixels: pixels.to(dtype=torch.float32),
        lambda pixels: send_to_device({VIDEOS: pixels}, "cpu", non_blocking=True)[VIDEOS],
        lambda pixels: pickle.loads(ForkingPickler.dumps(pixels)),
    ]
    for _ in range(20):
        ours, theirs = light, stock
        for step in rng.choices(steps, k=4):
            ours, theirs = step(ours), step(theirs)
        assert is_light(ours)
        assert_same(ours.floats(), theirs)


def _written(pixels):
    pixels[1:].mul_(2)
    pixels[0] = 0
    return torch.cat([pickle.loads(pickle.dumps(pixels)), pixels.to(torch.float32)])


def _stored_by_datasets(pixels):
    from datasets import Dataset

    return torch.tensor(Dataset.from_dict({"n": [0]}).map(lambda _: {VIDEOS: pixels})[0][VIDEOS])


@pytest.mark.parametrize(
    "use",
    [
        lambda pixels: pixels * 1,
        lambda pixels: pixels.type(torch.bfloat16),
        lambda pixels: pixels.to(torch.int64),
        lambda pixels: pixels.view(-1, 3, 2, 16, 16),
        lambda pixels: torch.cat([pixels, torch.ones(1, pixels.shape[1])]),
        lambda pixels: torch.cat([pixels, pixels], dim=1),
        lambda pixels: torch.cat([pixels, pixels.to(torch.bfloat16)]),
        lambda pixels: torch.as_tensor(pixels, dtype=torch.float64),
        lambda pixels: torch.from_numpy(np.asarray(pixels)),
        lambda pixels: torch.nn.functional.linear(pixels, torch.ones(2, pixels.shape[1])),
        copy.deepcopy,
        _written,
        _stored_by_datasets,
    ],
)
def test_any_other_use_sees_the_floats(use):
    processor = video_processor()
    stock, light = stock_and_light(lambda: pixels_of(processor, [frames(2, 32, 64)]))
    assert is_light(light)
    assert_same(use(light), use(stock))


def test_only_a_batch_s_own_qwen_processor_gives_light_pixels():
    processor, video = video_processor(), frames(2, 32, 64)

    class Darker(type(processor)):
        def _preprocess(self, videos, **options):
            return super()._preprocess([video // 2 for video in videos], **options)

    stock, ours = stock_and_light(lambda: pixels_of(Darker(), [video]))
    assert_same(ours, stock)
    stock = pixels_of(processor, [video])
    with ReadingSession(Settings()), recording.record():  # as in a dataset's map, or in generation
        assert_same(pixels_of(processor, [video]), stock)
