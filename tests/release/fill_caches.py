"""Reads videos through the frame cache with an earlier release's code, and prints what it got as JSON.

Usage: fill_caches.py SETTINGS VIDEO...
"""

import json
import sys

import numpy as np
from support.clips import read_barcode

import trainfeed

FRAMES = [0, 15, 25]

if __name__ == "__main__":
    settings = trainfeed.Settings.load(json.loads(sys.argv[1]), {})
    if trainfeed.__version__ == "0.1.0":
        from trainfeed.video.training import TrainingVideo

        def opened(name):
            return TrainingVideo(name, settings.video, "best")
    else:
        from trainfeed.reading.library_hooks import ReadingSession

        opened = ReadingSession(settings).reader.open

    results = {"code": trainfeed.__file__}
    for name in sys.argv[2:]:
        try:
            with opened(name) as video:
                barcodes = [read_barcode(frame) for frame in video.frames(np.array(FRAMES))]
                results[name] = {"barcodes": barcodes, "times": video.index.timestamps.tolist()}
        except trainfeed.VideoError as error:
            results[name] = {"error": str(error)}
    print(json.dumps(results))
