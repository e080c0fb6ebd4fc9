import pytest
import torch
from packaging.version import Version

import fake_nccl
from gpt_jobs import run_script, train
from lightning_api import Callback
from ranks import REPOSITORY, launch
from unstall.doctor import job_checks, job_config, preflight
from unstall.nccl.library import Nccl


def start_on_a_defective_nccl(rank, folder, nodes, environment):
    preflight.nccl_in_use = lambda build: Nccl(Version("2.18.3"), folder)
    fake_nccl.adapter(folder.parent / "adapters")
    # The missing data stops a job that gets past the check.
    overrides = [f"trainer.num_nodes={nodes}", "unstall.sample_corpus=null", "model.data.data_prefix=[missing]"]
    run_script(rank, folder, overrides, environment, ())


@pytest.mark.parametrize(
    ("nodes", "environment", "refused", "told"),
    [
        (2, {}, True, True),
        (1, {}, False, True),
        (2, {"UNSTALL_ALLOW_DEFECTIVE_NCCL": "1"}, False, True),
        (2, {"NCCL_NET": "AWS Libfabric"}, False, True),
        (2, {"UNSTALL": "off"}, False, False),
    ],
)
def test_a_multi_node_job_is_refused_unless_overridden(tmp_path, nodes, environment, refused, told):
    (outcome,) = launch(start_on_a_defective_nccl, 1, tmp_path / "job", nodes, environment)
    assert outcome.exit_code == 2
    assert ("nccl pin --into FOLDER" in outcome.output, "missing.bin" in outcome.output) == (refused, not refused)
    assert ("[send_limit]" in outcome.output) == told


class GroupTimeout(Callback):
    def on_train_start(self, *args):
        from megatron.core import parallel_state

        group = parallel_state.get_tensor_model_parallel_group()
        self.reached = group._get_backend(torch.device("cuda")).options._timeout.total_seconds()


@pytest.mark.slow
def test_the_configs_timeout_reaches_megatron(tmp_path):
    small = ["model.tensor_model_parallel_size=2", "trainer.max_steps=1", "trainer.val_check_interval=1"]
    _, reached = train(tmp_path / "job", [*small, "unstall.timeout_minutes=7"], ranks=2, callbacks=[GroupTimeout()])
    assert reached == [[420], [420]]


@pytest.mark.parametrize(("overrides", "expected"), [([], []), (["exp_manager.resume_if_exists=false"], ["no_resume"])])
def test_the_doctor_composes_our_configs(overrides, expected):
    config = job_config.read(REPOSITORY / "conf" / "bug_report.yaml", overrides)
    assert [finding.id for finding in job_checks.findings(config)] == expected


@pytest.mark.slow
def test_the_stacks_nccl_passes_the_send_limit(plain_environment):
    script = REPOSITORY / "benchmarks" / "send_limit.py"
    result = fake_nccl.python(plain_environment, script, "--quick", fake_nccl.BUILD.own_nccl.path)
    assert result.returncode == 0 and "2,147,484,648 of 2,147,484,648 sends" in result.stdout


@pytest.mark.slow
def test_the_stacks_nccl_reports_a_link_error(plain_environment):
    script = REPOSITORY / "benchmarks" / "link_error.py"
    result = fake_nccl.python(plain_environment, script, fake_nccl.BUILD.own_nccl.path)
    assert result.returncode == 0 and "Got completion from peer 127.0.0.1" in result.stdout


def test_a_library_that_cannot_be_driven_gets_no_verdict(tmp_path, plain_environment):
    script = REPOSITORY / "benchmarks" / "send_limit.py"
    result = fake_nccl.python(plain_environment, script, "--quick", fake_nccl.libnccl(tmp_path, "2.18.3"))
    assert result.returncode == 2 and result.stdout.startswith("cannot probe")
