"""GPT pretraining with NeMo's own model, strategy and experiment manager."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import unstall
from unstall.api import apply_settings
from unstall.doctor import job_config, preflight
from unstall.errors import UnstallError
from unstall.messages import say
from unstall.nccl.variables import show_warnings
from unstall.train import config_checks, install
from unstall.train.corpus import write_sample_corpus

BAD_INPUT_EXIT_CODE = 2
_WATCHDOG = ("stall_after", "report_after", "exit_after", "on_stall", "report_dir", "limits", "give_up_after")
_SETTINGS = {"skip", "vote_lag", "run_ahead", "sample_corpus", "timeout_minutes", "checkpoint_minutes", *_WATCHDOG}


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
        settings = config.pop("unstall", None) or {}
    for key in set(settings) - _SETTINGS:
        raise UnstallError(f"unstall.{key} is not a setting. The settings are: {', '.join(sorted(_SETTINGS))}.")
    watchdog: dict[str, Any] = {key: settings.get(key) for key in _WATCHDOG}
    watchdog["report_dir"] = watchdog["report_dir"] or _report_dir(config.get("exp_manager") or {})
    lags = {key: settings.get(key, 1) for key in ("vote_lag", "run_ahead")}
    apply_settings("key", skip=settings.get("skip") or (), **lags, **watchdog)
    timeout, checkpoint_interval = _minutes(settings, "timeout_minutes"), _minutes(settings, "checkpoint_minutes")
    config_checks.check_shape(config)
    preflight.check_job(job_config.plain(config))
    config_checks.check_devices(config)
    if settings.get("sample_corpus"):
        write_sample_corpus(Path(settings["sample_corpus"]))
    config_checks.check_files(config)
    install.require_megatron()
    install.build_helpers_for_this_python()

    from nemo.collections.nlp.models.language_modeling.megatron_gpt_model import MegatronGPTModel
    from nemo.collections.nlp.parts.megatron_trainer_builder import MegatronTrainerBuilder
    from nemo.utils import logging
    from nemo.utils.exp_manager import exp_manager

    from unstall.train import periodic_checkpoint

    logging.info("Configuration:\n%s", OmegaConf.to_yaml(config))
    trainer = MegatronTrainerBuilder(config).create_trainer()
    if timeout:
        trainer.strategy._timeout = timeout  # NeMo's builder takes none
    exp_manager(trainer, config.exp_manager)
    if checkpoint_interval:
        periodic_checkpoint.attach(trainer, checkpoint_interval)
    model = MegatronGPTModel(config.model, trainer)
    trainer.fit(model)


def _report_dir(exp_manager: Any) -> str | None:
    """Not NeMo's log folder, whose name can hold a time that differs between ranks and attempts."""
    folder = str(exp_manager.get("explicit_log_dir") or exp_manager.get("exp_dir") or "nemo_experiments")
    return None if "://" in folder else os.path.join(folder, "unstall_reports")


def _minutes(settings: Any, key: str) -> timedelta | None:
    minutes = settings.get(key)
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes < 1e6:
        raise UnstallError(f"unstall.{key} is {minutes!r}. It must be a number of minutes above 0.")
    return timedelta(minutes=minutes)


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
