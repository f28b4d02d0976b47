"""What `trainfeed show` does without a framework: its arguments, and the bounds on its page."""

import base64
import io
import os
import random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image
from support.lab import FRAMEWORKS

from trainfeed import cli
from trainfeed.commands.show import command, media, selection, text
from trainfeed.commands.show.media import embed
from trainfeed.errors import TrainfeedError
from trainfeed.report import templates
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import RowCatalog


def names(rows, *sources):
    catalog = RowCatalog(list(sources))
    return [catalog.name(row) for row in selection.ids_of(selection.parse(rows), catalog)]


def test_rows_are_those_that_check_names(tmp_path):
    a, b = DataSource("data/a.jsonl", 9), DataSource("data/ba.jsonl", 2)
    assert names("2, 9,2", a, b) == ["row 2 of 'data/a.jsonl'", "row 2 of 'data/ba.jsonl'", "row 9 of 'data/a.jsonl'"]
    assert names("a.jsonl:1-2,4", a, b) == [f"row {number} of 'data/a.jsonl'" for number in (1, 2, 4)]

    files = [str(tmp_path / f"{name}.parquet") for name in "xy"]
    for file in files:
        pyarrow.parquet.write_table(pa.table({"text": ["a", "b", "c"]}), file)
    assert names("y.parquet:2", a, DataSource(str(tmp_path), 6, files, "parquet")) == [f"row 2 of {files[1]!r}"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        *((rows, "counted from 1") for rows in ("", "0", "-1", "1,,2", "5-3", "1.5", "a.jsonl", "9" * 5000)),
        ("1-999999999999", "more than 20 rows"),
        ("10", r"no row 10 in 'a.jsonl' \(9 rows\), 'https://host/b.jsonl\?...\w*' \(9 rows\)"),
        ("c.jsonl:1", "names 'c.jsonl', but the data is 'a.jsonl'"),
        ("1-9", "names 27 rows.*as in a.jsonl:1"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_rows_are_explained(rows, message):
    with pytest.raises(TrainfeedError, match=message):
        names(rows, *(DataSource(name, 9) for name in ("a.jsonl", "https://host/b.jsonl?token=SECRET", "d.jsonl")))


def test_out_replaces_only_an_earlier_page(tmp_path, capsys):
    written = "model: m" if FRAMEWORKS == ["swift"] else "model_name_or_path: m"
    (config := tmp_path / "c.yaml").write_text(written)
    (tmp_path / "link.html").symlink_to(config)
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    refused = {
        **dict.fromkeys(("c.yaml", "link.html", "pipe"), "is left alone"),
        **dict.fromkeys(("c.yaml/page.html", "x" * 300, "loop"), "Cannot write"),
        ".": "is a folder",
    }
    for name, message in refused.items():
        assert cli.main(["show", str(config), "--out", str(tmp_path / name)]) == 2
        assert message in capsys.readouterr().err
    assert config.read_text() == written

    out = tmp_path / "new" / "page.html"
    for name in ("first", "second"):
        command.write_page(out, templates.render("commands/show/show.html.j2", config=name, rows=[]))
    assert "second" in out.read_text()


@pytest.mark.parametrize("size", [(32, 32), (300, 500), (1700, 40)])
@pytest.mark.parametrize("most_bytes", [3_000, 60_000])
def test_a_picture_keeps_within_its_bytes_and_says_what_that_cost(size, most_bytes):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    picture = embed(pixels, most_bytes)
    shown = np.array(Image.open(io.BytesIO(base64.b64decode(picture.address.partition(",")[2]))))
    assert len(picture.address) <= most_bytes
    assert picture.is_smaller == (shown.shape != pixels.shape)
    assert picture.is_exact == np.array_equal(shown, pixels)


@pytest.mark.contract
@pytest.mark.parametrize("name", ["Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor", "LlavaNextVideoVideoProcessor"])
def test_a_processors_layout_is_undone_exactly(name):
    import transformers

    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    processor, rng = getattr(transformers, name)(), np.random.default_rng(0)
    videos = rng.integers(0, 256, (2, 4, 224, 448, 3), np.uint8)
    as_given = {"do_resize": False, "do_center_crop": False, "do_sample_frames": False}
    batch = processor(videos=list(videos), return_tensors="pt", **as_given)
    found = media.pictures_in(batch, "video", SimpleNamespace(video_processor=processor))
    np.testing.assert_array_equal([[video.at(at) for at in range(video.count)] for video in found], videos)


def test_any_text_is_bounded_and_keeps_its_counts_and_its_end():
    rng = random.Random(0)
    for _ in range(100):
        pieces = []
        for at in range(rng.choice([1, 3, 30, 300])):
            length = rng.choice([1, 20, 90, 9000])
            pieces.append(text.Piece(rng.choice("abc") * length, length, None, at % 2))
            pieces += [text.Piece("", 4, "video")] * rng.randrange(2)
        pieces.append(text.Piece("the end", 7, None, 0.5))
        sequence = text.sequence_of("", pieces, True)
        shown = [piece for piece in sequence.pieces if not piece.is_gap]
        assert sum(len(piece.text) for piece in shown) <= 8000
        assert (shown == pieces) == (shown == sequence.pieces)
        assert shown[-1] == pieces[-1]
        assert sequence.length == sum(piece.tokens for piece in pieces)


def test_only_urls_lose_their_secrets():
    given = "Why?x=1 see https://me:SECRET@host/a.mp4?sig=SECRET#t=1 \x1b[2J\u202e\n好"
    assert text.quoted(given) == "Why?x=1 see https://host/a.mp4?...#t=1 \\x1b[2J\\u202e\n好"
