"""Rows whose media tags do not match their media."""

import json

from support.data import turns


def test_an_image_tag_in_a_row_with_a_video_is_explained(lab, clip):
    rows = [
        {"messages": turns("<image>\nq", 0), "videos": [str(clip)]},  # as LLaVA-Video is published
        {"messages": turns("<image><video>q", 1), "videos": [str(clip)]},
        {"messages": turns("<video>q", 2), "videos": [str(clip)]},
    ]
    log = lab.trainfeed("check", rows, "--json", ok=False).log
    checked = json.loads(next(line for line in log.splitlines() if line.startswith('{"format_version"')))
    assert [(row["row"], row["why"]) for row in checked["rows"]] == [
        (
            1,
            "invalid: it has 1 <image> tag and 0 images, but 0 <video> tags and 1 video. "
            "Replace <image> with <video> in the row's text",
        ),
        (
            2,
            "invalid: it has 1 <image> tag and 0 images, besides 1 <video> tag and 1 video. "
            "Remove <image> from the row's text",
        ),
    ]
