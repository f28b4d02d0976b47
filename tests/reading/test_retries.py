"""Waiting for storage, for any kind of file."""

import errno
import multiprocessing
import time
from types import SimpleNamespace

import pytest

from trainfeed.reading import retries
from trainfeed.reading.session import ReadingSession
from trainfeed.settings import Settings
from trainfeed.video.sources.read_errors import fault_of


class Clock:
    """A fake clock. Sleeping advances it at once, and runs `on_sleep`."""

    def __init__(self):
        self.pauses = []
        self.on_sleep = lambda: None

    def monotonic(self):
        return time.monotonic() + sum(self.pauses)

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.on_sleep()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=clock.monotonic, sleep=clock.sleep))
    return clock


@pytest.fixture
def session():
    with ReadingSession(Settings.load({"video_backend": "stock"}, {})) as session:
        yield session


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mount" / "media" / "a.png"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"a")
    return path


def read(session, path):
    return session.retries.run(str(path), path.read_bytes)


def failing(times, error):
    errors = [error] * times

    def work():
        if errors:
            raise errors.pop()
        return "done"

    return work


def test_it_backs_off_and_says_so_once(session, clock, capsys):
    for _ in range(3):
        assert session.retries.run("a.png", failing(3, OSError(errno.EIO, "Input/output error"))) == "done"
    assert clock.pauses == [0.1, 0.2, 0.4] * 3
    waiting, back = capsys.readouterr().err.splitlines()
    assert "for 'a.png': Input/output error" in waiting
    assert "'a.png' is back after" in back
    session.retries.run(
        "b.png", failing(12, OSError(errno.EIO, "Input/output error"))
    )  # a long wait is always reported
    assert capsys.readouterr().err.count("'b.png'") == 2


def test_an_error_that_lasts_takes_the_timeout_and_is_still_transient(session, clock):
    with pytest.raises(TimeoutError, match=r"Stale.*video_timeout, 120 s.*a\.png") as caught:
        session.retries.run("a.png", failing(1000, OSError(errno.ESTALE, "Stale file handle")))
    assert fault_of(caught.value) == "passing"
    assert 110 < sum(clock.pauses) <= 120


def test_bad_files_absent_files_and_folders_never_seen_cost_no_wait(session, clock, file):
    read(session, file)
    (file.parent / "empty").mkdir()
    for name in ("b.png", "empty/b.png", "a.png/b.png", *(f"{number}/deep/b.png" for number in range(200))):
        with pytest.raises((FileNotFoundError, NotADirectoryError)):
            read(session, file.parent / name)
    with pytest.raises(ValueError, match="no picture"):
        session.retries.run(str(file), failing(1, ValueError("no picture")))
    assert not clock.pauses


@pytest.mark.parametrize("through_link", [False, True])
@pytest.mark.parametrize("leaves_mount_point", [False, True])
@pytest.mark.parametrize("level", [0, 1])
def test_storage_that_went_away_is_waited_for(session, clock, file, tmp_path, level, leaves_mount_point, through_link):
    folder = file.parents[level]
    if through_link:
        (tmp_path / "link.png").symlink_to(file)
        file = tmp_path / "link.png"
    read(session, file)
    away = folder.rename(tmp_path / "away")
    if leaves_mount_point:
        folder.mkdir()
    with pytest.raises(TimeoutError, match="is gone or empty"):
        read(session, file)
    clock.on_sleep = lambda: away.rename(folder)
    assert read(session, file) == b"a"


def test_what_a_worker_has_seen_outlives_it(session, clock, file, tmp_path):
    worker = multiprocessing.get_context("fork").Process(target=read, args=(session, file))
    worker.start()
    worker.join()
    away = file.parent.rename(tmp_path / "away")
    clock.on_sleep = lambda: away.rename(file.parent)
    assert read(session, file) == b"a"


def test_storage_that_is_back_before_it_is_looked_at_costs_nothing(session, clock, file):
    assert session.retries.run(str(file), failing(1, FileNotFoundError())) == "done"
    with pytest.raises(FileNotFoundError):  # it is some other file that the work misses
        session.retries.run(str(file), failing(2, FileNotFoundError()))
