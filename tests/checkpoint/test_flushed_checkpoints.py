"""What is on the disk at each point of a save, as the calls to fsync show it."""

import errno
import json
import os
from pathlib import Path

import pytest
from support import toy
from support.data import text_rows

from trainfeed.checkpoint.atomic import MARK
from trainfeed.runtime import json_files


def watch_flushes(note):
    """Record each flush: the node, the path, and the names in that path's folder at the time."""
    import os

    fsync = os.fsync

    def noted(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        names = os.listdir(path if os.path.isdir(path) else os.path.dirname(path))
        note([int(os.environ.get("RANK", 0)), path, names])
        fsync(descriptor)

    os.fsync = noted


def assert_flushed_in_order(flushes, checkpoint, nodes):
    own = [(node, Path(path), names) for node, path, names in flushes if Path(path).is_relative_to(checkpoint)]
    assert own[:2] == [(0, checkpoint / MARK, [MARK]), (0, checkpoint, [MARK])], "the mark is there before any file"
    assert own[-1][:2] == (0, checkpoint) and MARK not in own[-1][2]
    assert all(MARK in names for _, path, names in own[:-1] if checkpoint in (path, path.parent))
    for node in range(nodes):
        assert {path for by, path, _ in own[:-1] if by == node} >= {checkpoint, *checkpoint.rglob("*")}


def test_every_file_of_a_checkpoint_is_flushed_before_its_mark_goes(lab):
    lab.probe(watch_flushes)
    run = lab.train(text_rows(2), save_strategy="steps", save_steps=2)
    assert_flushed_in_order(run.notes, run.output / "checkpoint-2", nodes=1)


def test_each_node_flushes_a_shared_folder(tmp_path):
    def as_two_nodes(trainer):
        def note(flush):
            with open(tmp_path / "flushes", "a") as file:
                file.write(json.dumps(flush) + "\n")

        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        watch_flushes(note)

    run = toy.train(tmp_path, toy.Rows(4), 2, prepare=as_two_nodes, stop_at=1)
    flushes = [json.loads(line) for line in (tmp_path / "flushes").read_text().splitlines()]
    assert (run.checkpoint / "rng_state_1.pth").exists()
    assert_flushed_in_order(flushes, run.checkpoint, nodes=2)


@pytest.mark.parametrize(("code", "is_complete"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_storage_without_fsync_still_saves_and_lost_data_keeps_the_mark(tmp_path, code, is_complete):
    def fail(descriptor):
        if is_complete or os.readlink(f"/proc/self/fd/{descriptor}").endswith("optimizer.pt"):
            raise OSError(code, os.strerror(code))

    run = toy.train(tmp_path, toy.Rows(2), prepare=lambda _: setattr(os, "fsync", fail), stop_at=1, ok=is_complete)
    assert (run.checkpoint / MARK).exists() != is_complete
    assert is_complete or f"Input/output error: '{run.checkpoint / 'optimizer.pt'}'" in run.log


def test_a_document_is_flushed_before_it_gets_its_name(tmp_path, monkeypatch):
    flushes = []
    monkeypatch.setattr(os, "fsync", os.fsync)  # so that it is restored
    watch_flushes(flushes.append)
    json_files.write(tmp_path / "a.json", {})
    (_, part, before), (_, folder, after) = flushes
    assert (before, Path(folder), after) == ([Path(part).name], tmp_path, ["a.json"])
