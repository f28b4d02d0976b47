import functools
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

# Before any framework is imported, here or in the fork server.
_CACHE = tempfile.mkdtemp(prefix="trainfeed-tests-")
os.environ.update(HF_HUB_OFFLINE="1", USE_HF="1", HF_HOME=_CACHE, MODELSCOPE_CACHE=_CACHE)
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# The checkout comes first, so that a second work tree can share the first one's environments.
os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in Path(__file__).parents[:2])
for name in [name for name in os.environ if name.startswith("TRAINFEED_")]:
    del os.environ[name]

from support import clips as clip_maker  # noqa: E402
from support.lab import FRAMEWORKS, TRANSFORMERS, Lab  # noqa: E402

from trainfeed.runtime.session import Session  # noqa: E402

OTHER_STACKS = ("old", "oldest", "newest")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, and more on the other stacks")
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU")
    parser.addoption("--record", action="store_true", help="record the stored runs again, from release 0.1.0")
    parser.addoption("--stack", choices=["llamafactory", "swift", *OTHER_STACKS], help="run only this stack's share")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch sees none.")


def _has(item, marker):
    return item.get_closest_marker(marker) is not None


def _named_stacks(item):
    marker = item.get_closest_marker("stacks")
    names = marker.args if marker else ()
    if not set(names) <= set(OTHER_STACKS):
        raise pytest.UsageError(f"{item.nodeid}: `stacks` takes names from {OTHER_STACKS}, not {names}.")
    return names


def pytest_itemcollected(item):
    if "lab" in item.fixturenames:
        item.add_marker("e2e")
    if not _has(item, "e2e") and not _has(item, "contract"):
        item.add_marker("unit")


def _runs_in(stack, item, everything):
    if stack in (None, "llamafactory"):
        return True
    if stack == "swift":
        return _has(item, "gpu") or not _has(item, "unit")
    if stack in _named_stacks(item):
        return True
    if _has(item, "e2e"):
        return everything and _has(item, "every_stack")
    if _has(item, "pyav") and not everything:
        return stack == "oldest"  # the other two have the same PyAV as a main stack
    return _has(item, "contract")


def pytest_collection_modifyitems(config, items):
    stack, everything, gpu = (config.getoption(name) for name in ("--stack", "--all", "--gpu"))
    chosen, left_out = [], []
    for item in items:
        is_chosen = _has(item, "gpu") == gpu and _runs_in(stack, item, everything)
        (chosen if is_chosen else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = sorted(chosen, key=lambda item: _has(item, "swift"))  # each change of framework restarts the fork server


def pytest_runtest_setup(item):
    stack = item.config.getoption("--stack")
    is_slow = any(not marker.args or stack in marker.args for marker in item.iter_markers("slow"))
    if is_slow and not item.config.getoption("--all"):
        pytest.skip("slow; run with --all")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


def pytest_generate_tests(metafunc):
    if "framework" in metafunc.fixturenames:
        only = [name for name in ("llamafactory", "swift") if metafunc.definition.get_closest_marker(name)]
        names = [name for name in FRAMEWORKS if name in only or not only]
        metafunc.parametrize("framework", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in names])


@pytest.fixture(autouse=True)
def _switched_off():
    yield
    Session.close_all()


@pytest.fixture(scope="session")
def clips():
    """Made once for all stacks, and again when their maker changes."""
    digest = hashlib.sha256(Path(clip_maker.__file__).read_bytes()).hexdigest()[:12]
    folder = Path(__file__).parent / ".clips" / digest
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "truth.json").exists():
            clip_maker.make_all(folder)
    return folder


@pytest.fixture(scope="session")
def truth(clips):
    return json.loads((clips / "truth.json").read_text())


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """An ordinary video: 10 s of H.264 at 25 fps, with B-frames and a key frame every 2 s."""
    return clip_maker.encode(tmp_path_factory.mktemp("clip") / "plain.mp4")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    @functools.cache
    def make(kind, real_token_ids=False):
        from trainfeed.demo.models import make_model

        if kind == "qwen3vl" and TRANSFORMERS < (4, 57):
            pytest.skip("Qwen3-VL needs transformers 4.57")
        return make_model(kind, tmp_path_factory.mktemp(kind), real_token_ids)

    return make


@pytest.fixture
def lab(framework, tmp_path, model):
    return Lab(framework, tmp_path, model)
