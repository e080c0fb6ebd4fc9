"""A small GPT on NeMo 2's MegatronStrategy. It knows nothing of unstall:

unstall run -- python train/nemo2_gpt_pretraining.py PREFIX --tensor-parallel 2

PREFIX is a byte-level corpus from `unstall prepare-data`.
"""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.bytelevel_tokenizers import ByteLevelTokenizer
from nemo.collections.llm.gpt.model.base import local_layer_spec
from nemo.lightning.pytorch.callbacks import PreemptionCallback
from nemo.utils.exp_manager import TimingCallback

SEQUENCE_LENGTH = 64


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix")
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--pipeline-parallel", type=int, default=1)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--results", default="nemo_experiments", help="a later run resumes from here")
    return parser.parse_args(arguments)


def build(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `llm.train`."""
    tokenizer = ByteLevelTokenizer()
    data = llm.PreTrainingDataModule(
        [options.prefix],
        SEQUENCE_LENGTH,
        tokenizer,
        micro_batch_size=2,
        global_batch_size=8,
        split="80,10,10",
        num_workers=0,
        create_attention_mask=True,
    )
    network = llm.GPTConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        seq_length=SEQUENCE_LENGTH,
        transformer_layer_spec=local_layer_spec,  # needs neither Transformer Engine nor apex
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
    )
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", options.tensor_parallel * options.pipeline_parallel))
    trainer = nl.Trainer(
        accelerator="gpu",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", devices)) // devices,
        strategy=nl.MegatronStrategy(
            tensor_model_parallel_size=options.tensor_parallel,
            pipeline_model_parallel_size=options.pipeline_parallel,
            pipeline_dtype=torch.bfloat16,
            ckpt_async_save=False,
        ),
        plugins=nl.MegatronMixedPrecision("bf16-mixed"),
        callbacks=[TimingCallback(log_tokens_per_sec=True, timer_kwargs={"sync_cuda": True}), PreemptionCallback()],
        max_steps=options.steps,
        max_time="00:23:30:00",
        log_every_n_steps=1,
        val_check_interval=8,
        limit_val_batches=2,
    )
    # megatron-core cannot resume its distributed optimizer without apex or Transformer Engine.
    adam = OptimizerConfig(optimizer="adam", lr=3e-3, clip_grad=1.0, bf16=True, use_distributed_optimizer=False)
    saver = nl.ModelCheckpoint(
        save_top_k=1, save_optim_on_train_end=True, always_save_context=False, save_context_on_train_end=False
    )
    return {
        "model": llm.GPTModel(network, tokenizer=tokenizer),
        "data": data,
        "trainer": trainer,
        "optim": nl.MegatronOptimizerModule(adam),
        "log": nl.NeMoLogger("nemo2_tiny", options.results, use_datetime_version=False, ckpt=saver),
        "resume": nl.AutoResume(resume_if_exists=True, resume_ignore_no_checkpoint=True),
    }


if __name__ == "__main__":
    llm.train(**build(parse()))
