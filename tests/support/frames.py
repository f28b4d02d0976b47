"""Folders of barcode frames, and lossless cuts."""

from PIL import Image

from support.clips import draw, ffmpeg


def save_frames(folder, indices):
    """Named without leading zeros, so that their order as text is wrong, and among files that are no frames."""
    folder.mkdir(parents=True)
    for index in indices:
        Image.fromarray(draw(index)).save(folder / f"{index}.png")
    (folder / "subtitles.srt").write_text("1")
    (folder / "._0.png").write_text("macOS")
    return folder


def lossless_cut(video, start, end, path):
    trim = f"-vf trim={start}:{end},setpts=PTS-STARTPTS -fps_mode passthrough -enc_time_base -1"
    ffmpeg("-i", video, trim, "-c:v libx264 -qp 0 -preset ultrafast -threads 1", path)
    return path
