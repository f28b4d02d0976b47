"""The rules, on supplied readings."""

import tracemalloc

import pytest

from trainfeed import TrainfeedError
from trainfeed.report import page, summary
from trainfeed.report.digest import Digest
from trainfeed.rows.notes import HELD_OUT
from trainfeed.rows.totals import EpochSummary
from trainfeed.runtime import json_files

HEALTHY_GPU = {
    "gpu_use": 96,
    "gpu_memory_gib": 72,
    "gpu_total_gib": 80,
    "cpu_idle": 60,
    "iowait": 0,
    "swap_gib": 0,
    "swap_total_gib": 8,
}


@pytest.fixture
def judge(tmp_path):
    def judge(
        wait=0.01, compute=2.0, build=0.5, readings=(HEALTHY_GPU,), rows=(), videos=(), framework="ms-swift", **facts
    ):
        step = {"data_wait_s": wait, "data_wait_mean_s": wait, "compute_s": compute, "other_s": 0, "build_s": build}
        steps = [{"step": number, **step, "wall_s": wait + compute, "samples": 8} for number in range(1, 21)]
        logs = {
            "steps": steps,
            "resources": [{"step": 1, **reading} for reading in readings],
            "rows": rows,
            "videos": videos,
        }
        for name, lines in logs.items():
            json_files.Log(tmp_path / f"{name}.jsonl").append(lines)
        run = {
            "model": {"device": "cuda", "attention": "flash_attention_2", "recomputation": "full"},
            "loader": {"workers": 4, "prefetch": 2},
            "plan": {"accumulation": 4, "total_steps": 100, "ranks": 1},
            "machine": {"ranks": 1, "cores_per_rank": 14},
        }
        run.update({group: {**run.get(group, {}), **values} for group, values in facts.items()})
        json_files.write(tmp_path / "run.json", {"framework": framework, "status": "finished", **run})
        return summary.load(tmp_path)

    return judge


def by_cause(result):
    return {finding["cause"]: " ".join(finding["evidence"] + finding["advice"]) for finding in result["findings"]}


def test_a_healthy_run_gets_no_finding(judge):
    result = judge()
    assert (result["findings"], result["verdict"]["cause"]) == ([], "compute")


def test_the_team_with_idle_gpus(judge):
    shared = {
        "gpu_memory_gib": 34,
        "gpu_total_gib": 49,
        "cpu_idle": 90,
        "iowait": 1,
        "swap_gib": 8,
        "swap_total_gib": 8,
    }
    readings = [{**shared, "gpu_use": use} for use in (19, 23, 27)]
    result = judge(6, 2, 30, readings, framework="Megatron-SWIFT", model={"attention": "unfused"})
    found = by_cause(result)
    assert list(found) == ["data_bound", "recomputation", "attention", "spare_memory", "swap"]
    assert "the disk is not the cause" in found["data_bound"]
    assert "dataloader_num_workers: 13" in found["data_bound"]
    assert "34 of 49 GiB" in found["spare_memory"]
    assert "micro_batch_size" in found["spare_memory"]
    assert "recompute_granularity: selective" in found["recomputation"]
    assert "attention_backend: flash" in found["attention"]


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        ({"model": {"attention": "eager"}, "framework": "LLaMA-Factory"}, "attention", "flash_attn: fa2"),
        ({"model": {"slow_conv3d": True}}, "conv3d", "TRAINFEED_LINEAR_PATCH_EMBEDDING=true"),
        ({"model": {"missing_kernels": ["causal-conv1d"]}}, "kernels", "pip install causal-conv1d"),
        ({"phases": {"dataset_map": 900}, "framework": "LLaMA-Factory"}, "dataset_map", "preprocessing_num_workers"),
        ({"wait": 1, "build": 4, "plan": {"accumulation": 32}}, "prefetch", "dataloader_prefetch_factor: 8"),
        (
            {"rows": [{"action": "dropped", "reason": "drop_last", "why": "", "epoch": 1}]},
            "rows_lost",
            "1 dropped: drop_last",
        ),
    ],
)
def test_each_cause_alone(judge, case, cause, advice):
    found = by_cause(judge(**case))
    assert list(found) == [cause]
    assert advice in found[cause]


def read(name, decode_s=1.0):
    about = {"codec": "h264", "duration_s": 300, "width": 1280, "height": 720, "frames": 16, "cache_hit": False}
    return {"video": name, **about, "open_s": 0.0, "decode_s": decode_s, "resize_s": 0.0, "fast_share": 0.1}


def test_data_bound_advice_says_what_each_remedy_is_worth(judge):
    case = {"loader": {"workers": 1}, "machine": {"cores_per_rank": 2}, "framework": "LLaMA-Factory"}
    (finding,) = judge(3, 1, 4, videos=[read(f"{n}.mp4") for n in range(60)], **case)["findings"]
    assert [text.split(": about ")[1] for text in finding["advice"]] == [
        "75% less time a step.",
        "68% less time a step.",
    ]
    assert "trainfeed: {video_sampling: fast}" in finding["advice"][1]


def test_users_text_stays_text_and_the_page_needs_no_network(judge):
    hostile = "</td><script src='//x'></script>\x1b[2J.mp4"
    rows = [{"action": "skipped", "reason": "unreadable video", "epoch": 1, "file": hostile, "why": hostile}]
    result = judge(
        3, videos=[read(hostile, 60), *[read("b.mp4", 0.1)] * 9], rows=rows, options={"prompt": hostile[:-8]}
    )
    html = page.render(result)
    assert result["verdict"]["cause"] == "slow_files"
    assert "&lt;script" in html
    assert not [text for text in ("<script", "\x1b", "href=", "url(", "https:") if text in html]


def test_a_stopped_run_is_not_shown_as_failed(judge):
    html = page.render({**judge(), "status": "stopped", "error": "SIGTERM"})
    assert "The run was stopped" in html
    assert "failed" not in html


def test_rows_held_out_or_flagged_are_not_lost_and_hide_no_other_line(judge):
    held_out = {"action": "dropped", "reason": HELD_OUT, "why": HELD_OUT, "epoch": None, "row": 7, "rows": 3}
    flagged = {"action": "flagged", "reason": "HDR video", "why": "pale", "epoch": 1}
    result = judge(rows=[*[held_out] * 100, flagged])
    assert result["findings"] == []
    assert [count["rows"] for count in result["rows"]["counts"]] == [300, 1]
    assert "7 and the next 2" in page.render(result)
    absent = {"action": "skipped", "reason": "unreadable video", "why": "gone", "epoch": 1, "fault": "absent"}
    result = judge(rows=[absent])
    assert result["findings"][0]["title"] == "An epoch misses 1 row"
    assert "gone <small>(absent)" in page.render(result)


def test_every_epoch_is_in_the_totals_and_the_last_are_listed(judge, tmp_path):
    assert judge()["epochs"] == {"count": 0, "totals": {}, "last": []}
    epochs = [EpochSummary(epoch, epoch < 500, 29, 26, 2, 1, 0, 0, 0, 3) for epoch in range(1, 501)]
    json_files.Log(tmp_path / "epochs.jsonl").append({"step": 1, **vars(epoch)} for epoch in epochs)
    result = judge()
    totals = {"trained": 13_000, "skipped": 1000, "dropped": 500, "cut": 0, "damaged": 0, "repeated": 0}
    assert result["epochs"] == {
        "count": 500,
        "totals": {**totals, "fillers": 1500},
        "last": [vars(epoch) for epoch in epochs[-20:]],
    }
    html = page.render(result)
    assert "<td>500, in part</td><td>29</td><td>26</td>" in html
    assert "<td>All 500</td><td></td><td>13,000</td>" in html


def test_memory_does_not_grow_with_the_steps(tmp_path):
    digest, log, sizes = Digest(tmp_path), json_files.Log(tmp_path / "steps.jsonl"), []
    tracemalloc.start()
    for start in (0, 10_000):
        log.append({"step": start + n, "data_wait_s": 1, "compute_s": 2, "other_s": 0} for n in range(10_000))
        json_files.Log(tmp_path / "videos.jsonl").append(read(f"{start + n}.mp4") for n in range(2000))
        digest.update()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 200_000
    assert digest.all.sums["compute_s"] == 40_000


def test_a_folder_without_a_run_or_from_a_newer_release_is_explained(tmp_path):
    with pytest.raises(TrainfeedError, match="holds no trainfeed run"):
        summary.find_run(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(TrainfeedError, match="from a newer trainfeed"):
        summary.load(tmp_path)
