"""The video reader. It knows no training run and no setting.

A read goes through these modules, in this order:

    api          `probe_video` and `read_video`, which check their arguments
    opened       `Video`, which drives the rest
    naming       which part of a name is the file, and which a fragment (`fragments`)
    source       where the bytes come from, and the deadline
    track        one open stream: its packets and its decoder
    index, mp4   which frames a player shows, and when
    segments     which of them a span holds (`frame_folder`, where they are pictures)
    frame_plan   which packets the wanted frames need
    decode       decoding those packets (`backends`, with torchcodec or decord)
    convert      upright RGB pixels of the wanted size

A packet's `pts` is when it is shown and its `dts` when it is decoded, both in ticks of the stream's time base. A GOP is
a key frame and the frames stored after it, up to the next key frame.
"""
