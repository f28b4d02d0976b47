"""Times the limit of an exact reader: FFmpeg decoding only the packets that the frames need, on one thread.

Those are the packets from each frame's key frame up to it, less the frames that nothing refers to. They are in memory
before the clock starts. Nothing is opened, indexed, checked, converted to RGB or resized.
"""

import time
from contextlib import closing

import numpy as np

from trainfeed.video.frame_plan import plan_runs
from trainfeed.video.index import scan_packets
from trainfeed.video.sources.source import Source
from trainfeed.video.track import Track, can_skip_unreferenced


def time_bare_decode(path, frames, clock=time.perf_counter):
    """Return the seconds that the decoder takes."""
    with closing(Track(Source(path, None), "best")) as track:
        if (scan := scan_packets(track)) is None:
            raise ValueError("its packets do not say which frames it holds")
        track.reopen()
        by_pts, codec = {packet.pts: packet for packet in track.packets()}, track.stream.codec_context
        runs, pts = plan_runs(scan.packets, np.array(frames)), scan.packets.pts.tolist()
        missing, skipping = {at for run in runs for at in run.wanted}, can_skip_unreferenced(codec)
        started = clock()
        for run in runs:
            for at in [*pts[run.start : run.stop], None]:  # None drains the decoder
                codec.skip_frame = "NONREF" if skipping and at not in run.wanted else "DEFAULT"
                missing.difference_update(frame.pts for frame in codec.decode(by_pts.get(at)))
            codec.flush_buffers()
        seconds = clock() - started
    if missing:
        raise ValueError(f"{len(missing)} frames did not come out of the decoder")
    return seconds
