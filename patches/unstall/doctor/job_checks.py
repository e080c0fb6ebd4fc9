"""Settings in a NeMo training config that invite a hang, or make one cost hours of work."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from unstall.doctor.finding import Finding

Config = Mapping[str, Any]
_SAVING = "exp_manager.checkpoint_callback_params"
_SHORT_JOB_STEPS = 100  # a trial run, which has nothing to lose
_NODE_LOCAL = ("/tmp", "/dev/shm")
_GRAPH_KEYS = ("enable_cuda_graph", "external_cuda_graph")


def get(config: Config, path: str, default: Any = None) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return default if value is None else value


def number(config: Config, path: str, default: float) -> float:
    try:
        return float(get(config, path, default))
    except (TypeError, ValueError):
        return default


def is_multi_node(config: Config) -> bool:
    return number(config, "trainer.num_nodes", 1) > 1


def is_node_local(folder: str) -> bool:
    return any(f"{folder}/".startswith(f"{root}/") for root in _NODE_LOCAL)


def uses_cuda_graphs(config: Config) -> bool:
    return any(get(config, f"model.{key}") for key in _GRAPH_KEYS)


def uses_unbatched_sends(config: Config) -> bool:
    unbatched = get(config, "model.overlap_p2p_comm") or not get(config, "model.batch_p2p_comm", True)
    return number(config, "model.pipeline_model_parallel_size", 1) > 1 and bool(unbatched)


def findings(config: Config) -> Iterator[Finding]:
    yield from _hangs(config)
    if not 0 < number(config, "trainer.max_steps", -1) <= _SHORT_JOB_STEPS:
        yield from _lost_work(config)
    yield from _time_limit(config)


def _hangs(config: Config) -> Iterator[Finding]:
    data = "model.data"
    if not get(config, f"{data}.validation_drop_last", True) and not get(
        config, f"{data}.pad_samples_to_global_batch_size"
    ):
        what = "The last validation batch is kept and not padded, so data-parallel ranks can get unequal shares of it."
        when = "When validation reaches the end of its data."
        yield Finding("uneven_validation", "warning", what, when, f"++{data}.pad_samples_to_global_batch_size=true")

    shared = ["exp_manager.explicit_log_dir", "exp_manager.exp_dir"]
    if not get(config, f"{data}.exchange_indices_distributed"):
        shared.append(f"{data}.index_mapping_dir")
    for key in shared if is_multi_node(config) else ():
        folder = str(get(config, key, ""))
        if is_node_local(folder):
            what = f"{key} is {folder}, which is usually local to each node."
            when = "When one node looks for a file that another wrote: some ranks fail, and the rest wait."
            yield Finding("node_local_folder", "warning", what, when, f"++{key}=SHARED_FOLDER")


def _lost_work(config: Config) -> Iterator[Finding]:
    def loses(name: str, what: str, fix: str) -> Finding:
        return Finding(name, "warning", what, "After a hang, a crash or the end of the allocation.", fix)

    if "exp_manager" not in config:  # not NeMo's: its callbacks are out of sight
        return
    if not get(config, "exp_manager.create_checkpoint_callback", True):
        yield loses("no_checkpoints", "The job saves no checkpoints.", "++exp_manager.create_checkpoint_callback=true")
        return
    if not get(config, "exp_manager.resume_if_exists"):
        fix = "++exp_manager.resume_if_exists=true ++exp_manager.resume_ignore_no_checkpoint=true"
        yield loses("no_resume", "A restarted job does not look for its last checkpoint.", fix)
    elif not get(config, f"{_SAVING}.save_last", True):
        what = "A restarted job looks for the checkpoint named `last`, and the job saves none."
        yield loses("no_last_checkpoint", what, f"++{_SAVING}.save_last=true")

    steps = number(config, "trainer.max_steps", -1)
    never_validates = number(config, "trainer.limit_val_batches", 1) == 0
    validates_too_late = 0 < steps <= number(config, "trainer.val_check_interval", 1)
    on_a_schedule = get(config, f"{_SAVING}.every_n_train_steps") or get(config, f"{_SAVING}.train_time_interval")
    if (never_validates or validates_too_late) and not on_a_schedule:
        what = "Checkpoints follow validation, which does not run before the last step."
        fix = f"++{_SAVING}.every_n_train_steps=1000 ++{_SAVING}.every_n_epochs=0"
        yield loses("no_checkpoint_until_end", what, fix)
    if not get(config, "exp_manager.create_preemption_callback", True):
        yield loses(
            "no_preemption_save", "SIGTERM saves no checkpoint.", "++exp_manager.create_preemption_callback=true"
        )


def _time_limit(config: Config) -> Iterator[Finding]:
    allocation, stop = _slurm_seconds(get(config, "run.time_limit")), _trainer_seconds(get(config, "trainer.max_time"))
    if allocation and stop and stop >= allocation:
        earlier = allocation - min(1800, allocation // 10)
        days, hours, minutes = earlier // 86_400, earlier // 3600 % 24, earlier // 60 % 60
        what = "trainer.max_time is not below run.time_limit, so Slurm ends the job before it stops and saves."
        fix = f"++trainer.max_time={days:02}:{hours:02}:{minutes:02}:00"
        yield Finding("time_limit_too_late", "warning", what, "At the end of each allocation.", fix)


def _seconds(days: Any = 0, hours: Any = 0, minutes: Any = 0, seconds: Any = 0) -> int:
    return ((int(days or 0) * 24 + int(hours or 0)) * 60 + int(minutes or 0)) * 60 + int(seconds or 0)


def _slurm_seconds(limit: Any) -> int | None:
    """Not a bare number: YAML reads an unquoted 4:00:00 as 14400, which Slurm would take for minutes."""
    found = re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?|(?:(\d+):)?(\d+):(\d+)", str(limit).strip())
    if not found:
        return None
    return _seconds(*found.groups()[:4]) if found[1] else _seconds(0, *found.groups()[4:])


def _trainer_seconds(limit: Any) -> int | None:
    if isinstance(limit, Mapping):
        return _seconds(*(number(limit, unit, 0) for unit in ("days", "hours", "minutes", "seconds")))
    found = re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", str(limit).strip())
    return _seconds(*found.groups()) if found else None
