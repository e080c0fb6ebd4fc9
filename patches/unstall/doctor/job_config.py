"""Read a training config for the checks: a YAML file as the launcher writes it, or one that Hydra composes."""

import importlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unstall.errors import UnstallError

# Keys of the main config of NeMo's launcher, which its training configs refer to.
_LAUNCHERS_KEY = re.compile(r"\$\{(training|base_results_dir|data_dir|launcher_scripts_path)\b")


def read(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise UnstallError("reading a config needs PyYAML: pip install pyyaml") from None
    loader: Any = type("DatesStayText", (yaml.SafeLoader,), {})  # as in OmegaConf
    loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_scalar)
    try:
        content = yaml.load(path.read_bytes(), loader)  # from bytes, it honours a byte-order mark
    except OSError as error:
        raise UnstallError(f"cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UnstallError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UnstallError(f"{path} is not a training config: it has no keys.")
    refuse_launchers_source(content, str(path), given=[each.lstrip("+").partition("=")[0] for each in overrides])
    if "defaults" in content or overrides or "${" in repr(content):
        try:
            content = _composed(path, content, overrides)
        except yaml.YAMLError as error:
            raise UnstallError(f"cannot compose {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content.get("trainer"), dict):
        raise UnstallError(f"{path} is not a training config: it has no `trainer` section.")
    return content


def refuse_launchers_source(content: Mapping[str, Any], name: str, given: Sequence[str] = ()) -> None:
    """Raise for a YAML from the launcher's conf folder. `content` is unresolved, and overrides set the keys `given`."""
    used = repr([content.get(section) for section in ("trainer", "exp_manager", "model")])
    defined = {*content, *(key.partition(".")[0] for key in given)}
    if set(_LAUNCHERS_KEY.findall(used)) - defined or ("stages" in content and "launcher_scripts_path" in content):
        raise UnstallError(
            f"{name} is a source file of NeMo's launcher, which only the launcher can resolve. In its place, give the "
            "YAML that the launcher writes for each run: results/RUN_NAME/RUN_NAME_hydra.yaml."
        )


def plain(config: Any) -> Any:
    """An OmegaConf tree as dicts and lists. What only the job can resolve, such as `???`, becomes None."""
    from omegaconf import DictConfig, ListConfig
    from omegaconf.errors import OmegaConfBaseException

    def child(key: Any) -> Any:
        try:
            return plain(config[key])
        except OmegaConfBaseException:
            return None

    if isinstance(config, DictConfig):
        return {key: child(key) for key in config}
    return [child(index) for index in range(len(config))] if isinstance(config, ListConfig) else config


def _composed(path: Path, content: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    try:
        hydra, omegaconf = importlib.import_module("hydra"), importlib.import_module("omegaconf")
    except ImportError:
        if "defaults" in content or overrides:
            raise UnstallError(f"composing {path} needs Hydra: pip install hydra-core") from None
        return content
    try:
        if "defaults" not in content:  # Hydra would insist on a .yaml file in UTF-8
            for override in (override for override in overrides if override.startswith("~")):
                raise ValueError(f"{override} removes a key, which needs a config with `defaults`")
            changes = omegaconf.OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
            return plain(omegaconf.OmegaConf.merge(content, changes))
        with hydra.initialize_config_dir(str(path.resolve().parent), version_base=None):
            return plain(hydra.compose(path.name, list(overrides)))
    except (hydra.errors.HydraException, omegaconf.errors.OmegaConfBaseException, OSError, ValueError) as error:
        raise UnstallError(f"cannot compose {path}: {' '.join(str(error).split()[:60])}") from None
