"""GPT pretraining with NeMo's own model, strategy and experiment manager."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import unstall
from unstall.api import apply_settings
from unstall.doctor import job_config, preflight
from unstall.errors import UnstallError
from unstall.messages import say
from unstall.nccl.variables import show_warnings
from unstall.train import config_checks, install, settings
from unstall.train.corpus import write_sample_corpus

BAD_INPUT_EXIT_CODE = 2


def main() -> None:
    """Train as the command line says."""
    with _plain_errors():
        unstall.apply()  # a misspelt UNSTALL_SKIP should not cost the time that NeMo takes to import
        install.require_nemo()
        show_warnings()
        sys.argv[1:] = _with_absolute_config_path(sys.argv[1:])

    from nemo.core.config import hydra_runner

    multiprocessing.set_start_method("spawn", force=True)  # as NeMo's script does

    @hydra_runner(config_path=str(config_folder()), config_name="megatron_gpt_config")
    def run(config: Any) -> None:
        with _plain_errors():
            _train(config)

    run()


def config_folder() -> Path:
    package = Path(unstall.__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"  # a wheel, or a checkout


def _train(config: Any) -> None:
    from omegaconf import OmegaConf, open_dict

    job_config.refuse_launchers_source(OmegaConf.to_container(config), "this config")  # type: ignore[arg-type]
    with open_dict(config):  # NeMo pickles the whole config into each checkpoint, which must hold nothing of ours
        section = config.pop("unstall", None) or {}
    settings.check_keys(section)
    watchdog = settings.for_the_watchdog(section, config.get("exp_manager") or {})
    apply_settings("key", **settings.for_the_patches(section), **watchdog)
    config_checks.check_shape(config)
    preflight.check_job(job_config.plain(config))
    config_checks.check_devices(config)
    if section.get("sample_corpus"):
        write_sample_corpus(Path(section["sample_corpus"]))
    config_checks.check_files(config)
    install.require_megatron()
    install.build_helpers_for_this_python()

    from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
    from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
    from nemo.utils import logging
    from nemo.utils.exp_manager import ExpManagerConfig, exp_manager

    from unstall.train import periodic_checkpoint

    logging.info("Configuration:\n%s", OmegaConf.to_yaml(config))
    trainer = MegatronTrainerBuilder(config).create_trainer()
    if timeout := settings.minutes(section, "timeout_minutes"):
        trainer.strategy._timeout = timeout  # NeMo's builder takes none
    if not hasattr(ExpManagerConfig, "seconds_to_sleep"):  # the NeMo of container 23.08 refuses this key of `tiny`
        with open_dict(config):
            config.exp_manager.pop("seconds_to_sleep", None)
    exp_manager(trainer, config.exp_manager)
    if checkpoint_interval := settings.minutes(section, "checkpoint_minutes"):
        periodic_checkpoint.attach(trainer, checkpoint_interval)
    model = MegatronGPTModel(config.model, trainer)
    trainer.fit(model)


def _with_absolute_config_path(arguments: list[str]) -> list[str]:
    """Hydra would look for a relative folder beside this file. Look where the user is, then beside the script."""
    arguments = [
        part for a in arguments for part in (a.split("=", 1) if a.startswith(("--config-path=", "-cp=")) else [a])
    ]
    for position, flag in enumerate(arguments[:-1]):
        folder = arguments[position + 1]
        if flag in ("--config-path", "-cp") and "://" not in folder:
            bases = (Path.cwd(), Path(sys.argv[0]).resolve().parent, config_folder().parent)
            found = next((base / folder for base in bases if (base / folder).is_dir()), None)
            if found is None:
                raise UnstallError(f"--config-path {folder} is not a folder. Give the folder that holds your YAML.")
            arguments[position + 1] = os.path.abspath(found)
    return arguments


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except UnstallError as error:
        say(f"error: {error}")
        sys.exit(BAD_INPUT_EXIT_CODE)
