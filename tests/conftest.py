import importlib.util
import os

import pytest

import stack
import unstall
from nullgpu import activate

# What each stack cannot import.
collect_ignore = [
    *([] if stack.NEMO else ["nemo_any"]),
    *([] if stack.NEMO.startswith("1.") else ["nemo1"]),
    *([] if stack.NEMO.startswith("2.") else ["nemo2"]),
]
# Every test in these counts as marked `slow`.
SLOW_FILES = (
    "nccl/test_orderly_exit.py",
    "nemo1/test_killed_saves.py",
    "nemo1/test_launchers.py",
    "nemo1/test_layouts.py",
    "patches/test_log_property.py",
    "watch/test_watched_jobs.py",
)
pytest.register_assert_rewrite("comparisons", "ranks")
ENVIRONMENT_WITHOUT_NULLGPU = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use the machine's GPU instead of nullgpu")


def pytest_configure(config):
    if config.getoption("numprocesses", None) and not config.getoption("collectonly"):
        return  # xdist's controller runs no test, and its workers must inherit an environment without nullgpu
    for name in list(os.environ):
        if name.startswith(("UNSTALL", "SLURM_")):
            del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    config.stash[ENVIRONMENT_WITHOUT_NULLGPU] = dict(os.environ)
    # Python 3.11's fork server does not pass sys.path on to what it preloads.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [*filter(None, [os.environ.get("PYTHONPATH")]), *map(str, config.getini("pythonpath"))]
    )
    if config.getoption("--real-gpu"):
        # TF32 would round float32 more coarsely than the CPU that we compare with.
        os.environ.update({stack.REAL_GPU: "1", "NVIDIA_TF32_OVERRIDE": "0"})
    else:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(activate.environment(devices=4))
        activate.install()


def pytest_ignore_collect(collection_path, config):
    """A borrowed GPU machine need not have what the other tests import, nor hypothesis."""
    if config.getoption("--real-gpu") and collection_path.match("test_*.py"):
        source = collection_path.read_text(encoding="utf-8")
        if "mark.portable" not in source or ("hypothesis" in source and not importlib.util.find_spec("hypothesis")):
            return True
    return None


def pytest_itemcollected(item):
    if any(item.path.match(name) for name in SLOW_FILES):
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def plain_environment(pytestconfig):
    return dict(pytestconfig.stash[ENVIRONMENT_WITHOUT_NULLGPU])


@pytest.fixture(autouse=True)
def stock_again(tmp_path, monkeypatch):
    """Each test starts unpatched, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    yield
    unstall.revert()
