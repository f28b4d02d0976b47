"""Rows whose true frames and times are known, and the checks of what a model got from them."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from support.archives import pack
from support.clips import H264, draw, encode, ffmpeg
from support.readback import Patch

FPS, CAP = 10, 8  # of the clips; the most frames that a model may get from one
LIMITS = {
    "lf": {"video_fps": 4, "video_maxlen": CAP},
    "env": {"FPS": "4", "FPS_MAX_FRAMES": str(CAP), "NUM_FRAMES": str(CAP), "IMAGE_MIN_TOKEN_NUM": "4"},
}
# Time positions a second. Qwen2-VL counts pairs of frames instead.
_POSITION_RATES = {"qwen25vl": 2, "omni25": 25, "omni3": 13}
_QWEN3 = ("qwen3vl", "qwen3vl_moe", "qwen35")
_WITH_GRID_POSITIONS = ("qwen2vl", "glm4v", *_POSITION_RATES, *_QWEN3)


class Media(NamedTuple):
    tag: str
    name: str
    frames: range  # the barcodes that the row names


def make_media(folder):
    """Return each row's media. No two files share a barcode."""

    def video(name, first, count, size=(112, 84), **options):
        frames = range(first, first + count)
        return Media("video", str(encode(folder / name, indices=frames, fps=FPS, size=size, **options)), frames)

    def image(number):
        Image.fromarray(draw(number, (56, 56))).save(path := folder / f"{number}.png")  # larger ones are cut into tiles
        return Media("image", str(path), range(number, number + 1))

    sideways, long = video("sideways.mp4", 30, 13, (84, 140), turns=1), video("long.mp4", 100, 60)
    ffmpeg("-i", sideways.name, "-c copy -metadata:s:v rotate=270", rotated := folder / "rotated.mp4")
    return [
        [video("plain.mp4", 0, 20)],
        [image(500)],
        [],
        [sideways._replace(name=str(rotated))],
        [video("first.mp4", 50, 10), video("second.mkv", 70, 20, (140, 84))],
        [Media("video", f"{long.name}#t=2,3.5", long.frames[20:35])],
        [video("capped.mp4", 200, 120, (84, 56))],  # so it has more time positions than its width
        [video("beside.mp4", 330, 15), image(501)],
    ]


def make_every_form(folder):
    """Return rows' media with a video in each form. The archive is `packed.zip` in the folder."""
    plain, _, _, rotated, (_, mkv), segment, capped, _ = make_media(folder)
    retime = "-vf settb=1/1000,setpts='if(lt(N,20),N*50,1000+(N-20)*300)' -fps_mode passthrough"
    variable = encode(folder / "variable.mp4", f"{H264} -bf 0 {retime}", range(360, 390), FPS, (112, 84))
    member = encode(folder / "member.mp4", indices=range(400, 425), fps=FPS, size=(112, 84))
    pack(folder / "packed.zip", {"inside/member.mp4": member})
    member.unlink()
    (frames := Path(folder, "frames")).mkdir()
    for number in range(430, 442):
        Image.fromarray(draw(number, (112, 84))).save(frames / f"{number}.png")
    more = {variable: range(360, 390), "inside/member.mp4": range(400, 425), f"{frames}#fps=5": range(430, 442)}
    return [plain, [mkv], rotated, segment, capped, *([Media("video", str(name), own)] for name, own in more.items())]


def make_rows(media):
    """Row n is "BnB", its media, and "EnE". Its answer is "RnR"."""
    rows = []
    for number, own in enumerate(media):
        question = f"B{number}B" + "".join(f"<{each.tag}>" for each in own) + f"E{number}E"
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": f"R{number}R"}]
        names = {f"{tag}s": [each.name for each in own if each.tag == tag] for tag in ("video", "image")}
        rows.append({"messages": turns, **names})
    return rows


def read_back(note):
    from support import readback

    readback.install(note)


def read_back_pixels(note):
    """Like `read_back`, but each frame is its barcode and a hash of all its pixels."""
    import zlib

    from support import readback

    def with_hash(picture, read=readback._barcode):
        barcode = read(picture)
        return None if barcode is None else (barcode, zlib.crc32(picture.detach().float().numpy().tobytes()))

    readback._barcode = with_hash
    readback.install(note)


class Sequence(NamedTuple):
    """One row, from the start of its question to the end of its answer, as the language model got it."""

    row: int
    tokens: list
    positions: np.ndarray
    trained: str | None  # the text that carried loss, with "." for every other token; None without a gradient


def _text(tokens):
    return "".join(chr(token + 33) if type(token) is int and token < 94 else " " for token in tokens)


def _passes(notes):
    """Return the forward passes. A generated token is joined to the pass before it."""
    passes = {}
    for note in notes:
        if "tokens" in note and len(note["tokens"][0]) == 1:
            last = next(reversed(passes.values()))
            last["tokens"] = [old + new for old, new in zip(last["tokens"], note["tokens"], strict=True)]
            last.update({key: np.concatenate([last[key], note[key]], axis=-1) for key in ("positions", "real")})
        else:
            passes.setdefault(note["pass"], {}).update(note)
    return passes.values()


def sequences_in(run):
    for each in _passes(run.notes):
        for at, tokens in enumerate(each["tokens"]):
            text, real = _text(tokens), each["real"][at]
            rows = list(re.finditer(r"B(\d)B.*?E\1E(?:[^B]*?R\d+R|.*)", text))
            outside = re.sub(r"B(\d)B.*?E\1E", lambda found: "-" * len(found[0]), text)
            strays = [token for token, char in zip(tokens, outside, strict=True) if char != "-"]
            assert all(token.frames[0] is None for token in strays if type(token) is Patch), "frames of no question"
            for found in rows:
                start = found.start()
                end = start + int(np.append(real[start : found.end()], False).argmin())
                assert f"E{found[1]}E" in text[start:end], "a question is masked out"
                trained = None
                if "loss" in each:  # a position predicts the next token
                    pairs = zip(each["loss"][at, start:end], f"{text} "[start + 1 :], strict=False)
                    trained = "." + "".join(char if carries else "." for carries, char in pairs)
                yield Sequence(int(found[1]), tokens[start:end], each["positions"][:, at, start:end], trained)


class Picture(NamedTuple):
    """The tokens of one frame, or of one pair of frames."""

    frames: tuple
    start: int
    end: int


def _pictures(tokens):
    """Return the pictures in order. A vector of the model's own, such as LLaVA's newline, is part of none."""
    pictures = []
    for at, token in enumerate(tokens):
        if type(token) is not Patch:
            continue
        if pictures and pictures[-1].frames == token.frames and not any(tokens[pictures[-1].end : at]):
            pictures[-1] = pictures[-1]._replace(end=at + 1)
        else:
            pictures.append(Picture(token.frames, at, at + 1))
    return pictures


def _by_media(tokens, media):
    """Return the pictures of each of a row's media, after checking that it has all of them, in order, and no others."""

    def owner(picture):
        return next((each for each in media if all(frame in each.frames for frame in picture.frames)), picture.frames)

    groups = [(each, list(own)) for each, own in itertools.groupby(_pictures(tokens), owner)]
    assert [each for each, _ in groups] == media
    return groups


def _check_frames(video, pictures):
    frames = [frame for picture in pictures for frame in picture.frames]
    assert frames == sorted(frames)
    assert 2 <= len(set(frames)) <= len(frames) <= CAP
    assert len(frames) == CAP or len(video.frames) <= 2 * FPS
    gaps = np.diff([video.frames.start, *frames, video.frames.stop])
    assert gaps.max() <= 1.5 * len(video.frames) / (len(set(frames)) - 1) + 1, f"{frames} do not cover the video"


def _check_timestamps(kind, tokens, video, pictures):
    text = _text(tokens)
    for number, picture in enumerate(pictures, 1):
        times = [(frame - video.frames.start) / FPS for frame in picture.frames]
        before, after = text[: picture.start].rstrip(), text[picture.end :].lstrip()
        if kind in _QWEN3:
            assert float(re.search(r"<([\d.]+) seconds>$", before)[1]) == pytest.approx(np.mean(times), abs=0.051)
        elif kind == "glm4v":
            assert int(re.match(r"\d+", after)[0]) == int(times[0])
        elif kind == "gemma4":
            assert before.endswith(f"00:{int(times[0]):02d}")
        elif kind == "internvl":
            assert before.endswith(f"Frame{number}:")


def _check_positions(kind, sequence, groups):
    """Each token follows the highest position so far. A block of pictures spreads from there in time and space."""
    got, tokens = sequence.positions, sequence.tokens
    wanted, slack = np.zeros(got.shape), np.zeros(got.shape)
    for video, pictures in groups if kind in _WITH_GRID_POSITIONS else ():
        for number, picture in enumerate(pictures):
            own = slice(picture.start, picture.end)
            wanted[1:, own] = np.transpose([token[1:] for token in tokens[own]])
            if kind == "qwen2vl":
                wanted[0, own] = number
            elif rate := _POSITION_RATES.get(kind):
                wanted[0, own] = rate * (picture.frames[0] - video.frames.start) / FPS
                # These models take the frames as evenly spaced, from the start up to the very end.
                frames = len({frame for each in pictures for frame in each.frames})
                slack[0, own] = number and 1 + rate * len(video.frames) / FPS / frames
    at = 0
    in_block = [type(token) is Patch and kind in _WITH_GRID_POSITIONS for token in tokens]
    for is_block, run in itertools.groupby(in_block):
        count, base = len(list(run)), got[:, :at].max() + 1 if at else got[0, 0]
        wanted[:, at : at + count] += base + (0 if is_block else np.arange(count))
        at += count
    wrong = np.flatnonzero((np.abs(got - wanted) > slack + 1e-3).any(axis=0))
    assert not len(wrong), f"token {wrong[0]}, {tokens[wrong[0]]}, is at {got[:, wrong[0]]}, not {wanted[:, wrong[0]]}"


def check(run, kind, media, answers=True):
    """Check every pass through the language model, and that each row was trained. Return the trained sequences.

    Without `answers`, any token after the question may carry the loss.
    """
    trained = []
    for sequence in sequences_in(run):
        try:
            groups = _by_media(sequence.tokens, media[sequence.row])
            for each, pictures in groups:
                if each.tag == "video":
                    _check_frames(each, pictures)
                    _check_timestamps(kind, sequence.tokens, each, pictures)
            _check_positions(kind, sequence, groups)
            if sequence.trained is not None:
                question = _text(sequence.tokens).index(f"E{sequence.row}E") + 3
                assert set(sequence.trained[:question]) == {"."}
                assert not answers or re.search(r"R\d+R", sequence.trained)
                trained.append(sequence)
        except AssertionError as error:
            error.add_note(f"In row {sequence.row}: {_text(sequence.tokens)!r}")
            raise
    assert {sequence.row for sequence in trained} == set(range(len(media))), run.log[-3000:]
    assert {read["backend"] for read in run.lines("videos")} == {"pyav"}  # our reader ran
    return trained


def rows_unlike_training(trained, inferred, media):
    """Return the rows whose prompt has other tokens, pixels or positions than in training. Each row needs a prompt.

    Both runs need `read_back_pixels`, and `inferred` must generate two tokens, so that the first is seen to go back in.
    """
    wanted, unlike = {sequence.row: sequence for sequence in sequences_in(trained)}, []
    prompts = list(sequences_in(inferred))
    assert [prompt.row for prompt in prompts] == list(range(len(media))), inferred.log[-3000:]
    for row, tokens, positions, _ in prompts:
        barcodes = {frame[0] for token in tokens if type(token) is Patch for frame in token.frames}
        assert len(barcodes) > 1 and barcodes <= {frame for each in media[row] for frame in each.frames}, row
        has_same_tokens = tokens[:-1] == wanted[row].tokens[: len(tokens) - 1]
        if not has_same_tokens or not np.array_equal(positions, wanted[row].positions[:, : len(tokens)]):
            unlike.append(row)
    return unlike
