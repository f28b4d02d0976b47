"""Tests the monitor on a fake device with a queue. Time is simulated, so every figure is exact."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.run import json_lines

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches, StepTotals
from trainfeed.monitor import facts, run_monitor
from trainfeed.runtime.distributed import World
from trainfeed.runtime.heartbeat import Heartbeat
from trainfeed.settings import Settings

RUN_INFO = facts.RunInfo("test", {}, facts.LoaderFacts(0, None), facts.ModelFacts(None, "cuda", None, None, []), {})
_own = threading.local()


class Device:
    """A device whose work is queued and runs later, in order. Waiting for it fails the test, unless that is allowed."""

    type = "fake"

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.may_wait = False

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    def drain(self):
        """Wait for the queued work, as the training loop's own copies and `item()` do."""
        self.now = max(self.now, self.busy_until)

    def synchronize(self):
        if not self.may_wait:
            pytest.fail("Timing waited for the device.")  # not an Exception, so monitoring cannot swallow it
        self.drain()

    def Event(self, enable_timing):
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device
        self.synchronize = device.synchronize

    def record(self):
        self.at = max(self.device.busy_until, self.device.now)

    def query(self):
        return self.at <= self.device.now

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            pytest.fail("An event was read before the device reached it.")
        return (later.at - self.at) * 1000


@pytest.fixture(autouse=True)
def _fake_device(monkeypatch):
    monkeypatch.setattr("trainfeed.monitor.spans.time", SimpleNamespace(perf_counter=lambda: _own.device.now))
    monkeypatch.setattr(run_monitor, "device_module", lambda device: device)


class Rank:
    def __init__(self, folder, world=None):
        self.device = _own.device = Device()
        self.folder, self.steps, world = folder, 0, world or World()
        self.ranks = world.size
        session = SimpleNamespace(settings=Settings(), world=world, heartbeat=Heartbeat(), phases={})
        self.monitor = run_monitor.Monitor(session, folder, self.device)
        self.monitor.begin(0, None, RUN_INFO)

    def step(self, fetch=0.0, forward=1.0, copies=False, engine=False):
        """Run a step whose backward pass takes 2 s and optimizer 1 s. With `copies`, the fetch waits for the device."""
        monitor, device, spans = self.monitor, self.device, self.monitor.spans
        monitor.begin_fetch()
        began = device.now
        device.now += fetch
        if copies:
            device.drain()
        metadata = [BatchMetadata(samples=1)]
        sums = StepTotals.of(metadata)
        monitor.end_fetch(
            StepBatches(metadata, [device.now - began] * self.ranks, [sums] * self.ranks, sums, [], [], [])
        )
        with spans.of("passes"):
            with spans.of("forward"):
                device.launch(forward)
            device.launch(2)
            if engine:
                with spans.of("engine_step"):
                    device.launch(1)
        spans.start("optimizer")
        if not engine:
            device.launch(1)
        self.steps += 1
        monitor.end_step(self.steps, None)

    def save(self, seconds):
        with self.monitor.pause("save_s", "saving"):
            self.device.drain()
            self.device.now += seconds
        self.device.may_wait = True
        self.monitor.close_step()
        self.device.may_wait = False

    def end(self):
        self.device.may_wait = True
        self.monitor.end(None)

    def column(self, name):
        return [line.get(name) for line in json_lines(self.folder / "steps.jsonl")]


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(("fetch", "felt"), [(0.5, 0), (3, 0), (5, 1)])
def test_only_the_wait_that_leaves_the_device_idle_counts(tmp_path, copies, fetch, felt):
    rank = Rank(tmp_path)
    for _ in range(5):
        rank.step(fetch, copies=copies)
    rank.end()
    assert rank.column("data_wait_s") == [fetch, *[felt] * 4]
    assert rank.column("data_wait_mean_s") == rank.column("data_wait_s")
    assert (rank.column("compute_s"), rank.column("other_s")) == ([4] * 5, [0] * 5)
    assert sum(rank.column("wall_s")) == rank.device.now
    assert rank.column("first") == [True, None, None, None, None]


@pytest.mark.parametrize("engine", [False, True])
def test_each_part_gets_its_own_work_wherever_the_optimizer_steps(tmp_path, engine):
    rank = Rank(tmp_path)
    rank.step(engine=engine)
    rank.end()
    assert [rank.column(name) for name in ("forward_s", "backward_s", "optimizer_s")] == [[1], [2], [1]]


def test_lines_come_a_step_late_and_a_save_writes_them_all(tmp_path):
    rank = Rank(tmp_path)
    for _ in range(4):
        rank.step(copies=True)
    assert rank.column("step") == [1, 2]
    assert rank.monitor.clock.averages()["compute_s"] == 4
    rank.save(7)
    assert rank.column("save_s") == [None, None, None, 7]  # without the work that was queued before it
    assert rank.column("other_s") == [0, 0, 0, 7]
    rank.end()


@pytest.mark.parametrize(("status", "written"), [(None, "failed"), ("stopped", "stopped"), (503, "failed")])
def test_after_an_error_nothing_is_waited_for_and_finished_steps_are_kept(tmp_path, status, written):
    rank, error = Rank(tmp_path), RuntimeError("ended")
    if status:
        error.status = status
    for _ in range(3):
        rank.step(copies=True)
    rank.monitor.end(error)
    assert rank.column("step") == [1, 2]
    assert f'"status": "{written}"' in (tmp_path / "run.json").read_text()


def test_a_device_without_timers_is_timed_by_the_host(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Event, "record", None)
    rank = Rank(tmp_path)
    rank.step(2)
    rank.end()
    assert rank.column("data_wait_s") == [2]
    assert capsys.readouterr().err.count("Monitoring failed") == 1


def test_ranks_stay_in_step_however_far_their_devices_lag(tmp_path):
    barrier, sent = threading.Barrier(2, timeout=60), {}

    class Threads(World):
        def all_gather_floats(self, own):
            sent[self.rank] = own
            barrier.wait()
            columns = [list(column) for column in zip(sent[0], sent[1], strict=True)]
            barrier.wait()
            return columns

    def train(number):
        rank = Rank(tmp_path, Threads(number, 2))
        for step in range(1, 31):  # rank 1's device does not get through a step until the 15th
            rank.step(forward=step + 100 * number, copies=number == 0 or step > 15)
            if step == 20:
                assert number or len(rank.column("step")) == 18
                rank.save(1)
                assert number or len(rank.column("step")) == 20
        rank.end()
        return rank

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(train, [0, 1])
    assert first.column("rank_forward_s") == [[step, step + 100] for step in range(1, 31)]
    assert first.column("slowest_forward_rank") == [1] * 30
