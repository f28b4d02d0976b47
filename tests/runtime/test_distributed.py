"""Communication between two real ranks."""

import os
import sys
import time
from collections import Counter

import pytest
import torch
from support import toy

from trainfeed.runtime import distributed, machine
from trainfeed.runtime.session import Session


def test_our_collectives_use_a_gloo_group_of_their_own(tmp_path):
    def refuse_the_default_group(trainer):
        def watch(collective):
            def call(*args, group=None, **kwargs):
                caller = sys._getframe(1).f_globals["__name__"]
                if caller.startswith("trainfeed"):
                    assert group is not None and group is not torch.distributed.group.WORLD
                    assert torch.distributed.get_backend(group) == "gloo"
                    print("on our own group")
                return collective(*args, group=group, **kwargs)

            return call

        Session.current().join(60)  # the ranks meet over the default group, once
        for name in ("all_gather", "all_reduce", "all_gather_object", "gather_object", "broadcast_object_list"):
            setattr(torch.distributed, name, watch(getattr(torch.distributed, name)))

    arguments = {"num_train_epochs": 1, "save_strategy": "epoch", "settings": {"timing": True}}
    run = toy.train(tmp_path, toy.Rows(7, {2: [1]}), 2, prepare=refuse_the_default_group, **arguments)
    assert run.log.count("on our own group") >= 2 * len(run.steps)


@pytest.mark.parametrize("broken", ["0", "1", "01"])
def test_where_any_rank_cannot_use_gloo_all_use_the_default_group(tmp_path, broken):
    def break_gloo(trainer):
        distributed._CONNECT_S = 1
        if os.environ["RANK"] in broken:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"

    run = toy.train(tmp_path, toy.Rows(7, {2: [1]}), 2, prepare=break_gloo, num_train_epochs=1)
    assert "Set GLOO_SOCKET_IFNAME" in run.log
    assert "missing0" in run.log
    assert run.trained(1) == Counter({0, 1, 3, 4, 5, 6})


def test_a_rank_may_be_later_than_the_time_that_gloo_gets_to_connect(tmp_path):
    def be_late(trainer):
        distributed._CONNECT_S = 1
        is_late = os.environ["RANK"] == "1"
        time.sleep(2 * is_late)
        joined = Session.current().join(60)
        time.sleep(2 * is_late)
        print("ranks:", joined.all_gather_floats([joined.rank]), joined.no_gloo)

    assert toy.train(tmp_path, toy.Rows(2), 2, prepare=be_late).log.count("ranks: [[0.0, 1.0]] None") == 2


@pytest.mark.parametrize(
    ("first_cores", "quota", "shares"),
    [((0, 16, 32), None, [16, 16, 16]), ((0, 8, 32), None, [8, 8, 16]), ((0, 16, 32), 12, [4, 4, 4])],
)
def test_cores_are_divided_among_the_ranks_that_may_run_on_them(tmp_path, first_cores, quota, shares):
    """Each rank is bound to 16 cores. The binding is only reported, since the test's machine may have two."""
    (tmp_path / "own").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text(f"{quota or 'max'} 1")

    def bind(trainer):
        rank = int(os.environ["RANK"])
        os.sched_getaffinity = lambda _: set(range(first_cores[rank], first_cores[rank] + 16))
        machine.CGROUP_ROOT, machine.OWN_CGROUPS = tmp_path, tmp_path / "own"
        local_ranks = Session.current().join(60).local_size
        (tmp_path / f"share{rank}").write_text(str(machine.cores_per_rank(local_ranks)))

    toy.train(tmp_path, toy.Rows(3), 3, prepare=bind, max_steps=1)
    assert [int((tmp_path / f"share{rank}").read_text()) for rank in range(3)] == shares
