import faulthandler
import gc
import multiprocessing
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings
from leaks import become_owner, left_since, resources
from support import awkward_folder, photo

from shmloader import system
from shmloader.prefetch import planner

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # the tests talk to loopback only
    # Idle threads of OpenMP and OpenBLAS would spin, and take the CPUs from the other tests.
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
    multiprocessing.set_start_method("fork", force=True)  # tests of other methods run in scripts
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if not shutil.which("nvidia-smi"):  # torchvision imports Triton, so this cannot wait
        os.environ.setdefault("TRITON_INTERPRET", "1")
    become_owner()
    global STDERR
    STDERR = os.dup(2)  # pytest captures the descriptor itself while a test runs


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Each test process imports PyTorch and starts workers of its own, so 8 are enough."""
    return min(system.cpu_share(), 8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        # The leak check is less strict in a test that starts CUDA, so start it before.
        for index in range(torch.cuda.device_count()):
            with torch.cuda.stream(torch.cuda.Stream(index)):
                torch.ones(1).pin_memory().to(index).add(1).item()


@pytest.fixture(autouse=True)
def nothing_is_left():
    """Promise 5, after every test. A test that hangs ends the run with every thread's stack."""
    before = resources()
    faulthandler.dump_traceback_later(120, exit=True, file=STDERR)
    yield
    faulthandler.cancel_dump_traceback_later()
    if left_since(before):
        gc.collect()  # a caught exception's traceback may still hold a batch
        assert left_since(before) == {}


@pytest.fixture(autouse=True)
def time_to_learn_paths():
    """No test may use up the next one's."""
    planner._learning_time = planner._LearningTime()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Three classes of JPEGs and PNGs, 23 images of different sizes."""
    root = tmp_path_factory.mktemp("images")
    for number in range(23):
        path = root / f"class{number % 3}" / f"{number:02}.{'png' if number % 4 == 0 else 'jpg'}"
        path.parent.mkdir(exist_ok=True)
        photo(40 + 3 * number, 90 - 2 * number, seed=number).save(path)
    return root


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    return awkward_folder(tmp_path_factory.mktemp("awkward") / "train")
