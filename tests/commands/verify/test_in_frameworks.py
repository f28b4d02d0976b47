"""`trainfeed verify`, on the real frameworks."""

import os
import re
import shutil
import zipfile
from types import SimpleNamespace

import pytest
from support import device, engines
from support.clips import H264, encode
from support.data import as_pairs, text_rows, video_row, video_rows
from support.lab import once_per_framework
from support.tuning import Forks, values_in

from trainfeed import cli
from trainfeed.commands.verify import command

LORA = {"lf": {"finetuning_type": "lora"}, "swift": {"tuner_type": "lora"}}


def write_config(lab, rows, plugin=True, lf=(), swift=(), **arguments):
    config = lab.config(rows, lf={"video_maxlen": 8, **dict(lf)}, swift=dict(swift), **arguments)
    config, variables = lab.switch_on(config, plugin)
    lab.environment.update(variables)
    return lab.folder / lab.write(config)


def verify(lab, rows, steps=2, ranks=1, **arguments):
    """Return the exit status, the text, and the runs: first the one with trainfeed."""
    backend = {"ddp_backend": lab.ddp_backend} if ranks > 1 else {}
    config, forks = write_config(lab, rows, **backend, **arguments), Forks(lab, ranks)
    ending = command.verify(
        command.VerifyRequest(config, steps, out=lab.folder / "logs"), cli.adapter_of(config), forks
    )
    assert not os.path.exists(values_in(config)["output_dir"])
    print("\n".join(ending.lines))
    return ending.status, "\n".join(ending.lines), forks.runs


def clips_of_lengths(lab, *seconds):
    return [encode(lab.folder / f"{n}.mp4", indices=range(n, n + 25 * length)) for n, length in enumerate(seconds)]


def rows_in_each_step(run):
    steps = run.rows_by_step().values()
    return [sorted(row for batches in step.values() for batch in batches for row in batch) for step in steps]


@once_per_framework
def ordinary(lab):
    """`verify` on ordinary files and one missing video, with dropout, saves, evaluation and caches configured."""
    rows = video_rows(*clips_of_lengths(lab, 1, 4, 2), lab.folder / "missing.mp4") + text_rows(5)[4:]
    cache, tokens = lab.folder / "frames", lab.folder / "tokens"
    arguments = {"lf": {**LORA["lf"], "tokenized_path": str(tokens)}, "swift": {**LORA["swift"]}, "lora_dropout": 0.3}
    arguments.update(gradient_accumulation_steps=2, save_strategy="steps", save_steps=1)
    held_out = lab.rows_file(text_rows(9)[7:], "held")
    arguments["lf"]["eval_dataset"], arguments["swift"]["val_dataset"] = "held", str(held_out)
    arguments.update(eval_strategy="steps", eval_steps=1)
    status, text, (ours, stock) = verify(lab, rows, steps=3, plugin={"video_cache_dir": str(cache)}, **arguments)
    steps = 3 if lab.is_swift else 2  # ms-swift keeps a filler in the bad row's place
    return SimpleNamespace(status=status, text=text, ours=ours, stock=stock, folders=[cache, tokens], steps=steps)


@pytest.mark.every_stack
def test_ordinary_files_agree_despite_dropout_and_a_bad_row(ordinary):
    text, ours, stock = ordinary.text, ordinary.ours, ordinary.stock
    assert ordinary.status == 0
    assert "The runs agree, on 1 rank (cpu), in float32." in text
    assert "trainfeed" in ours.log
    assert "[trainfeed]" not in stock.log
    assert rows_in_each_step(ours) == rows_in_each_step(stock)
    assert set(ours.trained()) == {0, 1, 2, 4}
    assert re.search(r"Left out of both runs: row 4 of .*missing.mp4", text)
    assert "Dropout was off" in text


@pytest.mark.every_stack
def test_the_table_has_the_true_figures_of_both_runs(ordinary):
    text, ours, stock = ordinary.text, ordinary.ours, ordinary.stock
    table = [line.split() for line in text.splitlines()[2:5]]
    assert [float(line[3]) for line in table] == pytest.approx(stock.losses, rel=1e-4)
    assert [float(line[4]) for line in table] == pytest.approx(ours.losses, rel=1e-4)
    assert [float(line[6]) for line in table] == pytest.approx(ours.logged("grad_norm"), rel=1e-4)
    assert sum(int(line[1]) for line in table) == sum(int(batch["attention_mask"].sum()) for batch in stock.batches())
    assert re.search(r"Peak host memory of a rank: stock [\d.]+ [MG]iB, trainfeed [\d.]+ [MG]iB", text)
    assert f"The whole run of {ordinary.steps} steps would take about " in text


@pytest.mark.every_stack
def test_verify_evaluates_nothing_and_writes_to_none_of_the_user_s_caches(ordinary):
    assert not ordinary.ours.batches("eval") + ordinary.stock.batches("eval")
    assert not [folder for folder in ordinary.folders if folder.exists()]


@pytest.mark.slow("swift")
def test_two_ranks_of_the_simulated_device_agree_while_rows_move_between_them(lab):
    device.use_device(lab)
    rows = video_rows(*clips_of_lengths(lab, 1, 4, 1, 4, 2, 3, 1))  # the ranks do not divide them
    arguments = {"gradient_accumulation_steps": 2, "bf16": True, "plugin": {"balance_steps": True}, **LORA}
    status, text, (ours, stock) = verify(lab, rows, ranks=2, **arguments)
    assert status == 0
    assert f"The runs agree, on 2 ranks ({device.TYPE}), in bf16." in text
    assert "Peak device memory" in text
    assert rows_in_each_step(ours) == rows_in_each_step(stock)
    assert ours.rows_by_step() != stock.rows_by_step()


@pytest.mark.slow
def test_stock_is_given_the_order_of_group_by_video(lab):
    rows = video_rows(*clips_of_lengths(lab, 1, 2, 1) * 4)
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "plugin": {"group_by_video": 4}}
    status, _, (ours, stock) = verify(lab, rows, **arguments)
    assert status == 0
    assert rows_in_each_step(ours) == rows_in_each_step(stock)
    assert (len(ours.batches()), len(stock.batches())) == (2, 8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two ranks", "fp16", "packing", "pairs", "resized", "deepspeed"])
def test_other_kinds_of_run_agree(lab, kind):
    rows, arguments = video_rows(*clips_of_lengths(lab, 1, 4, 1, 4, 2, 3, 1)), {}
    if kind == "two ranks":
        arguments = {"ranks": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    elif kind == "fp16":
        device.use_device(lab)
        arguments = {"fp16": True, **LORA}
    elif kind == "packing":
        lab.environment["SPY_PLANT"] = '{"no_flash_attention": true}' if lab.is_swift else "{}"
        arguments = {"packing": True, "lf": {"cutoff_len": 512, "neat_packing": True}, "swift": {"max_length": 512}}
    elif kind == "deepspeed":
        engines.use_side_packages(lab, "deepspeed")
        arguments = {"ranks": 2, "gradient_accumulation_steps": 2, **engines.zero(lab, 3)}
    elif kind == "pairs":
        rows = as_pairs(lab.framework, rows)
        arguments = {"lf": {"stage": "dpo", **LORA["lf"]}, "swift": {"rlhf_type": "dpo", **LORA["swift"]}}
    else:
        rows = video_rows(encode(lab.folder / "large.mp4", indices=range(100), size=(426, 240)))
        arguments = {"lf": {"video_max_pixels": 20_000}, "swift": {"model_kwargs": {"video_max_token_num": 20}}}
    status, text, _ = verify(lab, rows, **arguments)
    assert status == 0
    assert not re.search(r"\b(nan|inf)\b", text)
    assert kind != "pairs" or re.search(r"Tokens computed: \d+ of the [\d,]+ in trainfeed's batches", text)


@pytest.mark.slow("swift")
def test_a_planted_wrong_frame_is_found_and_its_row_named(lab):
    def give_the_next_frame_once(note):
        from trainfeed.video.open_video import Video

        read = Video.read

        def read_wrongly(video, frames, *args):
            frames = frames.copy()
            frames[5:6] += video.source.name.endswith("1.mp4")
            return read(video, frames, *args)

        Video.read = read_wrongly

    lab.probe(give_the_next_frame_once)
    status, text, _ = verify(lab, video_rows(*clips_of_lengths(lab, 4, 4, 4)), steps=3)
    assert status == 1
    assert re.search(r"first sample to differ is row 2 of .*pixel_values_videos differs, first near frame 5 of 8", text)
    assert "No known bug in stock and no setting explains this" in text
    assert "Different: 1 of 3 samples" in text


@pytest.mark.slow
def test_stock_s_time_positions_for_qwen2_5_vl_are_named(lab, clip):
    status, text, _ = verify(lab, video_rows(clip), steps=1, kind="qwen25vl")
    assert status == 1
    assert "Known bug in stock: this version of transformers gives Qwen2-VL's or Qwen2.5-VL's frames" in text


@pytest.mark.slow("swift")
def test_a_wrong_loss_on_the_right_rows_is_found(lab):
    def weigh_the_loss_wrongly(note):
        from trainfeed.trainer.step import losses

        losses.training_scale = lambda *_: 1.1

    lab.probe(weigh_the_loss_wrongly)
    status, text, _ = verify(lab, text_rows(3))
    assert status == 1
    assert re.search(r"Each row is the same in both runs, but the loss of step 1 is .* starts with row \d of", text)


@pytest.mark.llamafactory
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("h264.mkv", "no true frame count"),
        pytest.param("rotate_90.mp4", "ignores the rotation", marks=pytest.mark.slow),
        pytest.param("vfr.mp4", "variable frame rate", marks=pytest.mark.slow),
        pytest.param("bt709_limited.mp4", "wrong colors", marks=pytest.mark.slow),
        pytest.param("cut_copy.mp4", "cut without re-encoding", marks=pytest.mark.slow),
    ],
)
def test_a_known_bug_in_stock_is_named(lab, clip, clips, name, cause):
    status, text, _ = verify(lab, video_rows(clip, clips / name), lf={"disable_shuffling": True, "video_maxlen": 16})
    assert status == 1
    assert re.search(rf"first sample to differ is row 2 of .*, in step 2: .*\n  Known bug in stock: .*{cause}", text)


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param("video_sampling", marks=pytest.mark.slow("llamafactory")),
        pytest.param("video_cache_format", marks=pytest.mark.slow),
        pytest.param("fit_videos", marks=pytest.mark.slow),
    ],
)
def test_a_setting_that_changes_a_row_is_named(lab, setting):
    plugin, arguments = {
        "video_sampling": ({"video_sampling": "fast"}, {}),
        "video_cache_format": ({"video_cache_format": "jpeg", "video_cache_dir": str(lab.folder / "frames")}, {}),
        "fit_videos": ({"fit_videos": True}, {"lf": {"cutoff_len": 160}, "swift": {"max_length": 160}}),
    }[setting]
    clip = encode(lab.folder / "grainy.mp4", f"{H264} -vf noise=alls=30")  # JPEG would keep flat colors
    status, text, _ = verify(lab, video_rows(clip), steps=1, plugin=plugin, **arguments)
    assert status == 1
    assert re.search(rf"first sample to differ is row 1 of .*\n  Setting: {setting}", text)


@pytest.mark.parametrize("planted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_data_that_stock_cannot_read_is_compared_with_the_plain_reader(lab, clip, planted):
    def spoil_frames_that_were_found_by_seeking(note):
        from trainfeed.video import open_video

        decode = open_video.Decoders

        def decode_wrongly(track, packets, runs, new_sink, *rest):
            sink, frames = new_sink(), []

            def stuck(position, frame):
                frames.append(frame)
                sink(position, frames[0])

            return decode(track, packets, runs, lambda: stuck, *rest)

        open_video.Decoders = decode_wrongly

    with zipfile.ZipFile(archive := lab.folder / "videos.zip", "w") as file:
        file.write(clip, "packed.mp4")
    (media := lab.folder / "media").mkdir()
    shutil.copy(clip, media / "long.mp4")
    lab.environment["ROOT_IMAGE_DIR"] = str(media)
    if planted:
        lab.probe(spoil_frames_that_were_found_by_seeking)
    rows = [video_row(0, "packed.mp4"), video_row(1, "long.mp4#t=2,6")]
    status, text, runs = verify(lab, rows, plugin={"video_archives": str(archive)}, lf={"media_dir": str(media)})
    assert status == int(planted)
    assert text.startswith("Stock cannot read this data: row ")
    assert [set(run.trained()) for run in runs] == [{0, 1}] * 2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_command_starts_real_ranks_and_keeps_its_progress_off_standard_output(lab, clip):
    config = write_config(lab, video_rows(clip, clip, clip), ddp_backend="gloo")
    script = f"trainfeed verify {config} --steps 2 > result.txt"
    run = lab.run(["bash", "-c", script], ranks=2, real=True)
    assert (lab.folder / "result.txt").read_text().endswith("The runs agree, on 2 ranks (cpu), in float32.\n")
    assert re.search(r"Running 2 steps without trainfeed\n.*loading the model and the data \(.* so far\)", run.log)
