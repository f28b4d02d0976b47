"""Tests that indexing a video only to count its tokens gives the same answer as for decoding, with less work."""

import random
from collections import Counter

import av
import pytest
from support import mp4_fuzz
from support.clips import AAC, H264, HEVC, VP9, encode, read_barcode

from trainfeed import VideoError
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.preprocessing.row_map import RowMap
from trainfeed.settings import Settings
from trainfeed.video import open_video
from trainfeed.video.track import Track

pytestmark = [pytest.mark.contract, pytest.mark.pyav]

SEEDS = [
    f"{H264} -g 8",
    f"-f lavfi -i sine=r=8000:d=1 {H264} -g 8 {AAC} -movflags faststart",
    f"{H264} -g 8 -bf 0 -vf setpts=N*N/250/TB+N/25/TB -fps_mode passthrough",
    f"{H264} -g 8 -movflags frag_keyframe+empty_moov",
    f"{HEVC}:keyint=8:open-gop=1 -pix_fmt yuv420p",
    f"{VP9} -g 8",
]


def facts(reader, video):
    """Return all that tokens and row events are made from, or the error."""
    try:
        with reader.open(str(video), "first") as opened_video:
            index = opened_video.index
            chosen = opened_video.sample(range(0, len(index), 7)).tolist()
    except VideoError as error:
        return str(error), error.fault
    return index.timestamps.tolist(), index.duration, index.fps, index.picture, index.lost_frames, index.hdr, chosen


class Mapping(RowMap):
    def transform(self, row, row_id):
        return [{"facts": facts(ReadingSession.current().reader, row["video"])}]


def open_session(**settings):
    open_video.forget_indexes()
    return ReadingSession(Settings.load({"max_lost_frames": 1, **settings}, {})).open()


def mapped(session, videos):
    return Mapping(session, None)({"video": videos})["facts"]


def assert_counting_agrees_with_decoding(session, videos):
    first, remembered = mapped(session, videos), mapped(session, videos)
    for video, *answers in zip(videos, first, remembered, strict=True):
        for purpose in ("count", "train"):
            open_video.forget_indexes()
            with recording.record(purpose):
                answers.append(facts(session.reader, video))
        assert answers == [answers[-1]] * 4, video


@pytest.mark.parametrize("sampling", ["exact", pytest.param("fast", marks=pytest.mark.slow)])
def test_every_clip_is_counted_as_it_is_decoded(clips, truth, sampling):
    videos = [clips / name for name in truth] + [f"{clips / 'vfr.mp4'}#t=3,9"]
    assert_counting_agrees_with_decoding(open_session(video_sampling=sampling), videos)


@pytest.mark.parametrize("count", [60, pytest.param(1_500, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])])
def test_damaged_files_are_counted_as_they_are_decoded(tmp_path, count):
    seeds = [encode(tmp_path / "seed.mp4", options, range(24), size=(96, 64)).read_bytes() for options in SEEDS]
    videos = [tmp_path / f"{number}.mp4" for number in range(count)]
    for number, video in enumerate(videos):
        rng = random.Random(number)
        data = rng.choice(seeds)
        if number % 2:
            data = mp4_fuzz.mutate(data, rng)
        else:  # among the frames, and often in the first
            at, size = data.index(b"mdat") + 4 + int(rng.expovariate(1 / 800)), rng.choice([1, 16, 256])
            data = (data[:at] + rng.choice([bytes(size), rng.randbytes(size)]) + data[at + size :])[: len(data)]
        video.write_bytes(data)
    assert_counting_agrees_with_decoding(open_session(), videos)


@pytest.fixture
def work(monkeypatch):
    """Count what is opened, demuxed and decoded."""
    counts = Counter()
    stock_open, packets, decode = av.open, Track.packets, Track.decode

    def counting_open(*args, **kwargs):
        container = stock_open(*args, **kwargs)
        counts["opens"] += 1
        # An MP4's header does not give the pixel format, so FFmpeg knows it only if it decoded a frame while opening.
        counts["frames"] += container.streams.video[0].codec_context.pix_fmt is not None
        return container

    def counting_packets(track):
        for packet in packets(track):
            counts["packets"] += 1
            yield packet

    def counting_decode(track, packet):
        frames = decode(track, packet)
        counts["frames"] += len(frames)
        return frames

    monkeypatch.setattr(av, "open", counting_open)
    monkeypatch.setattr(Track, "packets", counting_packets)
    monkeypatch.setattr(Track, "decode", counting_decode)
    return counts


def test_a_map_opens_each_video_once_and_decodes_one_frame_of_it(clip, tmp_path, work):
    videos = [tmp_path / f"{number}.mp4" for number in range(80)]
    for video in videos:
        video.write_bytes(clip.read_bytes())
    session = open_session()
    assert {len(times) for times, *_ in mapped(session, videos * 2)} == {250}
    # Stock opens the video of each row, and decodes one frame as it does.
    assert work == {"opens": 80, "frames": 80, "packets": 2 * 80}

    with recording.record(), session.reader.open(str(videos[0])) as video:
        assert [read_barcode(frame) for frame in video.frames(video.sample([0, 123]))] == [0, 123]
    encode(videos[0], indices=range(30))
    assert len(mapped(session, videos[:1])[0][0]) == 30


def test_the_oldest_videos_are_forgotten_when_the_memory_for_them_is_full(clip, tmp_path, work, monkeypatch):
    monkeypatch.setattr("trainfeed.video.index._MAX_CACHE_BYTES", 10_000)
    videos = [tmp_path / f"{number}.mp4" for number in range(30)]
    for video in videos:
        video.symlink_to(clip)
    mapped(open_session(), [*videos, *videos[-5:], videos[0]])
    assert work["opens"] == 31
