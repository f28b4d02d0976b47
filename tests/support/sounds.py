"""Clips whose sound and pixels both say which clip they are and what time it is, and how to read them back."""

import wave
from typing import NamedTuple

import numpy as np

from support.clips import H264, encode, read_barcode
from support.data import numbers_in, videos_in

RATE, FPS = 16000, 4
FEATURES_PER_S = 100
FRAMES_PER_CLIP = 64  # barcodes. The last clip may be longer
# Three tones play at once. Each is one digit: the clip, the tens of the second, and its ones.
_PITCHES = np.split(np.geomspace(500, 7000, 20), [5, 10])


def write_sound(path, clip, start, end):
    times = np.arange(round(start * RATE), round(end * RATE)) / RATE
    digits = np.full(len(times), clip), times.astype(int) // 10, times.astype(int) % 10
    samples = sum(np.sin(2 * np.pi * pitches[digit] * times) for pitches, digit in zip(_PITCHES, digits, strict=True))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 8000).astype("<i2").tobytes())
    return path


def write_clip(path, clip, seconds, sound_from=0, codec="aac"):
    """With `sound_from=None`, the file has no sound track."""
    sound = ""
    if sound_from is not None:
        track = write_sound(path.with_suffix(".wav"), clip, sound_from, seconds)
        sound = f"-itsoffset {sound_from} -i {track} -c:a {codec}"
    first = clip * FRAMES_PER_CLIP
    return encode(path, f"{sound} {H264} -preset ultrafast", range(first, first + seconds * FPS), FPS, (168, 112))


def read_sound(features):
    """Return the clip and the second of each column of Whisper's log-mel features. Both are -1 in silence."""
    from transformers import WhisperFeatureExtractor

    filters = WhisperFeatureExtractor(feature_size=128).mel_filters
    levels = [features[filters[np.round(pitches / 40).astype(int)].argmax(1)] for pitches in _PITCHES]
    clip, tens, ones = (level.argmax(0) for level in levels)
    return np.where(levels[0].max(0) > 0.5, [clip, 10 * tens + ones], -1).T


def watch_omni(note):
    """For `Lab.probe`. Notes what the towers and the language model of an Omni model get in each pass."""
    import functools
    import importlib
    import inspect

    import torch

    seen = {}

    def watch(kind, name):
        forward = kind.forward

        @functools.wraps(forward)
        def watched(module, *args, **kwargs):
            given = inspect.signature(forward).bind(module, *args, **kwargs).arguments
            result = forward(module, *args, **kwargs)
            values = {**given, **given.get("kwargs", {}), "output": result.last_hidden_state}
            tensors = {key: value.detach().float().numpy() for key, value in values.items() if torch.is_tensor(value)}
            seen.setdefault(name, []).append(tensors)
            if name == "text":
                note(dict(seen))
                seen.clear()
            return result

        kind.forward = watched

    for model, prefix in (("qwen2_5_omni", "Qwen2_5Omni"), ("qwen3_omni_moe", "Qwen3OmniMoe")):
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        for name, kind in (("audio", "AudioEncoder"), ("vision", "VisionEncoder"), ("text", "ThinkerTextModel")):
            watch(getattr(module, prefix + kind), name)


class Given(NamedTuple):
    """A video, a sound, or a video interleaved with its sound. Positions are (3, tokens), from its first token."""

    frames: list | None  # barcodes
    video_positions: np.ndarray
    sound: np.ndarray | None  # from `read_sound`
    audio_positions: np.ndarray
    times: np.ndarray  # the time positions of all its tokens, in their order
    gaps: tuple  # from the position of the token before it to its first, and from its last to the next token's


def given_by_row(run, video_token, audio_token, patch):
    """Return what the model got for each row of a run that `watch_omni` watched, in the order of the row's text."""
    rows = {}
    for batch, seen in zip(run.batches(), run.notes, strict=True):
        all_ids, [text] = batch["input_ids"], seen["text"]
        sounds, videos = [], []
        for audio in seen.get("audio", ()):
            sounds = np.split(audio["input_features"], audio["feature_lens"].astype(int).cumsum()[:-1], axis=1)
            # So each token holds its own piece of sound, and no piece is left over.
            np.testing.assert_array_equal(text["inputs_embeds"][all_ids == audio_token], audio["output"])
        if (all_ids == video_token).any():
            vision = seen["vision"][-1]  # images come first
            pixels = {"pixel_values_videos": vision["hidden_states"], "video_grid_thw": vision["grid_thw"].astype(int)}
            videos = [[read_barcode(frame) for frame in video] for video in videos_in(pixels, patch)]
            tokens_to_end = vision["grid_thw"].prod(1)[::-1].cumsum() // 4  # ms-swift has its images in the same call
            videos = videos[-1 - list(tokens_to_end).index((all_ids == video_token).sum()) :]
        for ids, positions in zip(all_ids, text["position_ids"][-3:].transpose(1, 0, 2), strict=True):
            edges = np.flatnonzero(np.diff(np.isin(ids, [video_token, audio_token]), prepend=False, append=False))
            for first, end in edges.reshape(-1, 2):
                own = positions[:, first:end] - positions[0, first]
                video, audio = own[:, ids[first:end] == video_token], own[:, ids[first:end] == audio_token]
                frames = videos.pop(0) if video.size else None
                sound = read_sound(sounds.pop(0)) if audio.size else None
                for number in numbers_in(ids[end:])[:1]:  # LLaMA-Factory's dummy sound has no answer after it
                    gaps = positions[0, first] - positions[0, first - 1], positions[0, end] - positions[0, end - 1]
                    rows.setdefault(number, []).append(Given(frames, video, sound, audio, own[0], gaps))
    return rows
