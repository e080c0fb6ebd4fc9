import pytest
from omegaconf import OmegaConf

from gpt_jobs import load_config
from unstall.train.config_checks import check_shape
from unstall.train.pretrain import config_folder

NAMES = sorted(path.stem for path in config_folder().glob("*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_every_config_composes_and_suits_nemo(name):
    from nemo.utils.exp_manager import ExpManagerConfig

    config = load_config(name)
    check_shape(config)
    OmegaConf.merge(OmegaConf.structured(ExpManagerConfig), config.exp_manager)  # refuses an unknown key
    assert set(config) == {"name", "restore_from_path", "trainer", "exp_manager", "model", "unstall"}
    assert isinstance(config.model.optim.lr, float)
    assert config.unstall.checkpoint_minutes <= 30


@pytest.mark.parametrize(("name", "billions"), [("126m", 0.126), ("5b", 5), ("20b", 20), ("175b", 175)])
def test_each_size_has_about_its_parameter_count(name, billions):
    model = load_config(f"gpt3_{name}").model
    layer = 4 * model.hidden_size**2 + 2 * model.hidden_size * model.ffn_hidden_size
    embeddings = (50_257 + model.max_position_embeddings) * model.hidden_size
    assert (model.num_layers * layer + embeddings) / 1e9 == pytest.approx(billions, rel=0.02)


def leaves(config, prefix=""):
    """Each value under its dotted key."""
    found = {}
    for key, value in config.items():
        found |= leaves(value, f"{prefix}{key}.") if OmegaConf.is_dict(value) else {f"{prefix}{key}": value}
    return found


def test_the_bug_report_is_the_175b_job_with_no_overlap_left_on():
    reported, base = leaves(load_config("bug_report")), leaves(load_config("gpt3_175b"))
    overlaps = {key for key, value in base.items() if "overlap" in key and value}
    changed = {
        key for key in base | reported if base.get(key) != reported.get(key) and "bug_report" not in str(reported[key])
    }
    assert overlaps and changed == overlaps
    assert not any(reported[key] for key in overlaps)


def test_the_tiny_job_has_the_bug_reports_settings_that_decide_a_steps_syncs():
    """What the tests show on `tiny` carries over only as long as this holds."""
    tiny, reported = leaves(load_config("tiny")), leaves(load_config("bug_report"))
    keys = ["model.tensor_model_parallel_size", "model.sequence_parallel", "model.megatron_amp_O2"]
    keys += ["trainer.precision", "trainer.gradient_clip_val", "exp_manager.step_timing_kwargs.sync_cuda"]
    assert {key: tiny[key] for key in keys} == {key: reported[key] for key in keys}
