"""Makes rows, the smallest config for each framework, and H.264 video that is as costly to decode as camera footage."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainfeed.runtime.json_files import Record

Config = dict[str, object]  # arguments by name, as a YAML file holds them
_TEMPLATES = {
    "llamafactory": {"text": "qwen", "qwen3vl": "qwen3_vl_nothink", "qwen25vl": "qwen2_vl"},
    "swift": {"text": "qwen", "qwen3vl": "qwen3_vl", "qwen25vl": "qwen2_5_vl"},
}
_ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
_SAME_NAMES = ("messages", "videos", "images", "audios", "chosen", "rejected")
_COLUMNS = {**{name: name for name in _SAME_NAMES}, "kto_tag": "label"}
_TRAINING = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "report_to": "none",
}
FPS = 30
KEY_FRAME_SECONDS = 5


def write_rows(file: Path, rows: list[Record]) -> Path:
    """Write a dataset that both frameworks read, and list it in the dataset_info.json beside it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    used = {name for row in rows for name in row}
    entry: Record = {"file_name": file.name, "columns": {"prompt": "text"}}
    if "text" not in used:
        columns = {role: name for role, name in _COLUMNS.items() if name in used}
        entry.update(formatting="sharegpt", columns=columns, tags=_ROLES, ranking="chosen" in used)
    listing = file.with_name("dataset_info.json")
    entries = json.loads(listing.read_text()) if listing.exists() else {}
    entries[file.stem] = entry
    listing.write_text(json.dumps(entries))
    return file


def tiny_config(framework: str, kind: str, model: Path, rows: Path, output: Path) -> Config:
    """Return a framework's config for one epoch of SFT on a CPU, with a model from `make_model`."""
    common = {"template": _TEMPLATES[framework][kind], "output_dir": str(output), **_TRAINING}
    if framework == "llamafactory":
        data = {"dataset_dir": str(rows.parent), "dataset": rows.stem, "cutoff_len": 8192}
        stage = {"stage": "sft", "do_train": True, "finetuning_type": "full", "disable_gradient_checkpointing": True}
        return {"model_name_or_path": str(model), **common, **data, **stage}
    model_type = "qwen2" if kind == "text" else common["template"]
    loading = {"model_type": model_type, "torch_dtype": "float32", "use_hf": True, "check_model": False}
    stage = {"tuner_type": "full", "gradient_checkpointing": False, "add_version": False}
    return {"model": str(model), **common, "dataset": str(rows), **loading, **stage}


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
    import av  # the tests that need a GPU use this module without PyAV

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
    import av

    with av.open(str(path), "w") as output:
        stream = None
        for copy in range(times):
            with av.open(str(source)) as container:
                original = container.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                for packet in container.demux(original):
                    if packet.size:
                        packet.pts += copy * original.duration
                        packet.dts += copy * original.duration
                        packet.stream = stream
                        output.mux(packet)
    return path
