import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import tqdm
from filelock import FileLock

# Before any framework is imported, here or in the fork server.
_CACHE = tempfile.mkdtemp(prefix="trainfeed-tests-")
os.environ.update(HF_HUB_OFFLINE="1", USE_HF="1", HF_HOME=_CACHE, MODELSCOPE_CACHE=_CACHE)
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
# The checkout comes first, so that a second work tree can share the first one's environments.
os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in Path(__file__).parents[:2])
sys.path.insert(0, str(Path(__file__).parents[1]))  # trainfeed need not be installed
for name in [name for name in os.environ if name.startswith("TRAINFEED_")]:
    del os.environ[name]

pytest.register_assert_rewrite("support.conformance")
from support import absent  # noqa: E402
from support import device as stand_in  # noqa: E402

if {"--gpu", "--stand-in"} <= set(sys.argv):  # before transformers looks for devices, which it does once
    os.environ.update(stand_in.environment())
    sys.path.insert(0, str(stand_in.FOLDER))
    import torch_npu  # noqa: F401
absent.import_trainfeed()

from support import clips as clip_maker  # noqa: E402
from support.lab import FRAMEWORKS, TRANSFORMERS, Lab  # noqa: E402

import trainfeed  # noqa: E402
from trainfeed.runtime.session import Session  # noqa: E402

OTHER_STACKS = ("old", "oldest", "newest")
_TESTS = Path(__file__).parent
_VISIBLE_GPUS = {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}


def pytest_addoption(parser):
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")
    parser.addoption("--all", action="store_true", help="also run the slow tests, and more on the other stacks")
    parser.addoption("--gpu", action="store_true", help="run only the tests that need a GPU")
    parser.addoption("--stand-in", action="store_true", help="run the tests that need a GPU on the stand-in device")
    parser.addoption("--record", action="store_true", help="record the stored runs again, from release 0.1.0")
    parser.addoption("--stack", choices=["llamafactory", "swift", *OTHER_STACKS], help="run only this stack's share")


def pytest_configure(config):
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    if config.getoption("--stand-in") or not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not _has_gpu():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch sees none.")


def pytest_report_header():
    if not FRAMEWORKS:
        return "Neither framework is installed, so only tests/gpu is collected, unless other tests are named."
    return None


def pytest_ignore_collect(collection_path):
    """The other tests need the packages of a pinned stack, and FFmpeg."""
    if not FRAMEWORKS and collection_path.parent == _TESTS and collection_path.name != "gpu":
        return True
    return None


def _with_gpus():
    return {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | _VISIBLE_GPUS


@functools.cache
def _has_gpu():
    check = "import torch; print(torch.cuda.is_available())"
    return subprocess.check_output([sys.executable, "-c", check], env=_with_gpus(), text=True).split()[-1] == "True"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Without --gpu, run a test that needs a GPU in a pytest of its own. This one must see none, since it forks."""
    if not _has(pyfuncitem, "gpu") or pyfuncitem.config.getoption("--gpu"):
        return None
    command = [sys.executable, "-m", "pytest", "--gpu", "-q", "-rs", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    command += ["--stand-in"] * pyfuncitem.config.getoption("--stand-in")
    done = subprocess.run(command, env=_with_gpus(), cwd=pyfuncitem.config.rootpath, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    if skips := [line for line in done.stdout.splitlines() if line.startswith("SKIPPED")]:
        pytest.skip(skips[0].partition(": ")[2])
    return True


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
        is_plain = stack is None and not gpu
        is_chosen = (is_plain or _has(item, "gpu") == gpu) and _runs_in(stack, item, everything)
        (chosen if is_chosen else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = sorted(chosen, key=lambda item: _has(item, "swift"))  # so that no framework is imported twice


def pytest_runtest_setup(item):
    stack = item.config.getoption("--stack")
    is_slow = any(not marker.args or stack in marker.args for marker in item.iter_markers("slow"))
    if is_slow and not item.config.getoption("--all"):
        pytest.skip("slow; run with --all")
    if _has(item, "gpu") and not item.config.getoption("--stand-in") and not _has_gpu():
        pytest.skip("needs a GPU")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


def pytest_generate_tests(metafunc):
    if "framework" in metafunc.fixturenames:
        only = [name for name in ("llamafactory", "swift") if metafunc.definition.get_closest_marker(name)]
        names = [name for name in FRAMEWORKS if name in only or not only]
        cases = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in names]
        skipped = pytest.param(None, marks=pytest.mark.skip("its framework is not installed"))
        metafunc.parametrize("framework", cases or [skipped])


@pytest.fixture
def device(request):
    """The type of the device under test. A test that is not marked `gpu` gets the CPU."""
    if not _has(request.node, "gpu"):
        return "cpu"
    return stand_in.TYPE if request.config.getoption("--stand-in") else "cuda"


@pytest.fixture
def cuda(device):
    """For a test that the stand-in device cannot run."""
    if device == stand_in.TYPE:
        pytest.skip("needs CUDA itself")


@pytest.fixture(autouse=True)
def _switched_off():
    yield
    Session.close_all()
    if Session.fallback:
        trainfeed.disable()


@pytest.fixture(autouse=True)
def _no_open_bars():
    """A training that raises leaves its progress bar open. Each later message would then start with a blank line."""
    yield
    for bar in list(tqdm.tqdm._instances):
        bar.close()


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
        from support.families import FAMILIES, make_family

        from trainfeed.demo.models import make_model

        if kind in FAMILIES and FAMILIES[kind].build:
            if TRANSFORMERS < (5, 6):
                pytest.skip("the tiny model needs transformers 5.6")
            return make_family(kind, tmp_path_factory.mktemp(kind), real_token_ids)
        if kind == "qwen3vl" and TRANSFORMERS < (4, 57):
            pytest.skip("Qwen3-VL needs transformers 4.57")
        return make_model(kind, tmp_path_factory.mktemp(kind), real_token_ids)

    return make


@pytest.fixture
def lab(framework, tmp_path, model):
    return Lab(framework, tmp_path, model)
