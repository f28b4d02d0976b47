"""Generates H.264 video that costs about as much to decode as camera footage."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

FPS = 30
KEY_FRAME_SECONDS = 5


def _texture(height: int, width: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return noise with detail at every scale, like a natural image."""
    total = np.full((height, width, 3), 128.0, np.float32)
    for cell in (128, 32, 8, 3):
        noise = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3 if cell > 8 else 1), np.uint8)
        smooth = Image.fromarray(noise.squeeze()).convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
        total += (np.asarray(smooth, np.float32) - 128) * (cell / 128) ** 0.4 * 0.6
    return total.clip(0, 255).astype(np.uint8)


def _scene(frames: int, height: int, width: int, seed: int) -> Iterator[NDArray[np.uint8]]:
    """Yield the frames of a camera that pans and zooms over a texture while objects cross it."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(_texture(2 * height, 2 * width, rng))
    side = height // 4
    objects = [(_texture(side, side, rng), rng.uniform(0.2, 0.9, 2), rng.uniform(0, 6, 2)) for _ in range(6)]
    for frame in range(frames):
        time = frame / FPS
        zoom = 1.1 + 0.1 * np.sin(time / 3)
        left, top = width * 0.4 * (1 + np.sin(time / 5)), height * 0.4 * (1 + np.cos(time / 7))
        box = (left, top, min(left + width * zoom, 2 * width), min(top + height * zoom, 2 * height))
        pixels = np.array(background.resize((width, height), Image.Resampling.BILINEAR, box))
        for patch, speed, phase in objects:
            y, x = ((1 + np.sin(speed * time + phase)) / 2 * (height - side, width - side)).astype(int)
            pixels[y : y + side, x : x + side] = patch
        yield pixels


def make_video(path: Path, seconds: float, size: tuple[int, int], seed: int = 0, preset: str = "medium") -> Path:
    """Encode a scene of `size` (height, width) with x264's default B-frames and a key frame every 5 s."""
    with av.open(str(path), "w") as container:
        options = {"preset": preset, "g": str(KEY_FRAME_SECONDS * FPS), "sc_threshold": "0"}
        stream = container.add_stream("libx264", FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = *size, "yuv420p"
        stream.codec_context.thread_type = "FRAME"  # slices would change the stream's structure
        for pixels in _scene(round(seconds * FPS), *size, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def repeat_video(source: Path, path: Path, times: int) -> Path:
    """Write `source` several times over without encoding it again."""
    with av.open(str(path), "w") as output:
        stream = None
        for turn in range(times):
            with av.open(str(source)) as container:
                original = container.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                for packet in container.demux(original):
                    if packet.size:
                        packet.pts += turn * original.duration
                        packet.dts += turn * original.duration
                        packet.stream = stream
                        output.mux(packet)
    return path
