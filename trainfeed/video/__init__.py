"""Reads frames from a video. This package knows nothing about training runs or settings.

A read goes through these modules, so read them in this order:

    api          `probe_video` and `read_video`, which check their arguments
    open_video   `Video`, which drives the rest
    sources/     where the bytes come from, and the deadline
    track        one open stream: its packets, its decoder and its codec
    index        which frames a player shows, and when (with `formats/`)
    segments     which of those frames a span holds (`audio` cuts out its sound)
    frame_plan   which packets the wanted frames need
    decode       decoding those packets (`backends` does it with torchcodec or decord)
    convert      upright RGB pixels of the wanted size

A packet's `pts` is when it is shown and its `dts` when it is decoded, both in ticks of the stream's time base. A GOP is
a key frame and the frames stored after it, up to the next key frame.
"""
