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
pytest.register_assert_rewrite("comparisons", "ranks")
ENVIRONMENT_WITHOUT_NULLGPU = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use the machine's GPU instead of nullgpu")


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith(("UNSTALL", "SLURM_")):
            del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    config.stash[ENVIRONMENT_WITHOUT_NULLGPU] = dict(os.environ)
    if not config.getoption("--real-gpu"):
        # Python 3.11's fork server does not pass sys.path on to what it preloads.
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [*filter(None, [os.environ.get("PYTHONPATH")]), *map(str, config.getini("pythonpath"))]
        )
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(activate.environment(devices=4))
        activate.install()


@pytest.fixture
def plain_environment(pytestconfig):
    return dict(pytestconfig.stash[ENVIRONMENT_WITHOUT_NULLGPU])


@pytest.fixture(autouse=True)
def stock_again(tmp_path, monkeypatch):
    """Each test starts unpatched, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    yield
    unstall.revert()
