"""Convert the questions of LLaVA-Video-178K to rows that LLaMA-Factory and ms-swift both read.

Usage: python convert.py DOWNLOAD_FOLDER DATA_FOLDER
"""

import json
import sys
from pathlib import Path

ROLES = {"human": "user", "gpt": "assistant"}
FORMAT = {
    "formatting": "sharegpt",
    "columns": {"messages": "messages", "videos": "videos"},
    "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
}


def convert(row):
    """Return one row in the frameworks' format. The data set marks its video with <image>."""
    turns = [
        {"role": ROLES[turn["from"]], "content": turn["value"].replace("<image>", "<video>")}
        for turn in row["conversations"]
    ]
    return {"messages": turns, "videos": [row["video"]]}


def main(download, data):
    files = sorted(download.glob("*/*.json"))
    rows = [convert(row) for file in files for row in json.loads(file.read_text(encoding="utf-8"))]
    if not rows:
        sys.exit(f"No rows found in {download}/*/*.json.")

    # Split by video, so that no question about a validation video is trained on.
    held_out = set(sorted({row["videos"][0] for row in rows})[::50])
    splits = {
        "train": [row for row in rows if row["videos"][0] not in held_out],
        "val": [row for row in rows if row["videos"][0] in held_out],
    }
    data.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))
        print(f"Wrote {data / name}.jsonl. Rows: {len(split)}")

    # Only LLaMA-Factory needs this list.
    listing = {name: {"file_name": f"{name}.jsonl", **FORMAT} for name in splits}
    (data / "dataset_info.json").write_text(json.dumps(listing, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
