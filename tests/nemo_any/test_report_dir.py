import os

import pytest

from ranks import results
from unstall.fixes.lightning.watchdog import default_report_dir


def folders_under_exp_manager(rank, folder, settings):
    from nemo.utils.exp_manager import exp_manager

    from lightning_api import Trainer

    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    quiet = {"create_tensorboard_logger": False, "create_checkpoint_callback": False}
    os.chdir(folder)
    exp_manager(trainer, settings | quiet)
    another = Trainer(accelerator="cpu", default_root_dir="elsewhere")
    return str(trainer.default_root_dir), default_report_dir(trainer), default_report_dir(another)


@pytest.mark.parametrize(
    ("settings", "roots", "expected"),
    [({"exp_dir": "runs", "name": "gpt"}, 2, "runs/gpt"), ({"explicit_log_dir": "results"}, 1, "results")],
)
def test_every_rank_has_the_same_report_folder_though_only_rank_0_has_a_time_stamp(tmp_path, settings, roots, expected):
    found = results(folders_under_exp_manager, 2, tmp_path, settings)
    assert len({root for root, *_ in found}) == roots
    reports = tuple(str(tmp_path / folder / "unstall_reports") for folder in (expected, "elsewhere"))
    assert {each[1:] for each in found} == {reports}
