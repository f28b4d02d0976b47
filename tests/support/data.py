"""Rows that say their own number, and how to read that, and a video's barcodes, back out of a batch."""

import re

import numpy as np

from support.clips import read_barcode


def turns(question, number):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": f"R{number}R"}]


def text_rows(count):
    return [{"messages": turns("q" * (1 + number % 5), number)} for number in range(count)]


def video_row(number, *videos):
    return {"messages": turns("<video>" * len(videos) + "q", number), "videos": [str(video) for video in videos]}


def video_rows(*videos):
    return [video_row(number, video) for number, video in enumerate(videos)]


def as_pairs(framework, rows, rejected="no"):
    """For preference training."""
    if framework == "swift":
        return [{**row, "rejected_response": rejected} for row in rows]
    wrong = {"role": "assistant", "content": rejected}
    return [{**row, "messages": row["messages"][:-1], "chosen": row["messages"][-1], "rejected": wrong} for row in rows]


def text_of(ids):
    """The tiny tokenizers give each printable ASCII character a token. Any other token becomes a space."""
    return "".join(chr(token + 33) if 0 <= token < 94 else " " for token in np.ravel(ids).tolist())


def numbers_in(ids):
    return [int(number) for number in re.findall(r"R(\d+)R", text_of(ids))]


def times_in(ids):
    return [float(time) for time in re.findall(r"<(\d+\.\d) seconds>", text_of(ids))]


def videos_in(batch, patch=16):
    """Undo Qwen3-VL's normalisation and patching. Each video is (T, H, W, 3)."""
    videos, start = [], 0
    for t, h, w in batch["video_grid_thw"].tolist():
        patches = batch["pixel_values_videos"][start : (start := start + t * h * w)]
        grid = patches.reshape(t, h // 2, w // 2, 2, 2, 3, 2, patch, patch).transpose(0, 6, 1, 3, 7, 2, 4, 8, 5)
        videos.append((grid.reshape(2 * t, h * patch, w * patch, 3) + 1) * 127.5)
    return videos


def barcodes_in(batch):
    return [[read_barcode(frame) for frame in video] for video in videos_in(batch)]
