"""Templates that decode video without our reader, as LLaMA-Factory's MOSS-VL plugin and ms-swift's Keye do."""

import pytest
from PIL import Image
from support.clips import draw, encode
from support.data import video_rows
from support.engines import IN_ORDER

BYPASSED = "The stock video reader stays in use, because this model's template does not read video through trainfeed"


def register_a_template_with_its_own_reader(note):
    import copy
    import os

    import av

    def frames_of(video):
        with av.open(video) as container:
            return [frame.to_image() for frame in container.decode(video=0)][:4]

    if os.environ["LAB_FRAMEWORK"] == "swift":
        from swift.template import TEMPLATE_MAPPING, register_template

        meta = copy.copy(TEMPLATE_MAPPING["qwen2_5_vl"])

        class Own(meta.template_cls):
            def replace_tag(self, media_type, index, inputs):
                inputs.videos[index] = frames_of(inputs.videos[index])
                return super().replace_tag(media_type, index, inputs)

        meta.template_type, meta.template_cls = "own", Own
        register_template(meta)
        return

    from llamafactory.data import mm_plugin
    from llamafactory.data.template import TEMPLATES

    def decoded(videos):
        return [frames_of(video) for video in videos]

    class Own(mm_plugin.Qwen2VLPlugin):
        def process_messages(self, messages, images, videos, *rest):
            return super().process_messages(messages, images, decoded(videos), *rest)

        def get_mm_inputs(self, images, videos, *rest):
            return super().get_mm_inputs(images, decoded(videos), *rest)

    mm_plugin.Own, Own.__module__, Own.__qualname__ = Own, mm_plugin.__name__, "Own"  # for pickle
    TEMPLATES["own"] = copy.copy(TEMPLATES["qwen2_vl"])
    TEMPLATES["own"].mm_plugin = Own("<|image_pad|>", "<|video_pad|>", None)


@pytest.fixture
def train(lab):
    lab.probe(register_a_template_with_its_own_reader)
    lab.arguments["dataloader_num_workers"] = 0  # plain PyAV 18 hangs in a fork of a process that has used it
    return lambda rows, *plugin, **more: lab.train(rows, *plugin, kind="qwen25vl", template="own", **more)


@pytest.fixture
def short(tmp_path):
    return encode(tmp_path / "short.mp4", indices=range(50))


def test_the_run_says_so_and_refuses_segments_but_trains_whole_videos(lab, train, short, web):
    web.files["/a.mp4"] = short.read_bytes()
    rows = video_rows(short, f"{web.url}/a.mp4#t=1,2", f"{short}#t=1,2", f"{web.url}/a.mp4")
    run = train(rows, {"max_bad_rows": 2})
    assert run.trained() == {0: 1, 3: 1}
    details = dict(run.ledger("row", "why"))
    assert len(details) == 2 and all("#t=1,2" in detail for detail in details.values())
    assert "only trainfeed's reader knows the part after '#'" in details[min(details)]
    assert BYPASSED in run.log
    assert "sampling\n" not in run.log and "sampling)" not in run.log
    assert not run.lines("videos")


@pytest.mark.slow("swift")
def test_a_setting_of_the_reader_ends_the_run(train, short):
    run = train(video_rows(short), {"video_sampling": "fast"}, ok=False)
    assert "video_sampling cannot apply, because this model's template does not read video" in run.log
    assert not run.losses


@pytest.mark.slow
def test_the_stock_reader_is_not_given_a_segment_of_a_url(lab, short, web):
    web.files["/a.mp4"] = short.read_bytes()
    run = lab.train(video_rows(short, f"{web.url}/a.mp4#t=1,2"), {"video_backend": "stock"})
    assert run.trained() == {0: 1}


@pytest.mark.slow
@pytest.mark.swift
def test_a_list_of_frames_is_no_sign_of_another_reader(lab, short):
    for number in range(2):
        Image.fromarray(draw(number)).save(lab.folder / f"{number}.png")
    rows = video_rows(short, short)
    rows[0]["videos"] = [[str(lab.folder / f"{number}.png") for number in range(2)]]
    files = [lab.rows_file([row], name) for row, name in zip(rows, ("lists", "files"), strict=True)]
    joined = {**IN_ORDER["swift"], "dataset": list(map(str, files))}  # joining the two turns the list into a text
    run = lab.train(files[0], {"video_sampling": "fast"}, swift=joined)
    assert run.trained() == {0: 1, 1: 1}
    assert "the framework's own reader" not in run.log
