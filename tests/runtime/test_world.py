"""Talk between two real ranks."""

import os
import sys
from collections import Counter

import torch
from support import toy


def test_bookkeeping_uses_a_gloo_group_of_its_own(tmp_path):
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

        for name in ("all_gather", "all_reduce", "all_gather_object", "gather_object", "broadcast_object_list"):
            setattr(torch.distributed, name, watch(getattr(torch.distributed, name)))

    arguments = {"num_train_epochs": 1, "save_strategy": "epoch", "settings": {"timing": True}}
    run = toy.train(tmp_path, toy.Rows(7, {2: [1]}), 2, prepare=refuse_the_default_group, **arguments)
    assert run.log.count("on our own group") >= 2 * len(run.steps)


def test_where_gloo_cannot_connect_the_default_group_serves(tmp_path):
    def break_gloo(trainer):
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"

    run = toy.train(tmp_path, toy.Rows(7, {2: [1]}), 2, prepare=break_gloo, num_train_epochs=1)
    assert "Set GLOO_SOCKET_IFNAME" in run.log
    assert run.trained(1) == Counter({0, 1, 3, 4, 5, 6})
