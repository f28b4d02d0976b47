"""Runs whose rows hold every form that a data set ships in, against runs on the plain files."""

import itertools
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from support import s3 as s3_support
from support.archives import KINDS, pack
from support.clips import H264, draw, encode
from support.data import barcodes_in, turns, video_rows
from support.fence import REFUSED
from support.frames import lossless_cut, save_frames
from support.servers import Server
from support.tables import table_file

import trainfeed

TRL_EXAMPLE = Path(__file__).parents[2] / "examples" / "trl_video.py"
TABLES = {"structs.parquet": None, "raw.arrow": None, "column.parquet": datasets.Video()}


@dataclass
class Case:
    """One row's video, or other media."""

    plain: object
    shipped: object
    dataset: str = "rows"  # Arrow gives a column one type, so a value that is not text needs a data set of its own
    column: str = "videos"


@dataclass
class Kit:
    """What a form makes its files with. No two of its videos have the same frames."""

    folder: Path  # for plain files
    root: Path  # the media_dir or ROOT_IMAGE_DIR of the shipped rows. Every archive below it is in video_archives
    s3: s3_support.S3
    web: Server
    env: dict
    numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def settings(self):
        archives = [f"{self.root}/**/*.zip", f"{self.root}/**/*.tar*"]
        return {"video_archives": archives, "video_cache_dir": str(self.folder.with_name("frames"))}

    def video(self):
        """3 s, with a key frame every 0.4 s."""
        number = next(self.numbers)
        return encode(self.folder / f"{number}.mp4", f"{H264} -g 10", range(7 * number, 7 * number + 75))

    def video_and_cut(self, start, end):
        video = self.video()
        return video, lossless_cut(video, start, end, video.with_suffix(".cut.mp4"))

    def frames_and_video(self, kept=slice(None)):
        """12 pictures, and the `kept` ones as a lossless video of 3 frames a second."""
        number = next(self.numbers)
        indices = range(90 + number, 102 + number)
        video = encode(self.folder / f"{number}.mov", "-c:v png", indices[kept], fps=3)
        return sorted(save_frames(self.folder / str(number), indices).iterdir()), video

    def image(self):
        path = self.folder / f"{(number := next(self.numbers))}.png"
        Image.fromarray(draw(number)).save(path)
        return path


@pytest.fixture
def kit(lab, s3, web, fence):
    env = {**s3.variables_for_a_run(fence), "XDG_CACHE_HOME": str(lab.folder / "cache")}
    kit = Kit(lab.folder / "plain", lab.folder / "shipped", s3, web, env)
    kit.folder.mkdir()
    kit.root.mkdir()
    lab.probe(s3_support.find_the_client)
    return kit


def videos_in_archives(kit):
    for kind in KINDS:
        video = kit.video()
        pack(kit.root / "part" / kind, {f"clips/{video.name}": video})
        name = {"plain.tar": f"./part/clips/{video.name}", "zip64.zip": f"{kit.root}/clips/{video.name}"}
        yield Case(video, name.get(kind, f"clips/{video.name}"))


def videos_on_servers(kit):
    video = kit.video()
    yield Case(video, kit.s3.put(video.name, video.read_bytes()))
    video = kit.video()
    kit.web.files["/a.mp4"] = video.read_bytes()
    yield Case(video, f"{kit.web.url}/a.mp4?Signature=hush")


def segments(kit):
    video, cut = kit.video_and_cut(0.6, 2.6)
    shutil.copy(video, kit.root)
    yield Case(cut, f"{video.name}#t=0.6,2.6")
    video, cut = kit.video_and_cut(1, 3)
    pack(kit.root / "long.tar.gz", {video.name: video})
    yield Case(cut, f"{video.name}#t=00:00:01,")
    video, cut = kit.video_and_cut(0, 2.2)
    yield Case(cut, f"{kit.s3.put(video.name, video.read_bytes())}#t=,2.2")


def frame_folders(kit):
    files, video = kit.frames_and_video()
    shutil.copytree(files[0].parent, kit.root / "loose")
    yield Case(video, "loose/#fps=3")
    files, video = kit.frames_and_video(slice(3, 10))
    pack(kit.root / "frames.zip", {f"packed/{file.name}": file for file in files})
    yield Case(video, "packed#fps=3&t=1,3.2")
    files, video = kit.frames_and_video()
    for file in files:
        kit.s3.put(f"{video.stem}/{file.name}", file.read_bytes())
    yield Case(video, f"s3://videos/{video.stem}/#fps=3")


def pictures_in_archives(kit):
    image, *frames = (kit.image() for _ in range(5))
    pack(kit.root / "pictures.tar.gz", {f"pictures/{path.name}": path for path in (image, *frames)})
    yield Case(image, f"pictures/{image.name}", column="images")
    yield Case(list(map(str, frames)), [f"pictures/{path.name}" for path in frames], "frame_lists")


def bytes_in_tables(kit):
    video = kit.video()
    yield Case(video, {"bytes": video.read_bytes(), "path": "a.mp4"}, "structs.parquet")
    video, cut = kit.video_and_cut(0.2, 2.4)
    yield Case(cut, {"bytes": video.read_bytes(), "path": "b.mp4#t=0.2,2.4"}, "structs.parquet")
    video = kit.video()
    yield Case(video, video.read_bytes(), "raw.arrow")
    video = kit.video()
    yield Case(video, {"bytes": video.read_bytes(), "path": None}, "column.parquet")


NAMED_FORMS = [videos_in_archives, videos_on_servers, segments, frame_folders]
FORMS = [*NAMED_FORMS, pictures_in_archives, bytes_in_tables]


def files_of(lab, cases, side):
    """Row N's answer is N. Both sides have their rows in the same order."""
    rows_of = {}
    for number, case in enumerate(cases):
        media = getattr(case, side)
        is_column = side == "shipped" and case.dataset == "column.parquet"
        media = media if is_column else [str(media) if isinstance(media, Path) else media]
        row = {"messages": turns(f"<{case.column[:-1]}>q", number), case.column: media}
        rows_of.setdefault(case.dataset, []).append(row)
    return [
        table_file(lab, rows, name, TABLES[name])
        if side == "shipped" and name in TABLES
        else lab.rows_file(rows, f"{side}_{name.partition('.')[0]}")
        for name, rows in rows_of.items()
    ]


def arguments_for(kit, files):
    return {
        "rows": files[0],
        "kind": "qwen3vl",
        "env": {**kit.env, "ROOT_IMAGE_DIR": str(kit.root)},
        "lf": {"dataset": ",".join(file.stem for file in files), "video_maxlen": 8, "media_dir": str(kit.root)},
        "swift": {"dataset": list(map(str, files))},
    }


def assert_same_batches(shipped, plain, cases):
    assert shipped.trained().keys() == plain.trained().keys() == set(range(len(cases)))
    ours = shipped.by_row()
    for number, batch in plain.by_row().items():
        for name, expected in batch.items():
            np.testing.assert_array_equal(ours[number][name], expected, f"{name} of {cases[number].plain}")
    assert "hush" not in shipped.log and REFUSED not in shipped.log


@pytest.mark.slow("llamafactory")
def test_every_form_trains_as_its_plain_files(lab, kit):
    cases = [case for form in FORMS for case in form(kit)]
    plain, shipped = (
        lab.train(plugin=plugin, ranks=2, dataloader_num_workers=1, **arguments_for(kit, files_of(lab, cases, side)))
        for side, plugin in (("plain", True), ("shipped", kit.settings))
    )
    assert_same_batches(shipped, plain, cases)
    assert set(shipped.trained().values()) == {1} and not shipped.lines("rows")
    assert len(plain.losses) == (len(cases) + 1) // 2
    assert shipped.losses == plain.losses


def bad_cases(kit):
    """One of each form, with its name in the ledger and part of the reason."""
    pack(kit.root / "bad.tar.gz", {"bad.mp4": b"no video"})
    (kit.root / "empty").mkdir()
    shutil.copy(kit.video(), kit.root / "short.mp4")
    causes = {
        "bad.mp4": "Invalid data",
        "s3://videos/gone.mp4": "the server has no such file",
        "short.mp4#t=4,5": "only 3 s long",
        "empty#fps=3": "no pictures",
    }
    cases = [Case(None, name) for name in causes]
    cases.append(Case(None, {"bytes": b"no video", "path": "c.mp4"}, "structs.parquet"))
    return cases, {**causes, "<row 3 of structs.parquet> c.mp4": "Invalid data"}


@pytest.mark.slow
def test_every_form_is_checked_prepared_and_sampled_fast(lab, kit):
    cases = [case for form in FORMS for case in form(kit)]
    bad, causes = bad_cases(kit)
    plugin = {**kit.settings, "video_sampling": "fast", "max_bad_rows": len(bad)}
    arguments = arguments_for(kit, files_of(lab, cases + bad, "shipped"))
    rows = arguments.pop("rows")
    checked = lab.trainfeed("check", rows, "--json", plugin=plugin, ok=False, **arguments)
    prepared = lab.trainfeed("prepare", rows, plugin=plugin, **arguments)
    run = lab.train(rows, plugin, dataloader_num_workers=1, **arguments)

    result = json.loads(next(line for line in checked.log.splitlines() if line.startswith('{"format_version"')))
    for lines in (result["rows"], run.lines("rows")):
        assert len(lines) == len(causes)
        for name, cause in causes.items():
            assert any(line["video"].endswith(name) and cause in line["why"] for line in lines), (name, lines)
    videos = {n: case for n, case in enumerate(cases) if case.column == "videos" and case.dataset != "frame_lists"}
    assert f"{len(videos)} videos decoded" in prepared.log
    assert run.trained() == dict.fromkeys(range(len(cases)), 1)
    assert len({line["video"] for line in run.lines("videos")}) == len(videos)
    assert all(line["cache_hit"] for line in run.lines("videos"))
    for text in (checked.log, prepared.log, run.log, json.dumps(run.lines("videos"))):
        assert "hush" not in text and REFUSED not in text

    # A cut has other key frames than its video, so `fast` picks others there, but from the same span.
    exact, fast = (
        lab.train(plugin={"video_sampling": sampling}, **arguments_for(kit, files_of(lab, cases, "plain"))).by_row()
        for sampling in ("exact", "fast")
    )
    for number, batch in run.by_row().items():
        if number not in videos or not videos[number].plain.name.endswith(".cut.mp4"):
            for name, expected in fast[number].items():
                np.testing.assert_array_equal(batch[name], expected, f"{name} of {cases[number].plain}")
            continue
        [seen], [asked] = barcodes_in(batch), barcodes_in(exact[number])
        assert seen != asked and asked[0] <= seen[0] and seen[-1] <= asked[-1]
        assert np.abs(np.subtract(seen, asked)).max() <= np.diff(asked).max() / 2


@pytest.mark.slow
@pytest.mark.llamafactory  # importing ms-swift changes every Trainer in the process
def test_every_form_trains_as_its_plain_files_under_attach(lab, kit):
    cases = [case for form in NAMED_FORMS for case in form(kit)]
    video = kit.video()
    datasets.Dataset.from_dict({"mp4": [video.read_bytes()]}).save_to_disk(kit.root / "table")
    cases.append(Case(video, trainfeed.refer_to_videos(datasets.load_from_disk(kit.root / "table"), "mp4")[0]["mp4"]))
    env = {**kit.env, "TRAINFEED_VIDEO_ARCHIVES": json.dumps(kit.settings["video_archives"])}
    lab.folder = kit.root  # runs start there, and a script has no media folder

    def train(side):
        rows = lab.rows_file(video_rows(*(getattr(case, side) for case in cases)), side)
        output = lab.folder / f"{side}_out"
        return lab.run(["python", TRL_EXAMPLE, lab.model("qwen3vl"), rows, output], output, env=env)

    plain, shipped = train("plain"), train("shipped")
    assert_same_batches(shipped, plain, cases)
    assert len(plain.losses) == 2 * len(cases)
    assert shipped.losses == plain.losses
