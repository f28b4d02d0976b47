"""Makes the videos that the benchmarks read: 30 fps, B-frames where the codec has them, and a key frame every 5 s.

They are made on first use, from a generated scene or from your footage, and kept in benchmarks/videos/.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from trainfeed.demo.inputs import make_video, repeat_video

FOLDER = Path(__file__).parent / "videos"
OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--footage", type=Path, help="make the videos from this one, in place of a generated scene")
OPTIONS.add_argument("--repeats", type=int, default=3)

_H264 = "-c:v libx264 -sc_threshold 0"
_ENCODED = {  # seconds, height, codec
    "2s": (2, 720, _H264),
    "10s": (10, 720, _H264),
    "30s": (30, 720, _H264),
    "1080p-10s": (10, 1080, _H264),
    "hevc-10s": (10, 720, "-c:v libx265 -preset fast -x265-params log-level=none:scenecut=0:open-gop=0"),
    "vp9-10s": (10, 720, "-c:v libvpx-vp9 -crf 32 -b:v 0 -cpu-used 5"),
}
_REPEATED = {"5min": ("30s", 10), "50min": ("30s", 100)}
_REPEATED.update({f"{kind}-5min": (f"{kind}-10s", 30) for kind in ("1080p", "hevc", "vp9")})


def sample(name, footage):
    """Return the path of a sample video, and make it if it does not exist yet."""
    path = FOLDER / (footage.stem if footage else "generated") / f"{name}.mp4"
    if path.exists():
        return path
    print(f"Making {path}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_stem(f"partial-{name}")
    if name == "scene":
        make_video(partial, 10, (1080, 1920), preset="veryfast")
    elif name in _REPEATED:
        repeat_video(sample(_REPEATED[name][0], footage), partial, _REPEATED[name][1])
    else:
        seconds, height, codec = _ENCODED[name]
        options = f"-an -t {seconds} -vf fps=30,scale=-2:{height} -pix_fmt yuv420p -g 150 {codec}".split()
        source = (footage or sample("scene", None)).absolute()
        subprocess.run(
            ["ffmpeg", "-v", "error", "-y", "-stream_loop", "-1", "-i", source, *options, partial], check=True
        )
    return partial.rename(path)
