"""Write a tiny data set in the layout of LLaVA-Video-178K: a JSON file of questions, and a tar.gz of videos.

Usage: python make_sample.py FOLDER
"""

import io
import json
import sys
import tarfile
from pathlib import Path

import av
import numpy as np

COLORS = {"red": (220, 40, 40), "green": (40, 180, 70), "blue": (50, 90, 230)}
QUESTION = "<image>\nWhat happens in the video?"


def make_clip(color, direction):
    """Return the bytes of a 2-second MP4 in which a square moves left or right."""
    data = io.BytesIO()
    with av.open(data, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 10)
        stream.height, stream.width, stream.pix_fmt = 64, 128, "yuv420p"
        for frame in range(20):
            left = 5 * (frame if direction == "right" else 19 - frame)
            pixels = np.full((64, 128, 3), 245, np.uint8)
            pixels[20:44, left : left + 24] = COLORS[color]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return data.getvalue()


def main(folder):
    part = folder / "sample"
    part.mkdir(parents=True, exist_ok=True)
    rows = []
    with tarfile.open(part / "videos_1.tar.gz", "w:gz") as archive:
        for color in COLORS:
            for direction in ("left", "right"):
                clip = make_clip(color, direction)
                member = tarfile.TarInfo(f"squares/{color}_{direction}.mp4")
                member.size = len(clip)
                archive.addfile(member, io.BytesIO(clip))
                answer = f"A {color} square moves {direction}."
                turns = [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": answer}]
                rows.append({"video": member.name, "conversations": turns})
    rows.append({**rows[0], "video": "squares/missing.mp4"})  # real downloads have such rows too
    (part / "questions.json").write_text(json.dumps(rows, indent=1))
    print(f"Wrote {len(rows)} rows to {part}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
