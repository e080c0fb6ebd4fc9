import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from gpt_jobs import attempt
from probe import SCRIPT


def assert_one_clear_error(exit_code, output, message):
    errors = [line for line in output.splitlines() if line.startswith("unstall: error: ")]
    assert (exit_code, len(errors), "Traceback" in output) == (2, 1, False), output
    assert message in errors[0]


@pytest.mark.parametrize(
    ("overrides", "environment", "message"),
    [
        (["model.data.data_prefix=[0.5,here,0.5,there]"], {}, "the data file here.bin does not exist"),
        (["model.data.data_prefix=???"], {}, "no training data is given"),
        (["model.data.data_prefix=corpus"], {}, "Write it as [PREFIX]"),
        (["model.data.data_prefix=[here,there]"], {}, "Write it as [PREFIX]"),
        (["model.num_attention_heads=6"], {}, "num_attention_heads (6) is not divisible by model.tensor_model"),
        (["model.tensor_model_parallel_size=0"], {}, "must be a whole number above 0"),
        (["model.global_batch_size=6"], {}, "global_batch_size (6) is not divisible"),
        (["model.tokenizer.vocab_file=vocab.json"], {}, "the tokenizer file vocab.json does not exist"),
        (["trainer.devices=2"], {}, "trainer.num_nodes (2) is not divisible"),
        (["trainer.devices=8"], {}, "trainer.devices is 8, but PyTorch sees 4"),
        (["unstall.skip=[grad_clipp]"], {}, "unknown patch, 'grad_clipp'. Did you mean grad_clip?"),
        (["+unstall.vote_lags=0"], {}, "unstall.vote_lags is not a setting"),
        (["exp_manager.exp_dir=${base_results_dir}/a"], {}, "give the YAML that the launcher writes"),
        (["--config-path=nowhere"], {}, "--config-path nowhere is not a folder"),
        ([], {"UNSTALL_SKIP": "nope"}, "UNSTALL_SKIP names an unknown patch, 'nope'"),
    ],
)
def test_a_rank_says_what_is_wrong_and_exits(tmp_path, overrides, environment, message):
    (outcome,) = attempt(tmp_path / "job", overrides, ranks=1, **environment)
    assert_one_clear_error(outcome.exit_code, outcome.output, message)


def test_every_rank_says_it(tmp_path):
    """The data is checked last, so each rank has been through all the other checks."""
    for outcome in attempt(tmp_path / "job", ["model.data.splits_string='999999,1,1'"]):
        assert_one_clear_error(outcome.exit_code, outcome.output, "leaves none for validation")


def run_plainly(python, environment):
    result = subprocess.run(
        [python, SCRIPT, "--config-name", "tiny"], env=environment, capture_output=True, encoding="utf-8"
    )
    return result.returncode, result.stdout + result.stderr


def test_no_gpu_and_no_nullgpu(plain_environment):
    outcome = run_plainly(sys.executable, plain_environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert_one_clear_error(*outcome, "PyTorch finds no GPU")


@pytest.mark.parametrize("packages", [(), ("packaging", "tqdm", "wrapt")], ids=["empty_python", "only_our_needs"])
def test_nemo_absent(plain_environment, tmp_path, packages):
    venv.create(tmp_path / "empty")
    (tmp_path / "packages").mkdir()
    for name in packages:
        (tmp_path / "packages" / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    outcome = run_plainly(tmp_path / "empty/bin/python", plain_environment | {"PYTHONPATH": str(tmp_path / "packages")})
    assert_one_clear_error(*outcome, "NeMo is not installed")
