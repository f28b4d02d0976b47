"""What the Qwen Omni models hear, and at what times, compared with what the files really hold."""

import json
import re
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from support import engines
from support.clips import draw
from support.data import turns
from support.release import ReleaseLab
from support.sounds import (
    FEATURES_PER_S,
    FPS,
    FRAMES_PER_CLIP,
    given_by_row,
    watch_omni,
    write_clip,
    write_sound,
)

MAX_FRAMES = 12
WINDOW_S = 30  # of the tiny models' feature extractors
POSITIONS_PER_S = {"omni25": 25, "omni3": 13}
A, B, LATE, SILENT, LONG = range(5)
LATE_S = 2  # when the sound of that clip begins


class Truth(NamedTuple):
    clip: int
    start: float
    end: float
    seen: bool = True
    heard: bool = True


def seen(*span):
    return Truth(*span, heard=False)


def heard(*span):
    return Truth(*span, seen=False)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    write_clip(folder / "a.mp4", A, 12)
    write_clip(folder / "b.mp4", B, 12)
    write_clip(folder / "late.mkv", LATE, 6, sound_from=LATE_S, codec="flac")
    write_clip(folder / "silent.mp4", SILENT, 15, sound_from=None)
    write_clip(folder / "long.mp4", LONG, 45)
    with zipfile.ZipFile(folder / "videos.zip", "w") as archive:
        archive.write(folder / "b.mp4", "only_in_archive.mp4")
    write_sound(folder / "b_cut.wav", B, 7, 10)
    Image.fromarray(draw(0, (56, 56))).save(folder / "image.png")
    return folder


class Rows:
    """A data set, and the truth about each of its rows."""

    def __init__(self, lab, media):
        self.lab, self.media, self.rows, self.truth = lab, media, [], {}

    def add(self, *truth, tags="", videos=(), audios=(), images=(), **limits):
        """`limits` go into ms-swift's `chat_template_kwargs`. Returns the row's number."""
        number = len(self.rows)
        files = {"videos": videos, "audios": audios, "images": images}
        row = {name: [f"{self.media}/{file}" for file in names] for name, names in files.items()}
        self.rows.append({"messages": turns(f"{tags}q", number), **row})
        self.rows[-1].update({"chat_template_kwargs": limits} if limits else {})
        self.truth.update({number: truth} if truth else {})
        return number

    def add_with_sound(self, *truth, videos, audios=None, **limits):
        """ms-swift takes the sound from each video. LLaMA-Factory needs it named, here by the video's plain file."""
        if self.lab.is_swift:
            return self.add(*truth, tags="<video>" * len(videos), videos=videos, **limits)
        audios = audios or [video.partition("#")[0] for video in videos]
        return self.add(*truth, tags="<video><audio>" * len(videos), videos=videos, audios=audios)

    def add_other_kinds(self):
        self.add(tags="<image>", images=["image.png"])
        self.add(heard(B, 7, 10), tags="<audio>", audios=["b_cut.wav"])
        self.add()

    def train(self, kind, in_video, lf=(), loader="soundfile_pyav", **arguments):
        """`loader` is ms-swift's. Its default, librosa, compiles code for 20 s on its first use."""
        self.lab.probe(watch_omni)
        env = {
            "USE_AUDIO_IN_VIDEO": str(in_video),
            "FPS_MAX_FRAMES": str(MAX_FRAMES),
            "SWIFT_AUDIO_LOAD_BACKEND": loader,
        }
        lf = {"use_audio_in_video": in_video, "video_maxlen": MAX_FRAMES, **dict(lf)}
        return self.lab.train(self.rows, kind=kind, env=env, lf=lf, dataloader_num_workers=0, **arguments)

    def check(self, run, kind):
        model = self.lab.model(kind, self.lab.is_swift)
        config = json.loads((model / "config.json").read_text())["thinker_config"]
        tokens = [config.get(f"{name}_token_id") or config[f"{name}_token_index"] for name in ("video", "audio")]
        given = given_by_row(run, *tokens, config["vision_config"]["patch_size"])
        faults = []
        for number, truths in self.truth.items():
            assert len(given.get(number, ())) == len(truths), (self.rows[number], run.ledger("row", "why"))
            for one, truth in zip(given[number], truths, strict=True):
                faults += [f"row {number}, {truth}: {fault}" for fault in faults_of(one, truth, kind)]
        assert not faults, "\n".join(faults)


def faults_of(given, truth, kind):
    if (given.frames is not None, given.sound is not None) != (truth.seen, truth.heard):
        yield "it has other kinds of tokens"
        return
    if truth.seen:
        yield from faults_of_frames(given, truth, POSITIONS_PER_S[kind])
    if truth.heard:
        end = min(truth.end, truth.start + WINDOW_S) if kind == "omni25" else truth.end
        yield from faults_of_sound(given, truth._replace(end=end), POSITIONS_PER_S[kind])
    if kind == "omni3" and (np.diff(given.times) < -0.01).any():
        yield "its tokens are not in the order of their times"
    if not np.isclose(given.gaps[0], 1, atol=0.01) or given.gaps[1] < 0.99:
        yield f"its positions do not follow the text before it, or the text after it goes back: {given.gaps}"


def faults_of_frames(given, truth, per_second):
    times = (np.array(given.frames) - truth.clip * FRAMES_PER_CLIP) / FPS
    if times[0] != truth.start or not truth.end - 1 / FPS <= times[-1] <= truth.end or len(times) > MAX_FRAMES:
        yield f"its frames are at {times}"
    # The models' own rule: the pairs of frames divide the span evenly, so each is timed up to one frame early.
    by_pair = given.video_positions[0].reshape(len(times) // 2, -1) / per_second
    early = times[::2, None] - truth.start - by_pair
    if np.ptp(by_pair, axis=1).any() or early.min() < -1 / FPS or early.max() > np.diff(times).max() + 1 / per_second:
        yield f"its frames at {times} are timed at {np.unique(by_pair)}"
    places = given.video_positions[1:].round().reshape(2, len(by_pair), -1)
    if (places != places[:, :1]).any() or np.unique(places[:, 0], axis=1).shape != places[:, 0].shape:
        yield "its patches are not each at their own place"


def faults_of_sound(given, truth, per_second):
    seconds = len(given.sound) / FEATURES_PER_S
    if abs(seconds - (truth.end - truth.start)) > 0.07:  # AAC rounds up to 1,024 samples
        yield f"it has {seconds} s of sound"
    times = truth.start + np.arange(len(given.sound)) / FEATURES_PER_S
    expected = np.stack([np.full(len(times), truth.clip), times.astype(int)], axis=1)
    expected[(truth.clip == LATE) & (times < LATE_S)] = -1
    steady = (abs(times % 1 - 0.5) < 0.45) & (times < truth.end - 0.05)
    if (given.sound != expected)[steady].any():
        yield f"it hears the clips and seconds {np.unique(given.sound[steady], axis=0).tolist()}"
    count = given.audio_positions.shape[1]
    if abs(count - seconds * per_second) > 1 or not np.allclose(given.audio_positions, np.arange(count), atol=0.01):
        yield f"its {seconds} s of sound have {count} tokens, at {given.audio_positions[0]}"


@pytest.mark.parametrize(
    ("kind", "loader"),
    [
        ("omni25", "soundfile_pyav"),
        ("omni3", "soundfile_pyav"),
        pytest.param("omni25", "librosa", marks=pytest.mark.slow),
        pytest.param("omni3", "librosa", marks=pytest.mark.slow),
    ],
)
def test_each_video_is_heard_over_the_span_that_is_seen_and_at_its_true_times(lab, media, kind, loader):
    if loader == "librosa" and not lab.is_swift:
        pytest.skip("LLaMA-Factory has only one loader")
    rows = Rows(lab, media)
    rows.add_with_sound(Truth(A, 0, 12), videos=["a.mp4"])
    rows.add_with_sound(Truth(B, 2.5, 5.5), videos=["b.mp4#t=2.5,5.5"])
    # 8 s in 12 frames puts a pair of frames at the very time of an audio token, to within rounding.
    rows.add_with_sound(Truth(A, 9, 12), Truth(A, 1, 9), videos=["a.mp4#t=9,", "a.mp4#t=1,9"])
    rows.add_with_sound(Truth(LATE, 0, 6), Truth(LATE, 1, 4), videos=["late.mkv", "late.mkv#t=1,4"])
    long = rows.add_with_sound(Truth(LONG, 0, 45), videos=["long.mp4"])
    no_sound = rows.add_with_sound(videos=["silent.mp4"])
    rows.add_with_sound(Truth(B, 0, 12), videos=["only_in_archive.mp4"])
    rows.add_other_kinds()
    if lab.is_swift:
        rows.add_with_sound(Truth(A, 8, 10), videos=["a.mp4"], video_start=8, video_end=10)
        rows.add_with_sound(Truth(B, 5, 9), videos=["b.mp4#t=3,9"], video_start=2)
        rows.add(heard(A, 3, 4), Truth(B, 0, 2), tags="<audio><video>", audios=["a.wav#t=3,4"], videos=["b.mp4#t=,2"])
    else:
        rows.add_with_sound(Truth(A, 8, 10), videos=["a.mp4#t=8,10"], audios=["a.wav"])
        rows.add_with_sound(Truth(B, 7, 10), videos=["b.mp4#t=7,10"], audios=["b_cut.wav"])
        rows.add(seen(SILENT, 0, 15), tags="<video>", videos=["silent.mp4"])
    settings = {"max_bad_rows": 1, "video_archives": str(media / "videos.zip")}
    run = rows.train(kind, True, loader=loader, per_device_train_batch_size=6, plugin=settings)
    rows.check(run, kind)
    assert set(run.trained()) == set(range(len(rows.rows))) - {no_sound}
    notes = {line["row"] - 1: line for line in run.lines("rows")}
    assert f"Cannot read audio '{media}/silent.mp4': it has no sound" in notes.pop(no_sound)["why"]
    if kind == "omni25":
        cut = notes.pop(long)
        assert cut["action"] == "cut" and "takes only the first 30 s" in cut["why"]
    assert not notes


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [pytest.param("omni25", "float32", marks=pytest.mark.slow), ("omni3", "bfloat16")],
)
def test_packed_rows_keep_their_own_videos_and_separate_sounds(lab, media, kind, dtype):
    rows = Rows(lab, media)
    both = "<video><audio>"
    rows.add(seen(SILENT, 0, 15), tags="<video>", videos=["silent.mp4"])
    rows.add(seen(A, 8, 10), heard(A, 8, 10), tags=both, videos=["a.mp4#t=8,10"], audios=["a.mp4"])
    rows.add(seen(A, 0, 2), heard(A, 5, 6), tags=both, videos=["a.mp4#t=,2"], audios=["a.mp4#t=5,6"])
    rows.add(seen(B, 0, 12), seen(A, 4, 7), tags="<video>" * 2, videos=["b.mp4", "a.mp4#t=4,7"])
    rows.add(heard(LONG, 0, 45), heard(B, 0, 12), tags="<audio>" * 2, audios=["long.wav", "b.wav"])
    rows.add_other_kinds()
    if lab.is_swift:
        rows.add(seen(B, 0, 3), heard(B, 0, 3), tags=both, videos=["b.mp4"], audios=["b.mp4"], video_end=3)
    arguments = {"lf": {"cutoff_len": 1600}, "swift": {"max_length": 1600, "torch_dtype": dtype}}
    run = rows.train(
        kind, False, packing=True, bf16=dtype == "bfloat16", plant={"no_flash_attention": lab.is_swift}, **arguments
    )
    rows.check(run, kind)
    assert set(run.trained()) == set(range(len(rows.rows))) and len(run.batches()) < 4


@pytest.mark.llamafactory
@pytest.mark.slow
def test_tokens_that_were_stored_for_only_the_start_of_a_sound_stop_the_run(lab, media):
    rows = Rows(lab, media)
    rows.add(tags="<audio>" + "long text " * 5, audios=[write_sound(media / "31.wav", LONG, 0, 31).name])
    lf = {"tokenized_path": str(lab.folder / "tokens")}
    rows.train("omni3", False, lf, plugin=None)
    run = rows.train("omni3", False, lf, ok=False)
    assert "sound needs 403 tokens, and has 390. Make the tokenized_path again" in run.log


@pytest.mark.llamafactory
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["omni25", "omni3"])
def test_with_the_transformers_of_an_install_from_git(lab, media, kind):
    engines.use_side_packages(lab, "transformers-5.8")
    test_each_video_is_heard_over_the_span_that_is_seen_and_at_its_true_times(lab, media, kind, "soundfile_pyav")
    test_packed_rows_keep_their_own_videos_and_separate_sounds(lab, media, kind, "float32")


@pytest.mark.llamafactory
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cause"), [("omni25", "does not cover the same span"), ("omni3", "the wrong order")])
def test_a_tokenized_path_of_release_0_2_0_with_wrong_sound_is_refused(lab, media, kind, cause):
    old = ReleaseLab(lab, "0.2.0")
    lf = {"tokenized_path": str(lab.folder / "tokens"), "use_audio_in_video": True, "kind": kind}
    rows = Rows(lab, media)
    rows.add(tags="<video><audio>", videos=["b.mp4#t=7,10"], audios=["b.mp4"])
    old.trainfeed("prepare", rows.rows, **lf)
    assert re.search(f"is stale: .*{cause}", lab.train(rows.rows, ok=False, **lf).log)
