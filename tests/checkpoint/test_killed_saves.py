import pytest
from support import kills
from support.data import text_rows

from trainfeed.checkpoint.atomic import MARK

pytestmark = pytest.mark.every_stack
ROWS = text_rows(4)


def train(lab, moment=None):
    lab.probe(kills.strike)
    return lab.train(ROWS, env=moment, ok=not moment, **kills.ARGUMENTS, **kills.requeued(lab.folder / "out"))


def test_a_kill_in_a_save_leaves_the_last_complete_checkpoint_and_a_resume_names_it(lab):
    killed = train(lab, kills.at("all but the plan saved", 4))
    assert killed.checkpoints == [2, 4], "the trainer has written all of its files, and the limit is 1"
    if (link := killed.output / "last-checkpoint").is_symlink():
        assert link.resolve().name == "checkpoint-2"

    refused = lab.train(ROWS, ok=False, resume_from_checkpoint=str(killed.output / "checkpoint-4"), **kills.ARGUMENTS)
    assert f"its save did not end. The last complete one is '{killed.output}/checkpoint-2'" in refused.log
    assert "loading weights file" not in refused.log and "model_info" not in refused.log


@pytest.mark.slow
def test_kills_in_the_first_save_and_in_a_removal(lab):
    unbroken = lab.train(ROWS, **kills.ARGUMENTS)
    assert train(lab, kills.at("weights saved", 2)).checkpoints == [2]
    second = train(lab, kills.at("removal", 4))
    assert "There is no complete checkpoint, so the run starts from the beginning." in second.log
    older = second.output / "checkpoint-2"
    assert (older / MARK).exists() and not (older / "model.safetensors").exists()
    last = train(lab)
    assert "Resuming after step 4." in last.log and kills.same_weights(last, unbroken)
    assert last.checkpoints == [8]


ON_TWO_NODES = """
import pathlib, sys, torch
from trainfeed.checkpoint import atomic
from trainfeed.runtime.distributed import World

torch.distributed.init_process_group("gloo")
world = World.join(60)
for case in ("marked", "missing"):
    chosen = atomic.choose(pathlib.Path(case) / f"node{world.rank}", world)
    sys.stdout.write(f"{case}: {chosen}\\n")
    sys.stdout.flush()
"""


@pytest.mark.llamafactory
def test_nodes_with_folders_of_their_own_choose_the_same_checkpoint(lab):
    saved = {"marked/node0": (2, 4), "marked/node1": (2, 4), "missing/node0": (2, 4), "missing/node1": (2,)}
    for node, steps in saved.items():
        for step in steps:
            (folder := lab.folder / node / f"checkpoint-{step}").mkdir(parents=True)
            (folder / "trainer_state.json").write_text("{}")
    (lab.folder / "marked/node1/checkpoint-4" / MARK).touch()
    (lab.folder / "nodes.py").write_text(ON_TWO_NODES)
    log = lab.run(["python", "nodes.py"], ranks=2, ok=False).log
    assert "marked: marked/node0/checkpoint-2" in log and "marked: marked/node1/checkpoint-2" in log
    assert log.count("is complete on rank 0, but missing or incomplete on rank 1") == 2
