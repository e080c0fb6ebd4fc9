"""The patches that act as a process group is made, or on its ranks."""

import os
import re

import pytest
import torch
from packaging.version import Version

import fake_nccl
import unstall
from fake_nccl import BUILD, NEWER, OWN, python
from loopback import free_port
from ranks import join_world, launch, results
from toys import Toy, fit
from unstall.fixes.lightning import same_patches
from unstall.nccl import fabric
from unstall.nccl.library import Nccl

MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING" if BUILD.version >= Version("2.2") else "NCCL_ASYNC_ERROR_HANDLING"
JOIN = "import unstall, torch; unstall.apply(); torch.distributed.init_process_group('nccl')"


def join(rank, environment, skip=()):
    os.environ.update(environment)
    unstall.apply(skip=skip)
    join_world(rank)
    return dict(os.environ)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "mode"), [({}, "3"), ({MODE: "1"}, "1"), ({"UNSTALL": "off"}, "1")])
def test_under_torchrun_torch_reads_the_safe_mode_unless_the_user_chose(tmp_path, settings, mode):
    (tmp_path / "job.py").write_text(JOIN)
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "job.py"]
    result = python(dict(os.environ), *launcher, TORCH_CPP_LOG_LEVEL="INFO", **settings)
    assert set(re.findall(r"ASYNC_ERROR_HANDLING: (\d)", result.stderr)) == {mode}, result.stderr


def test_the_flight_recorder_is_on_where_torch_has_one_and_the_user_has_not_chosen():
    def sizes(environment):
        (variables,) = results(join, 1, environment)
        return [value for name, value in variables.items() if re.fullmatch("TORCH_.*BUFFER_SIZE", name)]

    assert sizes({}) == (["2000"] if BUILD.version >= Version("2.2") else [])
    assert sizes({"TORCH_NCCL_TRACE_BUFFER_SIZE": "7"}) == ["7"]


def join_with_a_port(rank, environment, skip):
    fabric.has_active_port = lambda: True
    return join(rank, environment, skip).get("NCCL_NET")


@pytest.mark.parametrize(("skip", "network"), [([], "IB"), (["net_plugin"], None)])
def test_an_old_plugin_is_bypassed(tmp_path, skip, network):
    fake_nccl.plugin(tmp_path, "IBext", [5, 6])
    (outcome,) = launch(join_with_a_port, 1, {"LD_LIBRARY_PATH": str(tmp_path)}, skip)
    assert (outcome.exit_code, outcome.value, "costs SHARP" in outcome.output) == (0, network, not skip)


@pytest.mark.parametrize("skip", [[], ["idle_pin"]])
def test_a_pin_that_came_after_torch_is_reported(tmp_path, skip):
    (outcome,) = launch(join, 1, {"UNSTALL_NCCL": str(fake_nccl.libnccl(tmp_path, NEWER))}, skip)
    assert (outcome.exit_code, "was imported first" in outcome.output) == (0, not skip)


def fit_on_two_releases(rank):
    if rank == 1:
        same_patches.nccl_in_use = lambda build: Nccl(Version(NEWER), build.folder)
    unstall.apply()
    fit(devices=2, strategy="ddp")


def test_ranks_on_different_nccl_releases_stop_at_start_up():
    first, second = launch(fit_on_two_releases, 2)
    assert first.exit_code and second.exit_code
    assert re.search(f"on NCCL {OWN}, but rank 1 has .* on NCCL {NEWER}", first.output)


def fit_touching(rank, skip):
    def during_step(module, loss):
        if rank == 1 and module.global_step == 2:
            torch.ones(1, device="cuda:0")

    unstall.apply(skip=skip)
    fit(Toy(during_step), devices=2, strategy="ddp")


@pytest.mark.parametrize(("skip", "reports"), [([], 1), (["foreign_context"], 0)])
def test_a_context_on_a_peers_gpu_is_reported_once_by_the_rank_that_made_it(skip, reports):
    first, second = launch(fit_touching, 2, skip)
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "CUDA context" not in first.output
    assert second.output.count("rank 1 runs on cuda:1, but by step 3 it also made a CUDA context on cuda:0") == reports
