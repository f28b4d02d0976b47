"""One run whose rows hold every form that a data set ships in, against one run on the plain files."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.archives import KINDS, pack
from support.clips import draw, encode
from support.data import turns


@dataclass
class Case:
    """One row's media, by column."""

    plain: dict
    shipped: dict
    dataset: str = "rows"  # Arrow gives a column one type, so a value that is not text needs a data set of its own


@dataclass
class Kit:
    """What a form makes its files with. Only the run on the shipped forms gets `settings` and `env`."""

    folder: Path  # for plain files
    root: Path  # that run's media_dir or ROOT_IMAGE_DIR. Every archive below it is in video_archives
    request: pytest.FixtureRequest
    settings: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    numbers: itertools.count = field(default_factory=itertools.count)

    def video(self):
        """2 s, with frames that no other video here has."""
        number = next(self.numbers)
        return encode(self.folder / f"{number}.mp4", indices=range(7 * number, 7 * number + 50))

    def image(self):
        path = self.folder / f"{(number := next(self.numbers))}.png"
        Image.fromarray(draw(number)).save(path)
        return path


def videos_in_archives(kit):
    for kind in KINDS:
        video = kit.video()
        pack(kit.root / "part" / kind, {f"clips/{video.name}": video})
        name = {"plain.tar": f"./part/clips/{video.name}", "zip64.zip": f"{kit.root}/clips/{video.name}"}
        yield Case({"videos": [str(video)]}, {"videos": [name.get(kind, f"clips/{video.name}")]})


def pictures_in_archives(kit):
    image, *frames = (kit.image() for _ in range(5))
    pack(kit.root / "pictures.tar.gz", {f"pictures/{path.name}": path for path in (image, *frames)})
    yield Case({"images": [str(image)]}, {"images": [f"pictures/{image.name}"]})
    listed = [f"pictures/{path.name}" for path in frames]
    yield Case({"videos": [list(map(str, frames))]}, {"videos": [listed]}, "frame_lists")


FORMS = [
    videos_in_archives,
    pictures_in_archives,
]


def train(lab, cases, side, plugin, root="", env=None):
    datasets = {}
    for number, case in enumerate(cases):
        media = getattr(case, side)
        tags = "".join(f"<{column[:-1]}>" * len(files) for column, files in media.items())
        datasets.setdefault(case.dataset, []).append({"messages": turns(f"{tags}q", number), **media})
    files = [lab.rows_file(rows, f"{side}_{name}") for name, rows in datasets.items()]
    return lab.train(
        files[0],
        plugin,
        ranks=2,
        kind="qwen3vl",
        dataloader_num_workers=1,
        env={**(env or {}), **({"ROOT_IMAGE_DIR": str(root)} if root else {})},
        lf={"dataset": ",".join(file.stem for file in files), "video_maxlen": 8, "media_dir": str(root) or None},
        swift={"dataset": list(map(str, files))},
    )


def test_every_form_trains_as_its_plain_files(lab, request):
    kit = Kit(lab.folder / "plain", lab.folder / "shipped", request)
    kit.folder.mkdir()
    kit.root.mkdir()
    cases = [case for form in FORMS for case in form(kit)]
    archives = [f"{kit.root}/**/*.zip", f"{kit.root}/**/*.tar*"]
    settings = {"video_archives": archives, "video_cache_dir": str(lab.folder / "frames"), **kit.settings}
    plain = train(lab, cases, "plain", True)
    shipped = train(lab, cases, "shipped", settings, kit.root, {"XDG_CACHE_HOME": str(lab.folder / "cache"), **kit.env})

    assert shipped.trained() == plain.trained() == dict.fromkeys(range(len(cases)), 1)
    assert not [line for line in shipped.lines("rows") if line["action"] != "flagged"]
    for number, batch in plain.by_row().items():
        for name, expected in batch.items():
            np.testing.assert_array_equal(shipped.by_row()[number][name], expected, f"{name} of {cases[number]}")
    assert len(plain.losses) == (len(cases) + 1) // 2
    assert shipped.losses == plain.losses
