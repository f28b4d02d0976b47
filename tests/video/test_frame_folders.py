"""Tests reading folders of pictures as videos."""

import random

import numpy as np
import pytest
from PIL import Image
from support.clips import draw, encode, read_barcode
from support.frames import save_frames

from trainfeed import VideoError, probe_video, read_video
from trainfeed.video.formats.frame_folder import in_order


@pytest.fixture
def folder(tmp_path):
    return save_frames(tmp_path / "frames", range(30))


@pytest.mark.parametrize(
    "names",
    [
        ["1.jpg", "2.JPG", "10.png", "100.jpeg"],
        ["Frame9.jpg", "frame10.jpg", "frame011.jpg"],
        ["s01e02_9.jpg", "s01e02_10.jpg", "s01e10_1.jpg"],
        ["clip.1.png", "clip.2.png", "clip.10.png"],
        ["77.1.png", "77.2.png", "77.10.png"],
        ["0.jpg", "0.25.jpg", "0.50.jpg", "1.125.jpg", "10.jpg"],
        ["img-2.webp", "img-10.webp"],
        ["a.bmp", "b.bmp"],
    ],
)
def test_frames_come_in_numeric_order_and_other_files_are_ignored(names):
    files = [*names, "Thumbs.db", "3.json", "._1.jpg", "audio.wav"]
    files += [] if names[0] == "a.bmp" else ["cover.jpg"]
    random.Random(0).shuffle(files)
    assert list(in_order(tuple(files))) == names


@pytest.mark.parametrize(
    ("names", "as_times"),
    [
        (("1.1.jpg", "1.2.jpg", "1.10.jpg", "2.1.jpg"), "'1.10.jpg' comes before '1.2.jpg'"),
        (("0.25.jpg", "0.5.jpg", "1.0.jpg"), "'0.25.jpg' comes before '0.5.jpg'"),
    ],
)
def test_names_that_give_two_orders_are_refused_with_both(names, as_times):
    with pytest.raises(ValueError, match=f"as times in seconds, {as_times}, and as two counters it comes after"):
        in_order(names)


@pytest.mark.parametrize("names", [("flow_x_1.jpg", "img_2.jpg"), ("1.jpg", "1.png"), ("1.jpg", "1_mask.png")])
def test_two_series_are_refused_by_name(names):
    with pytest.raises(ValueError, match=f"more than one series of pictures, such as '{names[0]}' and '{names[1]}'"):
        in_order(names)


@pytest.mark.parametrize("span", ["", "t=2,6.5"])
def test_a_folder_with_a_rate_equals_the_video_of_its_pictures(folder, tmp_path, span):
    video = encode(tmp_path / "a.mov", "-c:v png", range(30), fps=3)
    (folder / "7.jpg").mkdir()
    film = f"{video}#{span}" if span else video
    for name in (f"{folder}#fps=3", f"{folder}/#fps=3"):
        name += f"&{span}" if span else ""
        ours, theirs = read_video(name, num_frames=5, sampling="fast"), read_video(film, num_frames=5)
        np.testing.assert_array_equal(ours.data, theirs.data)
        assert (ours.indices, ours.timestamps, ours.backend) == (theirs.indices, theirs.timestamps, "pillow")
        assert {**vars(probe_video(name)), "timestamps": 0} == {**vars(probe_video(film)), "timestamps": 0}


def test_only_the_sampled_pictures_are_opened_and_a_bad_one_is_named(folder):
    for number in set(range(30)) - {10, 14, 19}:
        (folder / f"{number}.png").write_text("<html>")
    clip = read_video(f"{folder}#t=5,10", [9, 0, 4, 4])  # 2 a second
    assert [read_barcode(frame) for frame in clip.data] == [19, 10, 14, 14]
    with pytest.raises(VideoError, match=r"its picture '11\.png' cannot be read \(it is not an image") as caught:
        read_video(f"{folder}#t=5,10", [1])
    assert caught.value.fault == "file"
    (half := folder / "14.png").write_bytes(half.read_bytes()[:200])
    with pytest.raises(VideoError, match=r"'14\.png' cannot be read .*truncated"):
        read_video(f"{folder}#t=5,10", [4])


def test_pictures_of_any_mode_and_size_come_as_rgb_of_the_first_ones_size(tmp_path):
    for number, mode in enumerate(["L", "RGBA", "P", "CMYK"]):
        image = Image.fromarray(draw(number, (96 + 48 * number, 64))).convert(mode)
        image.save(tmp_path / f"{number}.{'jpg' if mode == 'CMYK' else 'png'}")
    clip = read_video(tmp_path)
    assert clip.data.shape == (4, 64, 96, 3)
    assert [read_barcode(frame) for frame in clip.data] == [0, 1, 2, 3]


def test_a_folder_that_cannot_be_read_names_the_cause(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    for name, message in (
        (tmp_path, "a folder with no pictures directly in it"),
        (f"{folder}#fps=3&t=11", "the span starts at 11 s, but the video is only 10 s long"),
        (f"{folder}#fps=fast", "'fast' is not a rate"),
        ("", "No such file"),
        ("#fps=3", "No such file"),
    ):
        with pytest.raises(VideoError, match=message):
            probe_video(name)
