"""A pack keeps its good rows when one of its videos goes bad, and its padding is counted."""

import shutil

import numpy as np
import pytest
from support.clips import encode
from support.data import barcodes_in, numbers_in, text_rows, video_rows

pytestmark = pytest.mark.llamafactory


@pytest.mark.parametrize("neat", [pytest.param(False, marks=pytest.mark.stacks("old")), True])
def test_the_good_rows_of_a_pack_train_as_if_the_bad_one_were_not_there(lab, neat):
    videos = [encode(lab.folder / f"{n}.mp4", indices=range(100 * n, 100 * n + 20 * n + 25)) for n in range(4)]
    rows = video_rows(*videos)
    arguments = {"packing": True, "neat_packing": neat, "cutoff_len": 1024, "num_train_epochs": 2}
    [expected, _] = lab.train([rows[0], *rows[2:]], **arguments).batches()

    file = lab.rows_file(rows)
    lab.train(file, **arguments, max_steps=1)
    videos[1].write_bytes(bytes(videos[1].stat().st_size))  # its tokens are cached
    run = lab.train(file, **arguments)
    assert run.trained() == {0: 2, 2: 2, 3: 2}
    assert run.ledger("row", "action", "epoch") == [(2, "skipped", 1), (2, "skipped", 2)]
    for batch in run.batches():
        assert [frames[0] // 100 for frames in barcodes_in(batch)] == numbers_in(batch["labels"])
        assert batch.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_array_equal(batch[name], value, err_msg=name)


def spoil_when_it_is_decoded(note):
    from trainfeed import VideoError
    from trainfeed.video.open_video import Video

    original = Video.read

    def read(video, *args, **kwargs):
        if video.source.name.endswith("bad.mp4"):
            raise VideoError("Cannot read video 'bad.mp4': it is damaged", video.source.name)
        return original(video, *args, **kwargs)

    Video.read = read


@pytest.mark.slow
def test_a_streamed_pack_keeps_its_good_rows(lab):
    good = encode(lab.folder / "good.mp4", indices=range(25))
    lab.probe(spoil_when_it_is_decoded)
    rows = video_rows(good, shutil.copy(good, lab.folder / "bad.mp4"), good)
    run = lab.train(rows, packing=True, cutoff_len=1024, streaming=True, max_steps=1)
    assert run.trained() == {0: 1, 2: 1}
    assert run.ledger("row", "action") == [(2, "skipped")]


def test_the_padding_inside_a_pack_is_counted(lab):
    run = lab.train(text_rows(4), packing=True, cutoff_len=256)
    [batch], [step] = run.batches(), run.lines("steps")
    real = int(np.flatnonzero(batch["labels"][0] != -100)[-1]) + 1
    assert (step["tokens"], step["padded_tokens"]) == (real, 256)
    assert real < 250
