"""Which training frameworks a job uses, and the advice that applies only to one of them."""

from unstall.diagnose.evidence import Evidence
from unstall.diagnose.verdict import Kind

# What shows each in a line of a log, or in a frame's file.
_SIGNS = {
    "lightning": ("lightning/", "lightning.", "lightning_", "GLOBAL_RANK: ", "Trainer.fit", "v_num="),
    "nemo": ("[NeMo ", "nemo/"),
    "megatron": ("megatron/", "megatron.", "consumed samples:"),
    "transformers": ("transformers/train", "{'loss': ", "[INFO|"),
}
_HIDDEN_COLLECTIVES = "In Lightning, trainer.log_dir and trainer.save_checkpoint each hide a collective."

# By a verdict's kind, a known failure or a cause.
_ADVICE: dict[str, dict[str, str]] = {
    Kind.CHECKPOINT_STALL.value: {"lightning": "Call trainer.save_checkpoint on every rank, never on rank 0 alone."},
    Kind.OP_MISMATCH.value: {"lightning": _HIDDEN_COLLECTIVES},
    Kind.RANK_DIVERGENT_LOGGING.value: {"lightning": "self.log(sync_dist=True) and trainer.log_dir are collectives."},
    Kind.TEARDOWN_HANG.value: {"lightning": "Lightning 2.0 does not call destroy_process_group()."},
    Kind.DEVICE_STALL_CAUSE_UNKNOWN.value: {"lightning": "self.log is such a place, and is not the cause."},
    "uneven_batches": {"lightning": "limit_train_batches does that too. Set trainer.should_stop on all ranks or none."},
    "slow_preprocessing": {
        "transformers": "Hugging Face's Trainer takes that timeout as --ddp_timeout.",
        "lightning": "Lightning takes that timeout as DDPStrategy(timeout=...).",
    },
    "cache_not_shared": {"megatron": "Megatron takes the folder as --data-cache-path."},
    "default_timeout": {
        "nemo": "If you set DDPStrategy(timeout=...), note that it does not reach Megatron's groups in NeMo 1.x. They "
        "keep torch's default: 30 minutes up to 2.1, and 10 from 2.2."
    },
}


def settings_for(text: str) -> dict[str, str]:
    """Return the entries of `Evidence.settings` for the frameworks that a line shows."""
    return {f"uses_{name}": "1" for name, signs in _SIGNS.items() for sign in signs if sign in text}


def framework_advice(evidence: Evidence, topics: list[str]) -> list[str]:
    stacks = {id(stack.frames): stack.frames for process in evidence.processes for stack in process.stacks}
    files = {frame.file for frames in stacks.values() for frame in frames}
    shown = evidence.settings | settings_for("\n".join(files))
    return [text for topic in topics for name, text in _ADVICE.get(topic, {}).items() if f"uses_{name}" in shown]
