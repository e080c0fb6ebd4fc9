"""Refuse a job that cannot run, before any rank waits for another. Only what NeMo would also fail on is refused."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unstall.device.lazy_torch import torch
from unstall.errors import UnstallError

_TP, _PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
_INDEX_HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype, documents


def check_shape(config: Any) -> None:
    for section in ("trainer", "model", "exp_manager"):
        if section not in config:
            raise UnstallError(f"the config has no `{section}` section. Give a NeMo GPT pretraining config.")
    model = config.model
    tensor, pipeline = _count(model, _TP), _count(model, _PP)
    _require_multiple("model.num_attention_heads", _count(model, "num_attention_heads"), f"model.{_TP}", tensor)
    _require_multiple("model.num_layers", _count(model, "num_layers"), f"model.{_PP}", pipeline)
    if model.get("sequence_parallel"):
        _require_multiple("model.encoder_seq_length", _count(model, "encoder_seq_length"), f"model.{_TP}", tensor)

    devices = config.trainer.get("devices")
    if isinstance(devices, int) and devices > 0:
        ranks = devices * config.trainer.get("num_nodes", 1)
        _require_multiple("trainer.devices x trainer.num_nodes", ranks, f"model.{_TP} x model.{_PP}", tensor * pipeline)
        if model.get("global_batch_size") and not model.get("rampup_batch_size"):
            at_once = _count(model, "micro_batch_size") * ranks // (tensor * pipeline)
            total = _count(model, "global_batch_size")
            _require_multiple("model.global_batch_size", total, "model.micro_batch_size x data-parallel size", at_once)


def check_devices(config: Any) -> None:
    if not torch.cuda.is_available():
        raise UnstallError(
            "PyTorch finds no GPU. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES. "
            "To try a small job on emulated GPUs, put `nullgpu --` before the command."
        )
    wanted, found = config.trainer.get("devices"), torch.cuda.device_count()
    if isinstance(wanted, int) and wanted > found:
        raise UnstallError(
            f"trainer.devices is {wanted}, but PyTorch sees {found} on this node. Lower it, or add GPUs."
        )


def check_files(config: Any) -> None:
    for key in ("vocab_file", "merge_file", "model"):
        path = (config.model.get("tokenizer") or {}).get(key)
        if path and not str(path).startswith("nemo:") and not Path(path).exists():
            raise UnstallError(f"the tokenizer file {path} does not exist. Correct model.tokenizer.{key}.")

    data = config.model.get("data") or {}
    if data.get("data_impl") == "mock":
        return
    make_it = "Set model.data.data_prefix=[PREFIX], where `unstall prepare-data` has written PREFIX.bin and PREFIX.idx."
    if not data.get("data_prefix"):  # also when it is ???
        raise UnstallError(f"no training data is given. {make_it}")
    for prefix in _prefixes(data["data_prefix"]):
        for path in (Path(f"{prefix}.bin"), Path(f"{prefix}.idx")):
            if not path.is_file():
                raise UnstallError(f"the data file {path} does not exist. {make_it}")
        if not isinstance(data["data_prefix"], Mapping) and data.get("splits_string"):
            _check_splits(prefix, str(data["splits_string"]))


def _check_splits(prefix: str, splits: str) -> None:
    from nemo.collections.nlp.data.language_modeling.megatron.base_dataset_utils import get_train_valid_test_split_

    with open(f"{prefix}.idx", "rb") as index:
        header = index.read(_INDEX_HEADER.size)
    if len(header) < _INDEX_HEADER.size or not header.startswith(b"MMIDIDX"):
        return  # another of NeMo's formats
    documents = _INDEX_HEADER.unpack(header)[-1]
    try:
        bounds = get_train_valid_test_split_(splits, documents)
    except (ValueError, AssertionError):
        raise UnstallError(f"model.data.splits_string is {splits}. Give three shares, such as '90,5,5'.") from None
    for split, start, end in zip(("training", "validation", "test"), bounds, bounds[1:], strict=False):
        if end <= start:
            raise UnstallError(
                f"splitting the {documents} documents of {prefix} as {splits} leaves none for {split}. "
                "Add documents, or change model.data.splits_string."
            )


def _prefixes(blend: Any) -> list[str]:
    if isinstance(blend, Mapping):  # one blend each for train, validation and test
        return [prefix for split in blend.values() if split for prefix in _prefixes(split)]
    if isinstance(blend, str) or (len(blend) > 1 and (len(blend) % 2 or not all(map(_is_number, list(blend)[::2])))):
        raise UnstallError(f"model.data.data_prefix is {blend}. Write it as [PREFIX] or [WEIGHT,PREFIX,WEIGHT,PREFIX].")
    return [str(prefix).strip() for prefix in (list(blend)[1::2] or blend)]


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True


def _count(model: Any, key: str) -> int:
    value = model.get(key, 1)
    if not isinstance(value, int) or value < 1:
        raise UnstallError(f"model.{key} is {value!r}. It must be a whole number above 0.")
    return value


def _require_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise UnstallError(f"{name} ({value}) is not divisible by {divisor_name} ({divisor}). Change one of them.")
