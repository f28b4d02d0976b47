"""Corrupt cache entries, most with a valid checksum. The oracle is the read without a cache."""

import copy
import io
import json
import random
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image
from support.clips import H264, encode

from trainfeed import Settings, VideoError
from trainfeed.reading import recording
from trainfeed.reading.cache import entries
from trainfeed.reading.cache.frame_cache import _HEADER
from trainfeed.reading.session import ReadingSession
from trainfeed.video.open_video import Video, forget_indexes

FRAMES = np.array([0, 7, 19])
WILD = [None, True, -1, 0, 2**31, 2**62, 10**30, 1.5, float("nan"), "", "1e999999999", [], [[]], {}, [2**40] * 4]
MOST_BYTES = 16 << 20


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("fuzz") / "a.mkv", f"{H264} -g 8", range(24), size=(48, 32))


def read(video, **settings):
    """Return all that a framework learns of the video, and whether the frames were a hit."""
    forget_indexes()
    reader = ReadingSession(Settings.load(settings, {})).reader
    with recording.record() as record, reader.open(str(video)) as opened:
        index, pixels = opened.index, opened.frames(FRAMES)
    facts = index.timestamps.tolist(), index.duration, index.fps, index.picture, record.damaged, record.hdr
    return (pixels.shape, pixels.tobytes(), facts), record.reads[0].cache_hit


class Entry:
    """One file of a freshly filled cache."""

    def __init__(self, video, folder, kind):
        self.settings = {"video_cache_dir": folder, "video_cache_format": "jpeg" if kind == "jpeg" else "raw"}
        self.video = video
        self.right, _ = read(video, **self.settings)
        assert kind == "jpeg" or self.right == read(video)[0]  # for JPEG, the oracle is the miss
        files = {b'"shape"' in path.read_bytes(): path for path in folder.rglob("*.entry")}
        self.path, self.frames_path = files[kind != "index"], files[True]
        self.data = self.path.read_bytes()
        self.magic, self.key, meta_bytes, _, _ = _HEADER.unpack_from(self.data)
        self.meta = json.loads(self.data[_HEADER.size :][:meta_bytes])
        self.payload = self.data[_HEADER.size + meta_bytes :]

    def forged(self, meta=None, payload=None):
        text = meta if isinstance(meta, bytes) else json.dumps(self.meta if meta is None else meta).encode()
        payload = self.payload if payload is None else payload
        checksum = zlib.crc32(text + payload)
        return _HEADER.pack(self.magic, self.key, len(text), len(payload), checksum) + text + payload

    def read(self, data=None):
        if data is not None:
            self.frames_path.unlink(missing_ok=True)  # so that an index is put to use
            self.path.write_bytes(data)
        tracemalloc.start()
        try:
            return read(self.video, **self.settings)[0]
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < MOST_BYTES

    def assert_replaced(self, data):
        assert self.read(data) == self.right, data[_HEADER.size :][:300]
        assert self.path.read_bytes() == self.data, data[_HEADER.size :][:300]


@pytest.fixture(params=["raw", "jpeg", "index"])
def entry(request, video, tmp_path):
    return Entry(video, tmp_path, request.param)


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, child in children:
        yield (*path, name)
        yield from places(child, (*path, name))


def changed(meta, path, *value):
    """Return a copy with one field changed. With no value, remove it."""
    meta = parent = copy.deepcopy(meta)
    for name in path[:-1]:
        parent = parent[name]
    if value:
        parent[path[-1]] = value[0]
    else:
        del parent[path[-1]]
    return meta


def test_invalid_and_missing_fields_are_a_miss_that_is_replaced(entry):
    draw = random.Random(0)
    for path in places(entry.meta):
        entry.assert_replaced(entry.forged(changed(entry.meta, path)))
        for value in draw.sample(WILD, 4):
            is_sound = (path == ("codec",) and isinstance(value, str)) or (path[0] == "picture" and value is True)
            if not is_sound:
                entry.assert_replaced(entry.forged(changed(entry.meta, path, value)))


def test_bad_json_and_wrong_lengths_are_a_miss_that_is_replaced(entry):
    for text in (b"", b"{", b"null", b"[]", b"\xff\xfe\xfd", b"[" * 3000, b"9" * 5000):
        entry.assert_replaced(entry.forged(text))
    for payload in (b"", entry.payload[:-1], entry.payload[8:], entry.payload + bytes(8), entry.payload * 2):
        entry.assert_replaced(entry.forged(payload=payload))


def test_flipped_bits_and_cut_files_are_a_miss_that_is_replaced(entry):
    draw = random.Random(1)
    for _ in range(25):
        data = bytearray(entry.data)
        at = draw.randrange(draw.choice([_HEADER.size, len(data)]))
        data[at] ^= 1 << draw.randrange(8)
        entry.assert_replaced(bytes(data[:at] if draw.random() < 0.2 else data))


def test_a_huge_entry_is_not_read(entry):
    entry.path.write_bytes(_HEADER.pack(entry.magic, entry.key, 0, 8 << 30, 0))
    with open(entry.path, "r+b") as file:
        file.truncate(_HEADER.size + (8 << 30))  # sparse
    assert entry.read() == entry.right
    assert entry.path.read_bytes() == entry.data


def test_frames_of_another_shape_are_a_miss(video, tmp_path):
    entry = Entry(video, tmp_path, "raw")
    for shape in ([3, 48, 32, 3], [1, 96, 48, 3], [3, 32, 144]):  # as many bytes
        entry.assert_replaced(entry.forged({**entry.meta, "shape": shape}))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pictures_of_another_size_or_kind_are_a_miss(video, tmp_path):
    entry = Entry(video, tmp_path, "jpeg")

    def picture(size, mode="RGB", form="JPEG"):
        Image.new(mode, size).save(buffer := io.BytesIO(), form)
        return buffer.getvalue()

    valid = picture((48, 32))
    at = valid.index(b"\xff\xc0") + 5  # the height and the width
    huge = [valid[:at] + side.to_bytes(2, "big") * 2 + valid[at + 4 :] for side in (12_000, 65_000)]
    for data in (picture((1, 1)), picture((48, 32), "L"), picture((48, 32), form="PNG"), valid[:300], *huge):
        entry.assert_replaced(entry.forged({**entry.meta, "jpeg_ends": [len(data) * n for n in (1, 2, 3)]}, data * 3))


def test_packet_tables_that_disagree_never_give_other_frames(video, tmp_path):
    entry, draw = Entry(video, tmp_path, "index"), random.Random(2)
    replaced = 0
    for _ in range(120):
        numbers = np.frombuffer(entry.payload, "<i8").copy()
        at, other = draw.randrange(len(numbers)), draw.randrange(len(numbers))
        numbers[at] = draw.choice(
            [-1, 0, 2**63 - 1, -(2**63), numbers[other], numbers[at] ^ 1 << draw.randrange(20, 63)]
        )
        # A wrong hint for seeking, or a wrong packet size, only makes it decode in order.
        assert entry.read(entry.forged(payload=numbers.tobytes())) == entry.right, (at, numbers[at])
        replaced += entry.path.read_bytes() == entry.data
    assert replaced > 60


def test_an_index_that_only_the_file_contradicts_is_replaced_and_the_file_is_not_blamed(video, tmp_path):
    entry = Entry(video, tmp_path, "index")
    with pytest.raises(VideoError) as caught:
        entry.read(entry.forged({**entry.meta, "picture": {**entry.meta["picture"], "height": 9000, "width": 9000}}))
    assert caught.value.fault == "passing"
    assert entry.read() == entry.right

    numbers, count = np.frombuffer(entry.payload, "<i8").copy(), entry.meta["lengths"][0]
    numbers[count : 2 * count] += 7  # every packet's time
    entry.assert_replaced(entry.forged(payload=numbers.tobytes()))


def test_the_index_of_every_readable_clip_is_accepted_unchanged(clips, truth):
    for name in (name for name, about in truth.items() if about["status"] != "unreadable"):
        with Video(clips / name, None, 1, "best") as opened:
            meta, payload = entries.from_index(opened.index)
        back = entries.to_index(json.loads(json.dumps(meta)), payload)
        assert entries.from_index(back) == (meta, payload), name
        assert len(payload) < entries.max_index_bytes((clips / name).stat().st_size)
